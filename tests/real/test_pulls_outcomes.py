"""criproxy never changes how a pull ends, judged by replies, listings and the registry's counts."""

import json
import os
import signal
import time
from contextlib import suppress

import grpc
import pytest

from criproxy.cri.v1 import cri_pb2 as cri
from criproxy.features.pulls.request import SKEW_SECONDS
from criproxy.testing import FakeKubelet, FakePod
from criproxy.testing.daemon import Daemon
from tests.features.pulls.support import MIB, SECONDS, failure, find, jwt, policy, wait_state
from tests.real.harness import (
    DEFAULT_CONTAINERD,
    NEWEST_CONTAINERD,
    OTHER_REGISTRY,
    PASSWORD,
    REGISTRY,
    THIRD_REGISTRY,
    USERNAME,
    Node,
    Weather,
    runtimes,
    settings,
)
from tests.real.harness.tap import Tap
from tests.waiting import wait_for

ACCOUNT = (USERNAME, PASSWORD)
#: In MiB/s. A pull is alive at this rate, and never near its end.
CRAWL = 0.05
SYSTEM_CRITICAL = 2_000_000_000  # the priority from which Kubernetes calls a pod critical


@pytest.fixture(scope="module", params=runtimes(DEFAULT_CONTAINERD, NEWEST_CONTAINERD))
def node(make_node, request):
    with make_node(request.param) as node:
        node.start_proxy()
        yield node


@pytest.fixture
def proxy(node):
    node.link.reset()
    configure(proxy := node.proxies[0])
    yield proxy
    node.link.reset()
    wait_for(lambda: not proxy.client.pulls.list(), "all pulls to end")
    assert proxy.logs("feature.crashed") == []


@pytest.fixture
def kubelet(proxy):
    with FakeKubelet(proxy.endpoint) as kubelet:
        yield kubelet


@pytest.fixture
def tapped(node, tmp_path_factory):
    """A tap on containerd, a proxy before it, and a kubelet before that."""
    node.link.reset()
    with (
        Tap(node) as tap,
        Daemon(tmp_path_factory.mktemp("tap"), tap.endpoint) as proxy,
        FakeKubelet(proxy.endpoint) as kubelet,
    ):
        yield tap, proxy, kubelet
        assert proxy.logs("feature.crashed") == []


def configure(proxy, **spec):
    proxy.write_policy(policy(**spec))
    proxy.client.reload()


def image_id(call):
    """CRI-O answers with the manifest's digest."""
    reference = call.result(SECONDS).image_ref
    with FakeKubelet(Node.running[-1].runtime_endpoint) as runtime:
        found = runtime.call("ImageStatus", cri.ImageStatusRequest(image={"image": reference})).image.id
    return "sha256:" + found.removeprefix("sha256:")


def wait_callers(proxy, count):
    wait_for(lambda: sum(pull.callers for pull in proxy.client.pulls.list()) == count, f"{count} callers")


def fetch_half(node, proxy, kubelet, image, **options):
    """Start a pull, and freeze its last layer halfway."""
    layer = image.layers[-1]
    node.link.weather[str(image).partition("/")[0]].hang = "layer"
    call = kubelet.start_pull(str(image), **options)
    wait_state(
        proxy, image, "downloading", lambda pull: pull.bytes_done >= image.layer_bytes - layer.size // 2 - MIB
    )
    return call


def assert_retry_resumes(node, kubelet, image, **options):
    """The kubelet backs off before its retry. Meanwhile the node goes on, and containerd collects garbage."""

    def another_pull_works():
        with suppress(grpc.RpcError):
            return kubelet.pull(str(node.push_image("meanwhile")))

    for weather in node.link.weather.values():
        weather.hang = None
    wait_for(another_pull_works)
    node.ctr("leases", "create", "--id", "collect")
    node.ctr("leases", "delete", "--sync", "collect")
    assert image_id(kubelet.start_pull(str(image), **options)) == image.config.digest
    assert node.link.bytes_sent(image.repository) < image.layers[-1].size + 3 * MIB


def test_a_caller_after_a_tag_has_moved_gets_the_new_image(node, proxy, kubelet):
    old = node.push_image("moving", [("old", 16)])
    node.link.rate = CRAWL
    first = kubelet.start_pull(str(old))
    wait_for(lambda: node.link.in_flight)
    new = node.push_image("moving", [("new", 1)])
    second = kubelet.start_pull(str(new))
    wait_callers(proxy, 2)
    node.link.rate = None
    assert (image_id(first), image_id(second)) == (old.config.digest, new.config.digest)


