"""Bytes, pauses and leases on each real containerd. No kubelet is needed for these."""

import json
import threading

import grpc
import pytest

from criproxy.testing import FakeKubelet, FakePod
from criproxy.testing.daemon import Daemon
from tests.features.pulls.support import MIB, SECONDS, failure, find, policy, prepull, wait_state
from tests.real.harness import (
    OTHER_REGISTRY,
    PASSWORD,
    PRIVATE_REGISTRY,
    REGISTRY,
    THIRD_REGISTRY,
    USERNAME,
    Weather,
)
from tests.scraping import total
from tests.waiting import wait_for

pytestmark = pytest.mark.containerd("it is about leases")

ONE_LARGE = {"maxParallelLarge": 1, "largeAbove": "8Mi"}
#: In MiB/s. A probe is judged by how long a few MiB take, which must be long beside a busy machine's stalls.
PROBED_RATE = 1.5


@pytest.fixture(scope="module")
def shared_proxy(each_node):
    return each_node.start_proxy()


@pytest.fixture
def node(each_node):
    each_node.link.reset()
    return each_node


@pytest.fixture
def proxy(node, shared_proxy):
    configure(shared_proxy)
    yield shared_proxy
    wait_for(lambda: not shared_proxy.client.pulls.list(), "all pulls to end")
    wait_for(lambda: not node.leases(), "no lease to be left")
    assert shared_proxy.logs("feature.crashed") == []


@pytest.fixture
def kubelet(proxy):
    with FakeKubelet(proxy.endpoint) as kubelet:
        yield kubelet


def configure(proxy, **spec):
    proxy.write_policy(policy(**ONE_LARGE | spec))
    proxy.client.reload()


def bytes_fetched(node, proxy):
    port = int(proxy.client.status().metrics_address.rpartition(":")[2])
    return total(node.http_get(port, "/metrics"), "criproxy_pull_bytes_total")


def begin(node, proxy, kubelet, image, mib=3, **options):
    """Start a pull, and freeze it once that much more than the busybox layer has arrived."""
    node.link.rate = 8
    call = kubelet.start_pull(str(image), **options)
    wait_for(lambda: node.link.bytes_sent(image.repository) > mib * MIB)
    node.link.held.add(image.repository)
    wait_state(proxy, image, "downloading", lambda pull: pull.bytes_done > image.layers[0].size)
    return call


def release(node, *calls):
    node.link.rate = None
    node.link.held.clear()
    assert all(call.result(SECONDS).image_ref for call in calls)


def test_totals_are_the_manifests_with_an_index_credentials_and_present_layers(node, proxy, kubelet):
    kubelet.pull(str(node.push_image("base", [("os", 30)])))
    image = node.push_image("private", [("os", 30), 12, 9], multi_arch=True, registry=PRIVATE_REGISTRY)
    fetched_before = bytes_fetched(node, proxy)
    seen, frames = [], proxy.client.pulls.watch()
    next(frames)

    def watch():
        for frame in frames:
            seen.extend(pull for pull in frame if pull.image == str(image))
            if seen and seen[-1].result:
                frames.close()

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    call = begin(node, proxy, kubelet, image, auth=(USERNAME, PASSWORD))
    pull = find(proxy, image)
    assert [(layer.digest, layer.bytes_total) for layer in pull.layers] == [
        (b.digest, b.size) for b in image.layers
    ]
    assert [layer.bytes_done == layer.bytes_total for layer in pull.layers] == [True, True, False, False]
    release(node, call)
    watcher.join(SECONDS)

    done = [pull.bytes_done for pull in seen]
    assert done == sorted(done)
    assert (seen[-1].state, seen[-1].bytes_done, seen[-1].bytes_total) == ("done", *[image.layer_bytes] * 2)
    fetched = bytes_fetched(node, proxy) - fetched_before
    assert fetched == image.layers[2].size + image.layers[3].size
    assert PASSWORD not in proxy.log_path.read_text() + str(seen)


def test_a_layer_whose_blob_was_discarded_after_unpacking_is_present(node, proxy, kubelet):
    base = node.push_image("discarded", [("thin", 20)])
    kubelet.pull(str(base))
    node.ctr("content", "delete", base.layers[1].digest)
    image = node.push_image("on-top", [("thin", 20), 2])
    node.link.rate = 0
    call = kubelet.start_pull(str(image))
    pull = wait_state(proxy, image, "downloading")
    assert (pull.bytes_total - pull.bytes_done, pull.large) == (image.layers[2].size, False)
    release(node, call)


