"""The daemon's CPU and memory on a real node full of idle pods, beside the kubelet's and containerd's.

Its features are on: the API-server link, a PullPolicy with the pod condition, and a CEL ResizePolicy.
"""

import argparse
import time
from pathlib import Path

from benchmarks.features_on import POLICIES
from benchmarks.process import cpu_seconds, resident_mib
from tests.real.harness import DEFAULT_CONTAINERD, Node

SETTLE_SECONDS = 30


def measure(node: Node, title: str, pid: int, seconds: float) -> float:
    """Returns the daemon's CPU time."""
    time.sleep(SETTLE_SECONDS)
    pids = {title: pid} | {name: node.processes[name].pid for name in ("kubelet", "runtime")}
    before = {name: cpu_seconds(pid) for name, pid in pids.items()}
    time.sleep(seconds)
    used = {name: cpu_seconds(pid) - before[name] for name, pid in pids.items()}
    for name, pid in pids.items():
        print(f"{name:12}{used[name] / seconds:7.2%} of a core{resident_mib(pid):7.1f} MiB")
    print(f"That is {used[title] / used['kubelet']:.2f} of the kubelet's time.", flush=True)
    return used[title]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--containerd", default=DEFAULT_CONTAINERD)
    parser.add_argument("--pods", type=int, default=110)
    parser.add_argument("--seconds", type=float, default=90)
    parser.add_argument("--evented", action="store_true", help="turn on the kubelet's Evented PLEG")
    parser.add_argument("--against", type=Path, help="a checkout whose daemon then serves the same pods")
    options = parser.parse_args()
    config = {"featureGates": {"EventedPLEG": options.evented}}
    with Node(options.containerd) as node:
        proxy = node.start_proxy(policies=POLICIES, kube=True)
        node.start_kubelet(proxy.endpoint, config=config)
        names = [f"idle-{number}" for number in range(options.pods)]
        for name in names:
            node.create_pod(name)
        for name in names:
            node.wait_ready(name, timeout=600)
        print(f"{options.pods} idle pods on containerd {options.containerd}")
        ours = measure(node, "criproxy", proxy.pid, options.seconds)
        if options.against:
            proxy.stop()
            other = node.start_proxy(policies=POLICIES, kube=True, checkout=options.against.absolute())
            node.start_kubelet(other.endpoint, config=config)
            theirs = measure(node, "the other", other.pid, options.seconds)
            print(f"criproxy / the other: {ours / theirs:.2f}")


if __name__ == "__main__":
    main()
