"""A real kubelet's pod gets its images while its init container runs."""

import pytest

from criproxy.cri.v1 import cri_pb2 as cri
from criproxy.testing import FakeKubelet
from tests.features.pulls.support import MIB, policy, wait_state
from tests.real.ahead import (
    CRAWL,
    assert_cannot_use,
    create_waiting_pod,
    ended,
    is_fetched,
    is_present,
    know_that_registries_resume,
    let_start,
    provider_flags,
    runs,
)
from tests.real.harness import (
    NEWEST_CONTAINERD,
    PASSWORD,
    PRIVATE_REGISTRY,
    REGISTRY,
    THIRD_REGISTRY,
    settings,
)
from tests.waiting import wait_for

pytestmark = pytest.mark.containerd("CRI-O gets no prefetch")


@pytest.fixture(scope="module")
def node(make_node):
    with make_node(NEWEST_CONTAINERD) as node:
        proxy = node.start_proxy(kube=True, policies=policy(progress={"podCondition": True}))
        proxy.stop()
        know_that_registries_resume(proxy)
        proxy.start()
        node.start_kubelet(
            proxy.endpoint,
            config={"featureGates": {"ImageVolume": True}},
            flags=provider_flags(node, "cloud"),
        )
        yield node


@pytest.fixture
def proxy(node):
    node.link.reset()
    yield (proxy := node.proxies[0])
    node.link.reset()
    for pod in node.list_pods():
        node.delete_pod(pod["metadata"]["name"], wait=False)
    wait_for(lambda: not proxy.client.pulls.list(), "all pulls to end")
    assert proxy.logs("feature.crashed") == []


def test_private_images_come_in_order_while_the_init_container_runs(node, proxy):
    images = [node.push_image(name, [4], registry=PRIVATE_REGISTRY) for name in ("first", "second")]
    create_waiting_pod(node, "private", *images, spec=node.create_pull_secret())

    def prefetched():
        return [each["image"] for each in proxy.logs("pull.finished") if "background" in each]

    wait_for(lambda: str(images[1]) in prefetched(), "the second image")
    assert prefetched()[-2:] == [*map(str, images)]
    assert "first" not in node.ctr("images", "list")
    assert images[0].config.digest not in node.ctr("images", "list")
    wait_for(lambda: "layers-only" not in str(node.leases()), "the layers to move to leases that soon expire")
    node.ctr("leases", "create", "--id", "collect")
    node.ctr("leases", "delete", "--sync", "collect")
    sent = node.link.bytes_sent()
    let_start(node, "private")
    node.wait_ready("private")
    assert [ended(proxy, image) for image in images] == [[("prefetch", "success"), ("", "success")]] * 2
    assert node.link.bytes_sent() == sent
    wait_for(lambda: not node.leases(), "no lease to be left")
    assert PASSWORD not in proxy.log_path.read_text()


def test_a_tag_that_moves_while_the_init_container_runs_gives_the_new_image(node, proxy):
    old = node.push_image("moving", [("old", 1)])
    create_waiting_pod(node, "moving", old)
    wait_for(lambda: is_fetched(proxy, old))
    new = node.push_image("moving", [("new", 1)])
    let_start(node, "moving")
    node.wait_ready("moving")
    assert runs(node, "moving", new)


def test_an_image_that_is_loaded_by_hand_meanwhile_stays(node, proxy):
    node.link.weather[THIRD_REGISTRY].hang = "request"
    create_waiting_pod(node, "loaded", name := f"{THIRD_REGISTRY}/local:dev")
    wait_state(proxy, name, "resolving")
    node.pull_directly(built := node.push_image("built", [1]))
    node.ctr("images", "tag", str(built), name)
    let_start(node, "loaded")
    node.wait_ready("loaded")


def test_an_image_that_is_there_under_another_name_keeps_that_and_gains_none(node, proxy):
    there = node.push_image("twice", [1], multi_arch=True)
    node.pull_directly(there)
    before = node.ctr("images", "list", "--quiet")
    create_waiting_pod(
        node,
        "twice",
        private := str(there).replace(REGISTRY, PRIVATE_REGISTRY),
        spec=node.create_pull_secret(),
    )
    wait_for(lambda: is_fetched(proxy, private))
    assert node.ctr("images", "list", "--quiet") == before


def test_a_pod_that_never_started_leaves_its_private_image_to_nobody(node, proxy):
    image = node.push_image("never", [1], registry=PRIVATE_REGISTRY)
    create_waiting_pod(node, "never", image, spec=node.create_pull_secret())
    wait_for(lambda: is_fetched(proxy, image))
    node.delete_pod("never", wait=False)
    for name, reference in (("by-tag", image), ("by-digest", image.by_digest)):
        assert_cannot_use(node, name, reference)


