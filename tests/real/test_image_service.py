"""A stand-in for a snapshotter's image service, between the proxy and a real containerd."""

import pytest

from tests.features.pulls.support import find, policy, wait_state
from tests.real.harness.tap import Tap
from tests.waiting import wait_for

pytestmark = pytest.mark.containerd("only it has snapshotters")


def test_pulls_pass_the_service_and_one_that_shows_no_bytes_is_neither_ended_nor_paused(node):
    with Tap(node, as_image_service=True) as service:
        limits = policy(stallTimeout="1s", maxParallelLarge=1, largeAbove="1Mi")
        proxy = node.start_proxy(f"--image-endpoint={service.endpoint}", policies=limits, kube=True)
        node.start_kubelet(proxy.endpoint)
        node.link.rate = 0
        images = [node.push_image(name, [4]) for name in ("one", "two")]
        for image in images:
            node.create_pod(image.repository, image)
            wait_state(proxy, image, "pulling", lambda pull: pull.pull_seconds > 3)
        assert len(node.leases()) == 2  # the service knows no such call
        node.link.rate = None
        for image in images:
            node.wait_ready(image.repository)
            assert (find(proxy, image).result, find(proxy, image).pauses) == ("success", 0)
        assert [request.image.image for request in service.pulls] == list(map(str, images))
        wait_for(lambda: not node.leases(), "no lease to be left")
