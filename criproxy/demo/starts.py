"""A slow start is explained, also after its pod has gone."""

from criproxy.cri.v1 import cri_pb2 as cri
from criproxy.demo.stage import Stage

_MIB = 2**20
_MODEL = "registry.example/model:7"


def play(stage: Stage) -> None:
    stage.heading("Why did this pod take so long?")
    stage.say("A pod runs an init container, then waits for a 300 MiB image. Afterwards it is deleted.")
    kubelet, runtime = stage.kubelet, stage.runtime
    runtime.define_image(_MODEL, [300 * _MIB], unpack_seconds=0.3)
    runtime.set_link_rate(300 * _MIB)
    pod = kubelet.run_sandbox("inference")
    setup = kubelet.create_container(pod, "setup")
    runtime.exit_container(setup, after_seconds=0.3)
    kubelet.start_container(setup)
    stage.wait_for(
        lambda: kubelet.container_status(setup).state == cri.CONTAINER_EXITED, "the init container to exit"
    )
    kubelet.start_container(kubelet.create_container(pod, "server", image=_MODEL))
    kubelet.remove_pod(pod)

    stage.run("explain", "inference", shows=[f"downloading {_MODEL} (300 MiB at", "went on"])
    start = stage.daemon.client.starts.explain("inference")
    stage.expect(
        abs(sum(phase.seconds for phase in start.phases) - start.total_seconds) < 0.001,
        "the phases add up to the total",
    )