def test_a_pod_that_is_replaced_leaves_its_bytes_to_the_next(node, proxy):
    image = node.push_image("replaced", [20])
    node.link.weather[REGISTRY].hang = "layer"
    node.create_pod("replaced-0", image)
    wait_state(proxy, image, "downloading", lambda pull: not pull.background and pull.bytes_done > 10 * MIB)
    node.delete_pod("replaced-0")
    node.ctr("leases", "create", "--id", "collect")
    node.ctr("leases", "delete", "--sync", "collect")
    node.link.weather[REGISTRY].hang = None
    node.run_pod("replaced-1", image)
    assert node.link.bytes_sent("replaced") < 23 * MIB


def test_it_yields_to_a_sandbox_that_pulls_its_image(node, proxy):
    large = node.push_image("hog", [20, 20, 20, 20])
    node.link.held = {"hog"}
    create_waiting_pod(node, "hog", large)
    wait_for(lambda: node.link.in_flight["hog"] == 3, "all download slots to be taken")
    wait_for(lambda: "running" in node.container_status("hog", "init").get("state", {}))
    with FakeKubelet(node.runtime_endpoint) as runtime:
        runtime.call("RemoveImage", cri.RemoveImageRequest(image={"image": settings.PAUSE}))
    node.push_image("pause", [("newer", 1)])
    node.run_pod("small")
    assert node.link.bytes_sent("pause") > MIB
    assert wait_state(proxy, large, "downloading").pauses > 0


def test_the_kubelet_goes_on_from_the_bytes_so_far(node, proxy):
    image = node.push_image("halfway", [40])
    node.link.rate = 8
    create_waiting_pod(node, "halfway", image)
    wait_state(proxy, image, "downloading", lambda pull: pull.bytes_done > 14 * MIB)
    node.link.rate = CRAWL
    let_start(node, "halfway")
    assert wait_state(proxy, image, "downloading", lambda pull: not pull.background).bytes_done > 14 * MIB
    node.link.rate = None
    node.wait_ready("halfway")
    assert ended(proxy, image) == [("prefetch", "taken_over"), ("", "success")]
    assert node.link.bytes_sent("halfway") < 44 * MIB


def test_it_yields_to_a_pod_that_waits_and_ends_with_its_own(node, proxy):
    later, now = node.push_image("later", [20, 20, 20, 20]), node.push_image("now", [20])
    node.link.rate = 1
    create_waiting_pod(node, "later", later)
    wait_state(proxy, later, "downloading")
    node.create_pod("now", now)
    wait_for(lambda: set(node.link.in_flight) == {"now"}, "the link to be the waiting pod's alone")
    assert wait_state(proxy, later, "paused").waiting_for == "pulls that are needed sooner"
    node.delete_pod("later", wait=False)
    wait_for(lambda: ended(proxy, later))
    node.link.rate = None
    node.wait_ready("now")
    assert not is_present(node, later)


def test_its_failure_is_not_the_pods(node, proxy):
    image = node.push_image("limited", [1], registry=THIRD_REGISTRY)
    node.link.rate_limited = {THIRD_REGISTRY}
    create_waiting_pod(node, "limited", image)
    assert wait_for(lambda: ended(proxy, image)) == [("prefetch", "rate_limited")]
    node.link.rate_limited = set()
    let_start(node, "limited")
    node.wait_ready("limited")
    assert proxy.logs("pulls.registry_cooling_down") == []
    assert [event for event in node.pod_events("limited") if "429" in event["message"]] == []


def test_the_nodes_credential_provider_serves_prefetch_and_the_command(node, proxy, cli):
    pods, commands = (node.push_image(f"cloud:{tag}", [1], registry=PRIVATE_REGISTRY) for tag in "12")
    create_waiting_pod(node, "cloud", pods)
    assert wait_for(lambda: ended(proxy, pods)) == [("prefetch", "success")]
    cli("pull", commands, daemon=proxy)
    assert is_present(node, commands)


def test_an_image_volume_that_cannot_be_pulled_fails_the_condition(node, proxy):
    volume = {"name": "weights", "image": {"reference": f"{PRIVATE_REGISTRY}/missing:1"}}
    app = {
        "image": node.push_image("mounting", [1]),
        "volumeMounts": [{"name": "weights", "mountPath": "/w"}],
    }
    node.create_pod("mounting", containers=[app], spec={"volumes": [volume]})
    wait_for(lambda: ended(proxy, app["image"]), "the container's own image")
    wait_for(lambda: "ImagePull" in str(node.container_status("mounting")), "the kubelet to give up")
    condition = wait_for(lambda: node.pod_condition("mounting", "criproxy/ImagesPulled"))
    assert (condition["status"], condition["reason"]) == ("False", "Failed")
    assert "missing:1: failed" in condition["message"]


def test_a_daemon_that_the_kubelet_goes_past_fetches_nothing_to_take_back(node, proxy, request):
    aside = node.start_proxy(kube=True)
    request.addfinalizer(aside.kill)
    wait_for(lambda: aside.client.status().features["kube"]["watchingPods"])
    node.link.rate = 4
    create_waiting_pod(node, "past", image := node.push_image("past", [8]))
    wait_for(lambda: is_fetched(proxy, image), "the prefetch")
    let_start(node, "past")
    node.wait_ready("past")
    assert (list(aside.client.pulls.list(recent=True)), is_present(node, image)) == ([], True)
