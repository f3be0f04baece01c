"""Pauses and Prepulls under the settings of containerd that change how an image is stored."""

import sys

import pytest

from criproxy.testing import FakeKubelet
from tests.features.pulls.support import SECONDS, policy, prepull, wait_state
from tests.real.ahead import configure, is_present, prepulled, runs
from tests.real.harness import NEWEST_CONTAINERD, REGISTRY, settings
from tests.waiting import wait_for

CRI = 'plugins."io.containerd.grpc.v1.cri".containerd'
OWN_SNAPSHOTTER = f"""
[{CRI}]
discard_unpacked_layers = true
[{CRI}.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
[{CRI}.runtimes.copying]
runtime_type = "io.containerd.runc.v2"
snapshotter = "native"
# Or the pull unpacks for the default one, and the container's creation races the collection of the blobs.
[plugins."io.containerd.cri.v1.images".runtime_platforms.copying]
snapshotter = "native"
"""
#: From 2.2 on, layers are then unpacked side by side, and a cancel can leave an image without them.
PARALLEL_UNPACKS = """
[plugins."io.containerd.transfer.v1.local"]
max_concurrent_unpacks = 3
max_concurrent_downloads = 16
"""


def test_a_prepulled_image_starts_in_a_runtime_class_with_its_own_snapshotter(make_node):
    with make_node(NEWEST_CONTAINERD, runtime_config=OWN_SNAPSHOTTER) as node:
        node.ctr("content", "fetch", "--plain-http", settings.PAUSE)  # or no such sandbox could start
        image = node.push_image("model", [2])
        proxy = node.start_proxy(kube=True, policies=prepull(image))
        node.start_kubelet(proxy.endpoint)
        wait_for(lambda: prepulled(node).get("status") == "True", "the Prepull")
        node.api.create(
            "/apis/node.k8s.io/v1/runtimeclasses", {"metadata": {"name": "copying"}, "handler": "copying"}
        )
        node.run_pod(
            "copying",
            image,
            annotations={"io.containerd.cri.runtime-handler": "copying"},
            spec={"runtimeClassName": "copying"},
        )
        assert runs(node, "copying", image)
        assert node.link.bytes_sent(digest=image.layers[-1].digest) == image.layers[-1].size
        assert proxy.logs("feature.crashed") == []


@pytest.fixture(scope="module")
def node(make_node):
    with make_node(NEWEST_CONTAINERD, runtime_config=PARALLEL_UNPACKS) as node:
        yield node
        assert [line for proxy in node.proxies for line in proxy.logs("feature.crashed")] == []


@pytest.fixture(scope="module")
def proxy(node):
    return node.start_proxy()


def test_the_download_slots_are_read_from_the_running_containerd(node):
    program = f"""
from pathlib import Path
from criproxy.runtimes.containerd.tuning import slots_at
print(*slots_at(Path("{node.runtime_socket}"), "{node.runtime}"))
"""
    assert node.run([sys.executable, "-c", program]).stdout == "16 True\n"


def can_make_container(kubelet, image):
    pod = kubelet.run_sandbox(image.repository)
    return kubelet.create_container(pod, image=str(image), command=["true"])


def test_no_cancel_of_ours_leaves_an_image_without_its_layers(node, proxy):
    """The first image's layers take all the places for unpacking, so the others wait for one."""
    images = [node.push_image(f"waits-{n}", [1, 1, 1]) for n in range(4)]
    configure(proxy, policy(preempt=False))
    with FakeKubelet(proxy.endpoint) as kubelet:
        node.link.held = {image.repository for image in images}
        calls = [kubelet.start_pull(str(images[0]))]
        wait_for(lambda: node.link.in_flight.total() == 3)
        for image in images[1:]:
            calls.append(kubelet.start_pull(str(image)))
            wait_state(proxy, image, "downloading")
        for image, call in reversed([*zip(images, calls, strict=True)]):
            proxy.client.pulls.cancel(wait_state(proxy, image, "downloading").id)
            assert "criproxy: the pull was cancelled" in call.exception(SECONDS).details()
        assert "waits" not in str(kubelet.call("ListImages"))
        node.link.reset()
        for image in images:
            kubelet.pull(str(image))
            assert can_make_container(kubelet, image)


def test_a_paused_pull_gets_the_image_that_it_began_with_and_its_tag(node, proxy):
    old, small = node.push_image("moving", [("old", 24)], multi_arch=True), node.push_image("small", [8])
    node.link.weather[REGISTRY].hang = "layer"
    configure(proxy, policy(maxParallelLarge=1, largeAbove="1Mi"))
    with FakeKubelet(proxy.endpoint) as kubelet:
        calls = [kubelet.start_pull(str(old))]
        wait_state(proxy, old, "downloading")
        calls.append(kubelet.start_pull(str(small)))
        wait_state(proxy, old, "paused")
        node.push_image("moving", [("new", 1)])
        node.link.reset()
        assert [call.result(SECONDS).image_ref for call in calls] == [old.config.digest, small.config.digest]
        assert is_present(node, old)
        assert can_make_container(kubelet, old)
