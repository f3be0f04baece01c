"""Resize policies: a rule that sees live usage, its test, and the list of verdicts."""

import grpc

from criproxy.demo.stage import Stage

MI = 2**20

POLICY = """
apiVersion: criproxy/v1
kind: ResizePolicy
metadata: {name: headroom}
spec:
  validations:
  - expression: new.memoryLimit >= old.memoryLimit || new.memoryLimit >= usage.memory * 1.2
    messageExpression: '"it uses " + formatMemory(usage.memory) + " now"'
"""
CASES = """
- name: no shrink to just above usage
  old: {memoryLimit: 1Gi}
  new: {memoryLimit: 512Mi}
  usage: {memory: 480Mi}
  expect: Declined
"""


def play(stage: Stage) -> None:
    stage.heading("Resize policies")
    stage.say("A policy judges in-place resizes. Unlike admission control, it sees what a container uses.")
    stage.write_policy(POLICY, "headroom.yaml")
    stage.write_policy(CASES, "headroom.cases.yaml", reload=False)
    stage.run("policy", "test", stage.daemon.policies_dir.name, shows=["OK: 1 case passed"])

    container_id = stage.kubelet.run_pod("cache", resources={"memory_limit": 1024 * MI}).container_id

    def shrink() -> str:
        """The decline, if there is one."""
        try:
            stage.kubelet.resize(container_id, memory_limit=512 * MI)
        except grpc.RpcError as error:
            return error.details() or ""
        return ""

    def limit_bytes() -> int:
        return stage.kubelet.container_status(container_id).resources.linux.memory_limit_in_bytes

    stage.say("The kubelet lowers a busy container's limit from 1Gi to 512Mi, and keeps retrying.")
    stage.runtime.set_usage(container_id, memory_bytes=480 * MI)
    declines = [shrink() for _ in range(3)]
    stage.show(declines[-1])
    stage.expect(all(declines) and limit_bytes() == 1024 * MI, "it is declined, and the limit stays at 1Gi")

    stage.say("Its usage drops to 200Mi.")
    stage.runtime.set_usage(container_id, memory_bytes=200 * MI)
    stage.expect(not shrink() and limit_bytes() == 512 * MI, "the next retry goes through")
    stage.run("resizes", shows=["Declined", "Accepted"])