def test_later_callers_share_one_call_with_the_request_of_one_that_stayed(node, tapped):
    tap, proxy, kubelet = tapped
    image = node.push_image("popular", [16])
    node.link.rate = CRAWL
    calls = {}
    for name in ("first", "leaves", "stays", "stays-too"):
        calls[name] = kubelet.start_pull(str(image), pod=FakePod.named(name))
        wait_callers(proxy, len(calls))
        wait_for(lambda: node.link.in_flight)
    calls.pop("leaves").cancel()
    wait_callers(proxy, 3)
    node.link.rate = None
    assert {image_id(call) for call in calls.values()} == {image.config.digest}
    senders = [request.sandbox_config.metadata.name for request in tap.pulls]
    assert senders in (["first", "stays"], ["first", "stays-too"])
    assert node.link.bytes_sent(digest=image.layers[1].digest) == image.layers[1].size


def test_callers_by_digest_join_a_running_pull(node, proxy, kubelet):
    image = node.push_image("pinned", [16])
    node.link.rate = CRAWL
    calls = [kubelet.start_pull(image.by_digest)]
    wait_for(lambda: node.link.in_flight)
    calls += [kubelet.start_pull(image.by_digest) for _ in range(2)]
    wait_callers(proxy, 3)
    node.link.rate = None
    assert {image_id(call) for call in calls} == {image.config.digest}
    if node.is_crio:  # it makes no HEAD request, and shares no download
        assert node.link.bytes_sent("pinned") < 17 * 2**20
    else:
        assert len(node.link.resolves("pinned")) == 1


@pytest.mark.containerd("it needs a pause, or kept bytes")
def test_a_token_that_expires_during_a_pause_costs_a_retry_but_no_bytes(node, proxy, kubelet):
    configure(proxy, maxParallelLarge=1, largeAbove="4Mi")
    weather = node.link.weather[OTHER_REGISTRY] = Weather(auth="bearer")
    image, better = node.push_image("expiring", [32], registry=OTHER_REGISTRY), node.push_image("better", [5])
    call = fetch_half(node, proxy, kubelet, image, auth=ACCOUNT)
    node.link.rate = CRAWL
    passing = kubelet.start_pull(str(better))
    wait_state(proxy, image, "paused")
    weather.password, node.link.rate = "renewed", None
    assert image_id(passing) == better.config.digest
    assert "401" in failure(call)[1]
    assert_retry_resumes(node, kubelet, image, auth=(USERNAME, "renewed"))


@pytest.mark.containerd("it needs a pause, or kept bytes")
def test_the_retry_after_containerd_died_resumes(node, proxy, kubelet):
    image = node.push_image("interrupted", [32])
    call = fetch_half(node, proxy, kubelet, image)
    os.kill(
        proxy.pid, signal.SIGSTOP
    )  # so containerd is back by the time that the proxy could drop the bytes
    try:
        node.restart_runtime(signal.SIGKILL)
    finally:
        os.kill(proxy.pid, signal.SIGCONT)
    assert failure(call)[0] is grpc.StatusCode.UNAVAILABLE
    assert_retry_resumes(node, kubelet, image)


@pytest.mark.containerd("CRI-O retries for minutes before it reports one")
def test_after_a_rate_limit_no_pods_pull_waits(node, proxy, kubelet):
    present, refused = (
        node.push_image(name, [0.1], registry=THIRD_REGISTRY) for name in ("present", "refused")
    )
    kubelet.pull(str(present))
    node.link.rate_limited.add("refused")
    assert "429" in failure(kubelet.start_pull(str(refused)))[1]
    assert kubelet.pull(str(present), pod=FakePod.named("check", namespace="other"))
    assert wait_state(proxy, refused, "failed").result == "rate_limited"

    def waits():
        return [
            line.get("waiting_for") for line in proxy.logs("pull.queued") if line["image"] == str(present)
        ]

    assert wait_for(lambda: waits()[1:]) == [None]


@pytest.mark.containerd("it needs a pause")
def test_a_paused_pull_is_resumed_before_its_token_expires(node, proxy, kubelet):
    configure(proxy, maxParallelLarge=1, largeAbove="4Mi")
    token = jwt(time.time() + SKEW_SECONDS + 20)
    node.link.weather[OTHER_REGISTRY] = Weather(auth="bearer", password=token)
    image, better = node.push_image("dated", [32], registry=OTHER_REGISTRY), node.push_image("slow", [5])
    call = fetch_half(node, proxy, kubelet, image, auth=(USERNAME, token))
    node.link.held.add("slow")
    passing = kubelet.start_pull(str(better))
    wait_state(proxy, image, "paused")
    node.link.weather[OTHER_REGISTRY].hang = None
    assert (image_id(call), passing.done()) == (image.config.digest, False)


