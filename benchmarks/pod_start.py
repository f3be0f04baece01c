"""The time to start many pods at once on a real node, with the proxy and without.

One node serves all rounds, and the kubelet is restarted to switch sides. The order is ABBA, so that drift
falls on both. The image is present, and the daemon's features are on.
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
    seconds = time.monotonic() - started
    node.delete_all_pods()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--containerd", default=DEFAULT_CONTAINERD)
    parser.add_argument("--pods", type=int, default=30)
    parser.add_argument("--rounds", type=int, default=12, help="for each side")
    options = parser.parse_args()
    with Node(options.containerd) as node:
        proxy = node.start_proxy(policies=POLICIES, kube=True)
        endpoints = {"direct": node.runtime_endpoint, "criproxy": proxy.endpoint}
        times: dict[str, list[float]] = {side: [] for side in endpoints}
        current, cpu_before = None, cpu_seconds(proxy.pid)
        for number in range(2 * options.rounds):
            side = ("direct", "criproxy", "criproxy", "direct")[number % 4]
            if side != current:
                node.start_kubelet(endpoints[current := side])
                start_pods(node, f"warm-{number}", 1)
            times[side].append(start_pods(node, f"round-{number}", options.pods))
        cpu_a_round = (cpu_seconds(proxy.pid) - cpu_before) / options.rounds
    for side, values in times.items():
        rounds = " ".join(f"{value:.1f}" for value in values)
        print(f"{side:10}{mean(values):6.2f} s ± {stdev(values) / len(values) ** 0.5:.2f}   ({rounds})")
    print(f"criproxy / direct: {mean(times['criproxy']) / mean(times['direct']):.3f}")
    print(f"the daemon's CPU time to start and delete them: {cpu_a_round:.2f} s")


if __name__ == "__main__":
    main()
