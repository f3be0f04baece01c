"""What prefetch gains, and what a Prepull costs a pod, on a real node with a link of 20 MiB/s.

    sudo .venv/bin/python -m benchmarks.pull_ahead

The pod has an init container of 12 s, and private images of 160 and 60 MiB. In every setting the kubelet
pulls one pod's images one after another, so none is better than unlimited.
"""

import argparse
import statistics
import time

from benchmarks.pull_cases import IMAGE_CACHE, RUNTIMES, split
from criproxy.testing import FakeKubelet
from tests.features.pulls.support import MIB, prepull, wait_state
from tests.real.harness import BUSYBOX, PRIVATE_REGISTRY, Node, why_unavailable

RATE = 20


def seconds_to_ready(containerd, *, proxied):
    with Node(containerd, image_cache=IMAGE_CACHE) as node:
        images = [node.push_image(f"large-{mib}", split(mib), registry=PRIVATE_REGISTRY) for mib in (160, 60)]
        node.start_kubelet(node.start_proxy(kube=True).endpoint if proxied else None)
        node.run_pod("warm-up")
        init = {"name": "init", "image": BUSYBOX, "command": ["sleep", "12"]}
        spec = node.create_pull_secret() | {"initContainers": [init]}
        node.link.rate, began = RATE, time.monotonic()
        node.run_pod(
            "pod", containers=[{"name": each.repository, "image": each} for each in images], spec=spec
        )
        return time.monotonic() - began


def seconds_to_pull(containerd, *, beside_prepull):
    with Node(containerd, image_cache=IMAGE_CACHE) as node:
        model, app = (node.push_image(f"large-{mib}", split(mib)) for mib in (320, 80))
        node.link.rate = RATE
        proxy = node.start_proxy(policies=prepull(model) if beside_prepull else None)
        if beside_prepull:
            wait_state(proxy, model, "downloading", lambda pull: pull.bytes_done > 40 * MIB)
        with FakeKubelet(proxy.endpoint) as kubelet:
            began = time.monotonic()
            kubelet.pull(str(app))
            return time.monotonic() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=1, help="each figure is the median of so many")
    rounds = range(parser.parse_args().rounds)

    def medians(measure, containerd, switch):
        pairs = [[measure(containerd, **{switch: on}) for on in (False, True)] for _ in rounds]
        return map(statistics.median, zip(*pairs, strict=True))

    for containerd in RUNTIMES:
        if reason := why_unavailable(containerd):
            raise SystemExit(reason)
        direct, ours = medians(seconds_to_ready, containerd, "proxied")
        print(
            f"{containerd}: Ready in {direct:.1f} s directly, {ours:.1f} s prefetched: {direct / ours:.2f}x"
        )
        alone, beside = medians(seconds_to_pull, containerd, "beside_prepull")
        print(f"{containerd}: 80 MiB in {alone:.2f} s alone, {beside:.2f} s beside a Prepull", flush=True)


if __name__ == "__main__":
    main()