def test_a_paused_pull_fetches_almost_nothing_twice(node, proxy, kubelet):
    huge, big = node.push_image("huge", [24, 24]), node.push_image("big", [10])
    first = begin(node, proxy, kubelet, huge, mib=12)
    node.link.held.add("big")
    second = kubelet.start_pull(str(big))
    wait_state(proxy, huge, "paused")
    wait_for(lambda: node.link.in_flight == {"big": 1})
    release(node, first, second)
    assert wait_state(proxy, huge, "done").pauses
    assert node.link.bytes_sent("huge") < 50 * MIB


def test_small_pulls_pass_a_large_one_that_has_all_the_download_slots(node, proxy, kubelet):
    huge = node.push_image("hog", [20] * 4)
    small = [node.push_image(f"small{n}", [0.1]) for n in range(4)]
    node.link.rate = 4
    call = kubelet.start_pull(str(huge))
    wait_for(lambda: node.link.in_flight["hog"] >= 3)
    for pull in [kubelet.start_pull(str(image)) for image in small]:
        pull.result(SECONDS)
    pull = wait_state(proxy, huge, "downloading")
    assert not any(layer.bytes_done == layer.bytes_total for layer in pull.layers[1:])
    assert (pull.pauses > 0) == (node.runtime.startswith("2."))
    release(node, call)


def test_pulls_that_share_a_layer_wait_for_it_or_take_it_over(node, proxy, kubelet):
    configure(proxy, preempt=False)
    first, second = (
        node.push_image(name, [("common", 24), mib]) for name, mib in (("one", 20), ("two", 0.1))
    )
    calls = [begin(node, proxy, kubelet, first, mib=8), kubelet.start_pull(str(second))]
    waiting = wait_state(proxy, second, "waiting")
    assert 0 < waiting.layers[1].bytes_done < waiting.layers[1].bytes_total
    calls.pop().cancel()
    wait_state(proxy, second, "failed")

    configure(proxy)
    calls.append(kubelet.start_pull(str(second)))
    wait_for(lambda: find(proxy, first).pauses)
    release(node, *calls)
    assert node.link.bytes_sent(digest=first.layers[1].digest) < 26 * MIB


def test_a_cancelled_pull_leaves_no_lease_and_a_stalled_one_keeps_its_bytes_for_the_retry(
    node, proxy, kubelet
):
    code, message = failure(kubelet.start_pull(f"{OTHER_REGISTRY}/missing:1"))
    assert (code, message.endswith("not found")) == (grpc.StatusCode.NOT_FOUND, True)
    begin(node, proxy, kubelet, node.push_image("cancelled", [20])).cancel()
    wait_for(lambda: not node.link.in_flight)
    call = begin(node, proxy, kubelet, stalled := node.push_image("stalled", [20]))
    configure(proxy, stallTimeout="1s")
    assert "stalled: no new byte for 1s" in failure(call)[1]
    wait_for(lambda: len(node.leases()) == 1)
    assert "containerd.io/gc.expire" in node.leases()[0]
    assert proxy.client.status().features["pulls"]["keptLeases"] == 1
    configure(proxy)
    release(node)
    assert kubelet.pull(str(stalled))
    assert node.link.bytes_sent("stalled") < 22 * MIB


def test_bytes_outlive_a_killed_proxy(node, proxy, kubelet):
    image = node.push_image("survivor", [24])
    call = begin(node, proxy, kubelet, image, mib=10)
    proxy.kill()
    assert failure(call)[0] is grpc.StatusCode.UNAVAILABLE
    proxy.start()
    node.ctr("leases", "create", "--id", "collect")
    node.ctr("leases", "delete", "--sync", "collect")  # runs the garbage collector
    with FakeKubelet(proxy.endpoint) as restarted:
        release(node, restarted.start_pull(str(image)))
    assert node.link.bytes_sent("survivor") < 26 * MIB