@pytest.mark.parametrize("ending", ["timeout", "cancel"])
def test_a_pull_that_we_end_succeeds_if_the_runtime_has_stored_the_image(node, tapped, cli, ending):
    tap, proxy, kubelet = tapped
    image = node.push_image(f"stored-{ending}", [1])
    tap.hold_replies = True
    call = kubelet.start_pull(str(image))
    wait_for(lambda: tap.held)
    tap.hold_replies = False
    if ending == "timeout":
        configure(proxy, pullTimeout="1ms")
    else:
        assert "already stored" in cli("pulls", "cancel", find(proxy, image).id, daemon=proxy).stdout
    assert image_id(call) == image.config.digest
    assert wait_state(proxy, image, "done").result == "success"


def test_an_image_that_another_account_stored_is_no_success(node, proxy, kubelet):
    """Success would entitle this caller to the image, and the registry never let it in."""
    weather = node.link.weather[REGISTRY] = Weather(auth="basic")
    image = node.push_image("not-yours", [1])
    kubelet.pull(str(image), auth=ACCOUNT)
    weather.hang = "request"
    configure(proxy, pullTimeout="1s")
    call = kubelet.start_pull(str(image), auth=(USERNAME, "wrong"))
    assert failure(call)[0] is grpc.StatusCode.DEADLINE_EXCEEDED


@pytest.mark.containerd("it needs a pause, or kept bytes")
def test_an_index_with_gzip_and_zstd_shows_what_is_really_fetched(node, proxy, kubelet):
    """containerd 2 reads both manifests and takes either, so a wrong guess may need a few images to show."""

    def check(image):
        call = fetch_half(node, proxy, kubelet, image)
        [layer] = [b for b in image.layers + image.zstd_layers if node.link.bytes_sent(digest=b.digest)]
        pull = find(proxy, image)
        assert (pull.bytes_total, [each.digest for each in pull.layers]) == (layer.size, [layer.digest])
        node.link.weather[REGISTRY].hang = None
        assert image_id(call) == image.config.digest

    for number in range(6):
        check(node.push_image(f"twofold-{number}", [6], zstd=True, busybox=False))


@pytest.mark.parametrize("stage", ["request", "manifest", "config", "layer"])
def test_pulls_that_hang_hold_up_no_other(node, proxy, kubelet, stage):
    node.link.weather[OTHER_REGISTRY].hang = stage
    images = [node.push_image(f"hung-{stage}-{n}", [1], registry=OTHER_REGISTRY) for n in range(8)]
    hung = [kubelet.start_pull(str(image)) for image in images]
    wait_callers(proxy, len(hung))
    # Three are enough to take all of containerd 2's download slots.
    wait_for(lambda: (len(node.link.in_flight) if stage == "layer" else node.link.unanswered) >= 3)
    healthy = node.push_image(f"healthy-{stage}", [1])
    assert image_id(kubelet.start_pull(str(healthy))) == healthy.config.digest
    assert not any(call.done() for call in hung)
    node.link.weather[OTHER_REGISTRY].hang = None
    assert [image_id(call) for call in hung] == [image.config.digest for image in images]


def test_a_static_pod_is_critical_with_no_api_server(node, proxy, kubelet):
    configure(proxy, maxParallel=1)
    running, plain, static = (node.push_image(name, [16]) for name in ("running", "plain", "static"))
    node.link.rate = CRAWL
    for image, state in ((running, "downloading"), (plain, "queued")):
        kubelet.start_pull(str(image), pod=FakePod.named(image.repository))
        wait_state(proxy, image, state)
    (manifests := node.dir / "manifests").mkdir()
    spec = {"hostNetwork": True, "containers": [{"name": "app", "image": str(static)}]}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "static"}, "spec": spec}
    (manifests / "static.json").write_text(json.dumps(pod))
    own = {"containerRuntimeEndpoint": proxy.endpoint, "staticPodPath": str(manifests)}
    config = node.dir / "standalone.yaml"
    config.write_text(json.dumps(settings.kubelet("", own)))
    node.spawn("kubelet", ["kubelet", f"--config={config}"])
    try:
        pull = wait_for(lambda: find(proxy, static), "the static pod's pull")
        assert pull.priority >= SYSTEM_CRITICAL
        assert pull.position < find(proxy, plain).position
    finally:
        node.stop_kubelet()
