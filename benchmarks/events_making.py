"""What making events costs the daemon, and how soon a real kubelet hears of a crash."""

import statistics
import time

from benchmarks.events_rig import proxied
from benchmarks.process import cpu_seconds, resident_mib
from criproxy.testing import FakeKubelet

#: The relist needs 4.7 s to slow down to once a second.
RAMP_SECONDS = 6
CRASHES = 10


def run(seconds: float) -> None:
    for pods, containers in ((110, 2), (25, 10), (250, 10)):
        _measure(pods, containers, seconds)


def _measure(pods: int, each: int, seconds: float) -> None:
    with proxied(events="none") as (runtime, daemon, direct):
        names = [f"app-{number}" for number in range(each)]
        running = [direct.run_pod(f"pod-{number}", containers=names) for number in range(pods)]
        unheard = _share_of_a_core(daemon.pid, seconds / 2)
        with FakeKubelet(daemon.endpoint) as kubelet, kubelet.events() as events:
            time.sleep(RAMP_SECONDS)
            idle = _share_of_a_core(daemon.pid, seconds)
            runtime.stop()
            for pod in running:
                for container in pod.containers.values():
                    runtime.exit_container(container)
            began, cpu = time.monotonic(), cpu_seconds(daemon.pid)
            runtime.start()
            told = len(events.take(pods * each))
            elapsed, cpu = time.monotonic() - began, cpu_seconds(daemon.pid) - cpu
            print(f"{pods} pods, {pods * each} containers, RSS {resident_mib(daemon.pid):.0f} MiB")
    print(f"  idle: {unheard:.1%} of a core with no subscriber, {idle:.1%} with one")
    print(
        f"  all exit while the runtime is away: {told} events in {elapsed:.2f} s, "
        f"{1000 * cpu / told:.2f} ms of CPU each",
        flush=True,
    )


def _share_of_a_core(pid: int, seconds: float) -> float:
    before = cpu_seconds(pid)
    time.sleep(seconds)
    return (cpu_seconds(pid) - before) / seconds


def run_crash(seconds: float) -> None:
    """From SIGKILL to the time in the kubelet's own log line, on a node that has been idle."""
    from tests.real.crashes import crash_and_wait
    from tests.real.harness import Node

    for version in ("1.6", "2.1"):
        with Node(version) as node:
            proxy = node.start_proxy()
            node.start_kubelet(proxy.endpoint, config={"featureGates": {"EventedPLEG": True}})
            names = [f"pod-{number}" for number in range(CRASHES)]
            for name in names:
                node.create_pod(name, spec={"restartPolicy": "Never"})
            for name in names:
                node.wait_ready(name)
            node.restart_runtime()
            delays_ms = []
            for name in names:
                time.sleep(max(seconds / CRASHES, 1))
                delays_ms.append(1000 * crash_and_wait(node, name))
        print(
            f"containerd {version}, after a restart: the kubelet saw {CRASHES} crashes in "
            f"a median of {statistics.median(delays_ms):.0f} ms, at most {max(delays_ms):.0f} ms",
            flush=True,
        )
