"""The daemon's CPU and memory on a real node full of idle pods, beside the kubelet's and containerd's.

Its features are on: the API-server link, a PullPolicy with the pod condition, and a CEL ResizePolicy.
"""

import argparse
import time

from benchmarks.features_on import POLICIES
from benchmarks.overhead import start_bare_relay
from benchmarks.process import cpu_seconds, resident_mib
from tests.real.harness import Node

SETTLE_SECONDS = 30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--containerd", default="1.6")
    parser.add_argument("--pods", type=int, default=110)
    parser.add_argument("--seconds", type=float, default=90)
    parser.add_argument("--evented", action="store_true", help="turn on the kubelet's Evented PLEG")
    parser.add_argument("--bare", action="store_true", help="measure a bare grpc.aio relay instead")
    options = parser.parse_args()
    with Node(options.containerd) as node:
        if options.bare:
            title, endpoint = "bare relay", f"unix://{start_bare_relay(node)}"
            relay = node.processes["bare"]
        else:
            relay = node.start_proxy(policies=POLICIES, kube=True)
            title, endpoint = "criproxy", relay.endpoint
        node.start_kubelet(endpoint, config={"featureGates": {"EventedPLEG": options.evented}})
        names = [f"idle-{number}" for number in range(options.pods)]
        for name in names:
            node.create_pod(name)
        for name in names:
            node.wait_ready(name, timeout=600)
        time.sleep(SETTLE_SECONDS)

        pids = {title: relay.pid} | {name: node.processes[name].pid for name in ("kubelet", "runtime")}
        before = {name: cpu_seconds(pid) for name, pid in pids.items()}
        time.sleep(options.seconds)
        used = {name: cpu_seconds(pid) - before[name] for name, pid in pids.items()}
        print(f"{options.pods} idle pods on containerd {options.containerd}")
        for name, pid in pids.items():
            print(f"{name:12}{used[name] / options.seconds:7.2%} of a core{resident_mib(pid):7.1f} MiB")
        print(f"That is {used[title] / used['kubelet']:.2f} of the kubelet's time.")


if __name__ == "__main__":
    main()