def test_a_registry_that_ignores_ranges_is_noticed(node, proxy, kubelet):
    huge = node.push_image("rangeless", [40], registry=OTHER_REGISTRY)
    node.link.weather[OTHER_REGISTRY].ignore_range, node.link.rate = True, 4
    first = kubelet.start_pull(str(huge))
    wait_for(lambda: node.link.bytes_sent("rangeless") > 20 * MIB)
    node.link.held.add("better")
    second = kubelet.start_pull(str(node.push_image("better", [9])))
    wait_state(proxy, huge, "paused")
    second.cancel()
    wait_for(lambda: any(OTHER_REGISTRY in warning for warning in proxy.client.status().warnings))
    release(node, first)


def test_a_rate_limit_cools_its_registry_down_for_background_work(node, proxy, kubelet):
    limited, ahead = (node.push_image(name, [0.1], registry=THIRD_REGISTRY) for name in ("limited", "ahead"))
    node.link.rate_limited.add("limited")
    assert "429" in failure(kubelet.start_pull(str(limited)))[1]
    [line] = wait_for(lambda: proxy.logs("pulls.registry_cooling_down"))
    assert line["registry"] == THIRD_REGISTRY
    proxy.write_policy(prepull(ahead))
    proxy.client.reload()
    wait_state(proxy, ahead, "queued", lambda pull: "rate limit" in pull.waiting_for)
    assert kubelet.pull(str(node.push_image("wanted", [0.1], registry=THIRD_REGISTRY)))
    assert not node.link.resolves("ahead")
    configure(proxy)


@pytest.mark.parametrize("words", ["429 Too Many Requests", "\toomanyrequests"])
def test_a_pods_own_text_in_an_error_is_no_rate_limit(node, proxy, kubelet, words):
    """Each version quotes the name of the missing image, and 1.7 the annotation too."""
    pod = FakePod.named("odd", annotations={"io.containerd.cri.runtime-handler": words})
    image = f"{REGISTRY}/{'odd' if node.runtime == '1.7' else 'toomanyrequests'}:{len(words)}"
    message = failure(kubelet.start_pull(image, pod=pod))[1]
    assert "toomanyrequests" in message or words in message
    assert wait_state(proxy, image, "failed").result == "error"


@pytest.fixture
def new_proxy(node, tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("new"), node.runtime_endpoint) as proxy:
        yield proxy
        assert proxy.logs("feature.crashed") == []


def test_on_a_new_daemon_a_small_image_passes_one_that_is_a_fifth_done(node, new_proxy):
    large, small = (
        node.push_image("fifth", [60], busybox=False),
        node.push_image("passing", [10], busybox=False),
    )
    node.link.rate = PROBED_RATE
    with FakeKubelet(new_proxy.endpoint) as kubelet:
        call = kubelet.start_pull(str(large))
        wait_for(lambda: node.link.bytes_sent("fifth") > 12 * MIB)
        passing = kubelet.start_pull(str(small))
        wait_state(new_proxy, large, "paused", lambda pull: pull.behind)
        release(node, passing, call)
    assert node.link.bytes_sent("fifth") < 63 * MIB
    stored = new_proxy.state_dir / "registries.json"
    assert json.loads(stored.read_text())["data"]["resume"] == [REGISTRY]


def test_a_prepull_fetches_a_layer_at_most_twice_from_a_registry_that_ignores_ranges(node, new_proxy):
    image = node.push_image("twice", [40], registry=OTHER_REGISTRY, busybox=False)
    weather = node.link.weather[OTHER_REGISTRY] = Weather(ignore_range=True, rate=PROBED_RATE)
    new_proxy.write_policy(prepull(image))
    new_proxy.client.reload()
    wait_state(new_proxy, image, "downloading", lambda pull: pull.bytes_done > 8 * MIB)
    weather.rate = 8
    with FakeKubelet(new_proxy.endpoint) as kubelet:
        for n in range(4):
            wait_for(lambda n=n: node.link.bytes_sent("twice") > (n + 1) * 8 * MIB)
            node.link.held.add(f"brief-{n}")
            call = kubelet.start_pull(str(brief := node.push_image(f"brief-{n}", [2], busybox=False)))
            wait_state(new_proxy, brief, "downloading")
            if n == 0:
                wait_state(new_proxy, image, "paused")
            release(node, call)
    wait_for(lambda: str(image) in node.image_names())
    sent = [each.bytes_sent for each in node.link.requests if each.reference == image.layers[0].digest]
    assert len(sent) <= 3  # the first may be the probe, of a few MiB
    assert sum(sent) <= 2 * image.layers[0].size
