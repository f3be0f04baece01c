"""The time to start many pods at once on a real node, with the proxy and without.

One node serves all rounds, and the kubelet is restarted to switch sides. The order is ABBA, so that drift
falls on both. The image is present. Each turn of the proxy has a new daemon with its features on, and the
direct side has none. The kubelet looks once a second, so the rounds begin at even steps across that second.
"""

import argparse
import time
from statistics import mean, stdev

from benchmarks.features_on import POLICIES
from benchmarks.process import cpu_seconds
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--containerd", default=DEFAULT_CONTAINERD)
    parser.add_argument("--pods", type=int, default=30)
    parser.add_argument("--rounds", type=int, default=12, help="for each side")
    options = parser.parse_args()
    with Node(options.containerd) as node:
        times: dict[str, list[float]] = {"direct": [], "criproxy": []}
        current, proxy, cpu = None, None, 0.0
        for number in range(2 * options.rounds):
            side = ("direct", "criproxy", "criproxy", "direct")[number % 4]
            if side != current:
                if proxy:
                    proxy.stop()
                proxy = node.start_proxy(policies=POLICIES, kube=True) if side == "criproxy" else None
                node.start_kubelet(proxy.endpoint if proxy else node.runtime_endpoint)
                start_pods(node, f"warm-{number}", 1)
                node.delete_all_pods()
                current = side
            time.sleep(len(times[side]) / options.rounds)
            cpu -= cpu_seconds(proxy.pid) if proxy else 0
            times[side].append(start_pods(node, f"round-{number}", options.pods))
            cpu += cpu_seconds(proxy.pid) if proxy else 0
            node.delete_all_pods()
    for side, values in times.items():
        rounds = " ".join(f"{value:.1f}" for value in values)
        print(f"{side:10}{mean(values):6.2f} s ± {stdev(values) / len(values) ** 0.5:.2f}   ({rounds})")
    print(f"criproxy / direct: {mean(times['criproxy']) / mean(times['direct']):.3f}")
    print(f"the daemon's CPU time to start them: {cpu / options.rounds:.2f} s")


if __name__ == "__main__":
    main()
