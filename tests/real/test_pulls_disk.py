"""A small disk, with a real kubelet that collects images and evicts pods: the disk guard, and Prepull."""

import shutil
import threading
from contextlib import contextmanager

import pytest

from tests.features.pulls.support import MIB, policy, prepull, wait_state
from tests.real.ahead import CRAWL, ended, is_present, pull_secret
from tests.real.harness import NODE_NAME, PRIVATE_REGISTRY, settings
from tests.waiting import wait_for

DISK_MIB = 500


@pytest.fixture(scope="module")
def node(make_node):
    with make_node(image_disk_mib=DISK_MIB) as node:
        proxy = node.start_proxy(kube=True)
        node.start_kubelet(
            proxy.endpoint,
            config={"evictionHard": {"imagefs.available": "15%"}},
            flags=["--minimum-image-ttl-duration=0s"],
        )
        node.run_pod("bystander")
        yield node


@pytest.fixture
def proxy(node):
    node.link.reset()
    yield (proxy := node.proxies[0])
    configure(proxy, "")
    assert node.get_pod("bystander")["status"]["phase"] == "Running"
    assert proxy.logs("feature.crashed") == []


def configure(proxy, text):
    proxy.write_policy(text)
    proxy.client.reload()


def used_share(node):
    return shutil.disk_usage(node.path(settings.CONTAINERD_ROOT)).used / (DISK_MIB * MIB)


@contextmanager
def peak_share(node):
    shares, done = [], threading.Event()

    def watch():
        while not done.wait(0.005):
            shares.append(used_share(node))

    (thread := threading.Thread(target=watch)).start()
    try:
        yield shares
    finally:
        done.set()
        thread.join()


def refusal(node, name, image):
    node.create_pod(name, image)
    event = wait_for(lambda: next((e for e in node.pod_events(name) if "criproxy: " in e["message"]), None))
    node.delete_pod(name)
    return event["message"]


def prepulled(node):
    conditions = node.api.get(f"/api/v1/nodes/{NODE_NAME}")["status"]["conditions"]
    return next((each for each in conditions if each["type"] == "criproxy/Prepulled"), {})


@pytest.mark.parametrize("mib", [600, 300], ids=["downloaded", "unpacked"])
def test_an_image_that_cannot_fit_is_refused_early_and_its_bytes_go(node, proxy, mib):
    node.link.rate = 50
    with peak_share(node) as shares:
        message = refusal(node, f"huge-{mib}", node.push_image(f"huge-{mib}", [mib]))
    assert f"no room for this image of {mib + 2} MiB" in message
    assert "use a smaller image or a larger disk" in message
    assert max(shares) < 0.6
    wait_for(lambda: "layer-" not in node.ctr("content", "active"), "the partial bytes to go")


def test_max_image_size(node, proxy):
    configure(proxy, policy(maxImageSize="20Mi"))
    node.link.rate = 1
    assert "is 32 MiB compressed, and this node allows 20 MiB" in refusal(
        node, "big", node.push_image("big", [30])
    )


def test_background_work_stops_short_of_where_collection_begins(node, proxy):
    image = node.push_image("weights", [215])  # it would fit, at 87%
    node.link.rate = 50
    with peak_share(node) as shares:
        configure(proxy, prepull(image))
        wait_for(lambda: prepulled(node).get("reason") == "Failed")
    assert "no room for background work" in prepulled(node)["message"]
    assert ended(proxy, image)[0] == ("prepull", "no_room")
    assert max(shares) < 0.6


def test_collection_makes_room_for_a_pull_and_spares_a_kept_image_until_its_policy_goes(node, proxy, cli):
    kept = node.push_image("kept", [10], registry=PRIVATE_REGISTRY)
    node.run_pod("with-secret", spec=pull_secret(node))  # a node may read only its pods' Secrets
    configure(proxy, prepull(kept, keep=True, pullSecrets=["default/registry"]))
    wait_for(lambda: prepulled(node).get("status") == "True", "the kept image")
    assert 'criproxy_prepull_images{policy="model",state="present"} 1' in node.proxy_get(proxy)

    def arrives_after_collection(name):
        unused, wanted = node.push_image("unused", [170]), node.push_image(name, [90])
        node.link.rate = None
        cli("pull", unused, daemon=proxy)
        node.link.rate = 30
        pulling = proxy.client.pulls.pull(str(wanted))
        next(pulling)
        wait_for(lambda: used_share(node) > 0.86 or not is_present(node, unused), "the disk to fill")
        node.link.rate = CRAWL
        wait_for(lambda: not is_present(node, unused), "the kubelet to collect")
        node.link.rate = None
        wait_state(proxy, wanted, "done")
        node.ctr("images", "remove", "--sync", str(wanted), wanted.by_digest, wanted.config.digest)

    arrives_after_collection("first")
    assert is_present(node, kept)
    configure(proxy, "")
    wait_for(lambda: not prepulled(node), "the condition to go")
    arrives_after_collection("second")
    wait_for(lambda: not is_present(node, kept), "the image to be collected")
