"""Pods run through the proxy, it shows what passed, and a bad policy can't replace a good one."""

from criproxy.demo.stage import Stage

_POLICY = """
    apiVersion: criproxy/v1
    kind: PullPolicy
    metadata: {name: default}
    spec:
      largeAbove: %s
"""


def play(stage: Stage) -> None:
    stage.heading("Pods run through the proxy")
    stage.daemon.write_policy(_POLICY % "100Mi", "pulls.yaml")
    stage.daemon.client.reload()

    stage.say("The kubelet starts two pods. It talks only to criproxy, which passes each call on unchanged.")
    for name in ("web", "db"):
        stage.kubelet.run_pod(name, namespace="shop", image=f"registry.example/{name}:1")
    stage.expect(len(stage.runtime.calls("StartContainer")) == 2, "the runtime started both containers")
    stage.run("status", shows=["containerd", "PullPolicy/default"])

    stage.say("A journal of recent calls is always on. It names the pod, and never keeps a body.")
    stage.run("calls", "--pod", "web", shows=["RunPodSandbox", "PullImage", "StartContainer", "shop/web"])

    stage.say("Policies are YAML files. Someone edits this one, and gets a unit wrong.")
    stage.write_policy(_POLICY % "4GB", "pulls.yaml", reload=False)
    stage.run("reload", code=1, shows=["pulls.yaml:5", "4Gi"])
    in_force = [policy.name for policy in stage.daemon.client.status().policies.in_force]
    stage.expect(in_force == ["default"], "the last good policy is still in force")
