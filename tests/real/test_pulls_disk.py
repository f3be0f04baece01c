"""A small disk, with a real kubelet that collects images and evicts pods: the disk guard, and Prepull."""

import os
import shutil
import threading
from contextlib import contextmanager

import pytest

from criproxy.testing import FakeKubelet
from tests.features.pulls.support import MIB, policy, prepull, wait_state
from tests.real.ahead import (
    CRAWL,
    configure,
    create_waiting_pod,
    ended,
    has_layers,
    is_fetched,
    is_present,
    prepulled,
)
from tests.real.harness import NODE_NAME, REGISTRY, images, settings
from tests.waiting import wait_for

DISK_MIB, DISK_INODES = 500, 12_000


@pytest.fixture
def node(make_node):
    """One for each test: what is borrowed stays for minutes, and would change the next test's sums."""
    with make_node(image_disk_mib=DISK_MIB, image_disk_inodes=DISK_INODES) as node:
        proxy = node.start_proxy(kube=True)
        node.start_kubelet(
            proxy.endpoint,
            config={"evictionHard": {"imagefs.available": "15%", "imagefs.inodesFree": "5%"}},
            flags=["--minimum-image-ttl-duration=0s"],
        )
        node.run_pod("bystander")
        yield node


@pytest.fixture
def proxy(node):
    yield (proxy := node.proxies[0])
    assert node.get_pod("bystander")["status"]["phase"] == "Running"
    assert proxy.logs("feature.crashed") == []


def used_share(node):
    usage = shutil.disk_usage(node.path(settings.CONTAINERD_ROOT))
    return usage.used / usage.total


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


def has_had_pressure(node):
    events = node.api.get(f"/api/v1/events?fieldSelector=involvedObject.name={NODE_NAME}")["items"]
    return any(each["reason"] in ("EvictionThresholdMet", "NodeHasDiskPressure") for each in events)


def test_a_pod_that_cannot_start_gives_its_room_to_one_that_can(node, proxy):
    unused = [node.push_image(f"stuck-{n}", [30]) for n in range(6)]

    def are_held():
        """Of the first two. Later ones may borrow what is left after the ordinary pod's download."""
        return [has_layers(node, image) for image in unused[:2]]

    node.link.rate = 50
    with peak_share(node) as shares:
        create_waiting_pod(node, "stuck", *unused)
        wait_for(lambda: is_fetched(proxy, unused[1]), "the second prefetch")
        assert are_held() == [True, True]
        node.run_pod("ordinary", node.push_image("ordinary", [110]))
    assert max(shares) < 0.85
    assert are_held() == [False, False]
    assert not has_had_pressure(node)


def test_a_kept_image_of_very_many_files_does_not_stay(node, proxy):
    def free():
        return os.statvfs(node.path(settings.CONTAINERD_ROOT)).f_ffree

    count = free() - 0.03 * DISK_INODES  # it would fit, below the kubelet's threshold
    image = node.push_image("files", [count * images.SMALL_FILE_BYTES / MIB], small_files=True)
    configure(proxy, prepull(image, keep=True))
    wait_for(lambda: prepulled(node).get("reason") == "Failed")
    assert "bytes or inodes" in prepulled(node)["message"]
    configure(proxy, "")
    wait_for(lambda: free() > count, "its files to go")
    assert not is_present(node, image)


def test_on_a_disk_full_of_unused_images_a_prepull_takes_the_place_of_one(node, proxy):
    old = [node.push_image(f"old-{n}", [mib]) for n, mib in enumerate((100, 95))]
    for image in old:
        node.pull_directly(image)
    (node.path(settings.CONTAINERD_ROOT) / "filler").write_bytes(
        bytes(int((0.81 - used_share(node)) * DISK_MIB * MIB))
    )
    configure(proxy, prepull(small := node.push_image("small", [7])))
    wait_for(lambda: prepulled(node).get("status") == "True", "the Prepull")
    assert [is_present(node, image) for image in (*old, small)] == [False, True, True]


def test_collection_makes_room_for_a_pull_and_spares_a_kept_image_until_its_policy_goes(node, proxy, cli):
    kept = node.push_image("kept", [10])
    configure(proxy, prepull(kept, keep=True))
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


def test_a_finished_jobs_files_count_as_free(make_node):
    with make_node(image_disk_mib=200) as node:
        proxy = node.start_proxy(kube=True)
        node.start_kubelet(proxy.endpoint, config={"evictionHard": {"imagefs.available": "15%"}})
        command = ["dd", "if=/dev/zero", "of=/result", "bs=1M", "count=150"]
        node.create_pod("job", command=command, spec={"restartPolicy": "Never"})
        wait_for(lambda: node.get_pod("job")["status"]["phase"] == "Succeeded", "the job to end")
        image = node.push_image("next", [36])
        node.link.weather[REGISTRY].hang = "layer"
        with FakeKubelet(proxy.endpoint) as kubelet:
            call = kubelet.start_pull(str(image))
            wait_for(lambda: call.done() or used_share(node) < 0.5, "the kubelet to free it")
            node.link.reset()
            assert call.result(60).image_ref == image.config.digest
