"""The time to start many pods at once on a real node, with the proxy and without.

One node serves all rounds, and the kubelet is restarted to switch sides. The order is ABBA, so that drift
falls on both. The image is present. Each turn of the proxy has a new daemon with its features on, and the
direct side has none. The kubelet looks once a second, so the rounds begin at even steps across that second.
"""

import argparse
import time
from collections import Counter
from itertools import cycle
from statistics import mean, stdev

from benchmarks.features_on import POLICIES
from benchmarks.process import cpu_seconds, queued_seconds
from tests.real.harness import DEFAULT_CONTAINERD, Node

LOOK_SECONDS = 0.05


def start_pods(node: Node, prefix: str, count: int) -> float:
    """Seconds from the first pod's creation until the last is Ready."""
    names = [f"{prefix}-{number}" for number in range(count)]
    started = time.monotonic()
    for name in names:
        node.create_pod(name)
    for name in names:
        while node.pod_condition(name, "Ready").get("status") != "True":
            time.sleep(LOOK_SECONDS)
    return time.monotonic() - started


def confine(node: Node, cgroup: str, pid: int, weight: int = 100) -> None:
    """Give a process a CPU cgroup of its own, as systemd does for a service with that `CPUWeight=`."""
    (root,) = (folder for folder in node.namespaces.cgroups if (folder / "cpu.shares").exists())
    (root / cgroup).mkdir(parents=True, exist_ok=True)
    (root / cgroup / "cpu.shares").write_text(str(weight * 1024 // 100))
    (root / cgroup / "cgroup.procs").write_text(str(pid))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--containerd", default=DEFAULT_CONTAINERD)
    parser.add_argument("--pods", type=int, default=30)
    parser.add_argument("--rounds", type=int, default=12, help="for each side")
    parser.add_argument(
        "--weight",
        type=int,
        action="append",
        default=[],
        help="give each service a CPU cgroup, as systemd does, and the daemon's this weight; repeatable",
    )
    options = parser.parse_args()
    weights = {f"weight {weight}": weight for weight in options.weight}
    times: dict[str, list[float]] = {side: [] for side in ("direct", *(weights or ["criproxy"]))}
    cpu, waited = Counter[str](), Counter[str]()
    with Node(options.containerd) as node:
        node.start_control_plane()
        for name, process in node.processes.items() if weights else ():
            confine(node, "system.slice/runtime" if name == "runtime" else "control-plane", process.pid)
        current, proxy = None, None
        for number, side in zip(range(len(times) * options.rounds), cycle([*times, *reversed(times)])):
            if side != current:
                if proxy:
                    proxy.stop()
                proxy = None if side == "direct" else node.start_proxy(policies=POLICIES, kube=True)
                kubelet = node.start_kubelet(proxy.endpoint if proxy else node.runtime_endpoint)
                if weights:
                    confine(node, "system.slice/kubelet", kubelet.pid)
                if weights and proxy:
                    confine(node, "system.slice/criproxy", proxy.pid, weights[side])
                start_pods(node, f"warm-{number}", 1)
                node.delete_all_pods()
                current = side
            time.sleep(len(times[side]) / options.rounds)
            before = proxy and (cpu_seconds(proxy.pid), queued_seconds(proxy.pid))
            times[side].append(start_pods(node, f"round-{number}", options.pods))
            if proxy:
                cpu[side] += (cpu_seconds(proxy.pid) - before[0]) / options.rounds
                waited[side] += (queued_seconds(proxy.pid) - before[1]) / options.rounds
            node.delete_all_pods()
    for side, values in times.items():
        rounds = " ".join(f"{value:.1f}" for value in values)
        print(f"{side:12}{mean(values):6.2f} s ± {stdev(values) / len(values) ** 0.5:.2f}   ({rounds})")
    for side in cpu:
        print(f"{side} / direct: {mean(times[side]) / mean(times['direct']):.3f}")
        print(f"  the daemon worked for {cpu[side]:.2f} s, and its loop queued for {waited[side]:.2f} s")


if __name__ == "__main__":
    main()
