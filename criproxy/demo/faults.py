"""A fault holds one pod's call, a test waits for that, and the release decides how the call ends."""

from criproxy.cri.v1 import cri_pb2 as pb
from criproxy.demo.stage import PATIENCE_SECONDS, Stage

_FAULT = """
    apiVersion: criproxy/v1
    kind: Fault
    metadata: {name: stuck-start}
    spec:
      match: {methods: [StartContainer], pods: [checkout]}
      times: 1
      hold: true
"""


def play(stage: Stage) -> None:
    stage.heading("Faults for tests")
    kubelet = stage.kubelet
    container = kubelet.create_container(kubelet.run_sandbox("checkout"))

    stage.say("With `--enable-faults`, a test in any language can delay, hold or fail chosen calls.")
    stage.write_file(_FAULT, "stuck-start.yaml")
    stage.run("fault", "apply", "-f", "stuck-start.yaml", shows=["stuck-start armed"])

    stage.say("The kubelet starts two pods. The test doesn't sleep: it waits until the call has arrived.")
    start = kubelet.start_call("StartContainer", pb.StartContainerRequest(container_id=container))
    neighbour = kubelet.run_pod("catalog")
    stage.run("fault", "wait", "stuck-start", "--hits", "1", shows=["1 hit"])
    running = kubelet.container_status(neighbour.container_id).state == pb.CONTAINER_RUNNING
    stage.expect(running and not start.done(), "checkout's start is held, and its neighbour catalog runs")

    stage.say("The release decides how the held call ends. The kubelet's next try passes.")
    stage.run(
        "fault", "release", "stuck-start", "--code", "Internal", "--message", "shim died", shows=["1 call"]
    )
    stage.expect("shim died" in str(start.exception(PATIENCE_SECONDS)), "the kubelet got the error")
    kubelet.start_container(container)
    stage.run(
        "calls", "--pod", "checkout", "-m", "StartContainer", shows=["Internal", "fault=stuck-start", "OK"]
    )
    stage.daemon.client.faults.reset()
