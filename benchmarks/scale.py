"""The daemon's CPU time and added memory at a usual size and at ten times that, on the simulated runtime.

Growth is no faster than the work if the ratios are 10 or less. Each case gets a new daemon. Needs no root.
"""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from benchmarks.features_on import POLICIES
from benchmarks.process import cpu_seconds, resident_mib
from criproxy.testing import Daemon, FakeKubelet, SimulatedRuntime
from tests.waiting import wait_for

CEILING = """---
apiVersion: criproxy/v1
kind: ResizePolicy
metadata: {name: ceiling-%d}
spec:
  validations: [{expression: new.memoryLimit <= quantity("%dGi"), message: too much}]
"""


@dataclass
class Rig:
    runtime: SimulatedRuntime
    daemon: Daemon
    kubelet: FakeKubelet


def containers(rig: Rig, count: int) -> None:
    """Start them while a subscriber takes our own events, then list them 100 times."""
    with rig.kubelet.events() as events:
        wait_for(lambda: rig.daemon.client.calls("GetContainerEvents"))
        for number in range(count // 5):
            rig.kubelet.run_pod(f"pod-{number}", containers="abcde")
            assert len(events.take(2 * 6)) == 2 * 6  # CREATED and STARTED, of the sandbox too
    for _ in range(100):
        assert len(rig.kubelet.call("ListContainers").containers) == count


def pulls(rig: Rig, count: int) -> None:
    """Queue them all behind a frozen link, then let them run."""
    rig.runtime.set_link_rate(0)
    calls = [rig.kubelet.start_pull(f"registry.example/image-{number}:1") for number in range(count)]
    wait_for(lambda: rig.daemon.client.status().calls_in_flight == count)
    rig.runtime.set_link_rate(float("inf"))
    assert all(call.result().image_ref for call in calls)


def policies(rig: Rig, count: int) -> None:
    """Load them, then judge 100 resizes by all of them."""
    rig.daemon.write_policy("".join(CEILING % (number, 8 + number) for number in range(count)), "many.yaml")
    assert len(rig.daemon.client.reload().in_force) > count
    pod = rig.kubelet.run_pod("web", resources={"memory_limit": 2**28})
    for step in range(1, 101):
        rig.kubelet.resize(pod.container_id, memory_limit=2**28 + step * 2**20)


@contextmanager
def new_rig() -> Iterator[Rig]:
    with (
        tempfile.TemporaryDirectory() as folder,
        SimulatedRuntime(f"{folder}/runtime.sock", events="none") as runtime,
        Daemon(folder, runtime.endpoint, policies=POLICIES) as daemon,
        FakeKubelet(daemon.endpoint) as kubelet,
    ):
        kubelet.call("Version")
        yield Rig(runtime, daemon, kubelet)


def cost(work: Callable[[Rig, int], None], count: int) -> tuple[float, float]:
    with new_rig() as rig:
        pid = rig.daemon.pid
        cpu, memory = cpu_seconds(pid), resident_mib(pid)
        work(rig, count)
        return cpu_seconds(pid) - cpu, resident_mib(pid) - memory


def main() -> None:
    for work, usual in ((containers, 250), (pulls, 100), (policies, 50)):
        (cpu, memory), (cpu_10, memory_10) = cost(work, usual), cost(work, 10 * usual)
        print(
            f"{usual:4} and {10 * usual:5} {work.__name__:11}"
            f"CPU {cpu:5.2f} and {cpu_10:5.2f} s ({cpu_10 / cpu:4.1f} times)   "
            f"memory +{memory:.1f} and +{memory_10:.1f} MiB ({memory_10 / memory:4.1f} times)",
            flush=True,
        )


if __name__ == "__main__":
    main()
