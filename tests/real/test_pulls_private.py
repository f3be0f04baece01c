"""Where the kubelet checks who may use an image (KEP-2535), fetching ahead opens none to another pod."""

import os
import signal

import pytest

from criproxy.testing import FakeKubelet
from tests.features.pulls.support import MIB, find, prepull, wait_state
from tests.real.ahead import (
    CRAWL,
    GATE_ON,
    assert_cannot_use,
    configure,
    create_waiting_pod,
    is_fetched,
    is_present,
    let_start,
    prepulled,
)
from tests.real.harness import PRIVATE_REGISTRY, USERNAME
from tests.waiting import wait_for

pytestmark = pytest.mark.containerd("CRI-O gets no prefetch")


@pytest.fixture(scope="module")
def proxy(node):
    proxy = node.start_proxy(kube=True)
    node.start_kubelet(proxy.endpoint, config=GATE_ON | {"maxParallelImagePulls": 2})
    return proxy


def test_the_pods_own_account_pays_and_no_other_pod_gains_its_images(node, proxy):
    node.link.reset()
    weather = node.link.weather[PRIVATE_REGISTRY]
    weather.auth, weather.anonymous = "bearer", 200
    images = [node.push_image(f"paid-{n}", [1], registry=PRIVATE_REGISTRY) for n in range(4)]
    create_waiting_pod(node, "owner", *images, spec=node.create_pull_secret())
    wait_for(lambda: is_fetched(proxy, images[-1]), "the last image")
    let_start(node, "owner")
    node.wait_ready("owner")
    served = [
        each for each in node.link.requests if each.repository.startswith("paid") and each.status == 200
    ]
    assert {each.account for each in served} == {USERNAME}
    weather.anonymous = 401
    assert_cannot_use(node, "stranger", images[0])


def test_a_prepull_with_a_secret_opens_its_image_to_nobody(node, proxy):
    node.link.reset()
    image = node.push_image("closed", [4], registry=PRIVATE_REGISTRY)
    node.run_pod("reader", spec=node.create_pull_secret())  # a node may read only its pods' Secrets
    configure(proxy, prepull(image, pullSecrets=["default/registry"]))
    wait_for(lambda: prepulled(node).get("status") == "True", "the layers")
    assert_cannot_use(node, "stranger-closed", image)
    node.run_pod("entitled", image, spec=node.create_pull_secret())
    assert node.link.bytes_sent("closed") < 5 * MIB
    configure(proxy, "")


def test_prefetches_keep_to_the_kubelets_limit(node, proxy):
    node.link.reset()
    images = [node.push_image(f"limited-{n}", [1]) for n in range(4)]
    node.link.held = {image.repository for image in images}
    for image in images:
        create_waiting_pod(node, image.repository, image)
    wait_for(lambda: all(find(proxy, image) for image in images) and len(node.link.in_flight) == 2)
    node.link.held = set()
    wait_for(lambda: all(is_fetched(proxy, image) for image in images))
    assert node.link.peak_repositories == 2


def test_a_daemon_that_is_killed_as_the_image_is_stored_has_it_removed_before_it_serves_again(node, proxy):
    node.link.reset()
    image = node.push_image("frozen", [1], registry=PRIVATE_REGISTRY)
    node.link.held = {"frozen"}
    create_waiting_pod(node, "frozen", image, spec=node.create_pull_secret())
    wait_state(proxy, image, "downloading")
    os.kill(proxy.pid, signal.SIGSTOP)
    node.link.held = set()
    wait_for(lambda: is_present(node, image), "containerd to store it")
    proxy.kill()
    proxy.start()
    with FakeKubelet(proxy.endpoint) as kubelet:
        assert "frozen" not in str(kubelet.call("ListImages"))
    assert_cannot_use(node, "stranger-frozen", image)
    let_start(node, "frozen")
    node.wait_ready("frozen")
    assert node.link.bytes_sent("frozen") < 2 * MIB


def test_a_kill_at_any_step_opens_nothing(node, proxy):
    """One kill finds a pod at each step. Then the kubelet goes past the proxy, as under the bypass."""
    node.link.reset()
    steps = ("stored", "paused", "taken-over", "queued", "bound")
    images = {step: node.push_image(step, [8], registry=PRIVATE_REGISTRY) for step in steps}

    def bind(step, state=None):
        create_waiting_pod(node, step, images[step], spec=node.create_pull_secret())
        return state and wait_state(proxy, images[step], state)

    bind("stored", "done")
    node.link.rate = CRAWL
    bind("paused", "downloading")
    bind("taken-over")
    wait_for(lambda: find(proxy, images["taken-over"]), "its prefetch")
    let_start(node, "taken-over")
    wait_state(proxy, images["taken-over"], "downloading", lambda pull: not pull.background)
    wait_state(proxy, images["paused"], "paused")
    bind("queued", "queued")
    bind("bound")
    proxy.kill()
    node.link.reset()
    node.start_kubelet(config=GATE_ON)

    assert not is_present(node, images["stored"])
    for step in steps:
        assert_cannot_use(node, f"before-{step}", images[step])
    for step in {*steps} - {"taken-over"}:
        let_start(node, step)
    for step in steps:
        node.wait_ready(step)
        assert_cannot_use(node, f"after-{step}", images[step])
