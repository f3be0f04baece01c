"""What is prefetched, when, and with which credentials."""

import asyncio
import time

import pytest

from criproxy.core.errors import UserError
from criproxy.cri.v1 import cri_pb2 as cri
from criproxy.features.faults.notices import ArmedMethods
from criproxy.relay.call import Reply
from tests.features.pulls.ahead import ACCOUNT, AheadNode, docker_config, provider_answer
from tests.features.pulls.node import virtual
from tests.features.pulls.support import MIB

DONE = [("prefetch", "success")]


async def seconds_for(call):
    began = time.monotonic()
    assert (await call).startswith("sha256:")
    return time.monotonic() - began


@virtual
async def test_missing_images_come_one_after_another_as_the_kubelet_would_ask(folder):
    async with AheadNode(folder) as node:
        images = [node.define("init", 20), node.define("there", present=True), node.define("app", 20)]
        annotations = {"io.containerd.cri.runtime-handler": "kata"}
        node.pods.bind("web", *images, runtime_class="kata", annotations=annotations)
        await asyncio.sleep(5)
        assert [request.image.image for request in node.requests] == images[::2]
        assert (node.simulator.peak_pulls, node.ended(images[2])) == (1, DONE)
        last = node.requests[-1]
        assert (last.image.runtime_handler, last.sandbox_config.metadata.namespace) == (
            "kata-handler",
            "default",
        )
        assert last.sandbox_config.annotations == annotations
        assert (
            node.journal.in_flight == 0 == node.metrics.get_sample_value("criproxy_pull_queue_seconds_count")
        )


@pytest.mark.parametrize("why", ["off", "fault", "opaque", "no leases", "unknown class", "asked", "started"])
@virtual
async def test_when_nothing_is_prefetched(folder, why):
    async with AheadNode(folder, containerd_api=why != "no leases") as node:
        node.configure(prefetch=why != "off")
        node.notices.publish(ArmedMethods(methods=frozenset(["PullImage" if why == "fault" else "Version"])))
        if why == "opaque":
            node.feature._context.runtimes.known.clear()
        image = node.define("app", error="not found")
        node.pods.bind("web", image, runtime_class="missing" if why == "unknown class" else "")
        node.notices.publish(ArmedMethods(methods=frozenset()))
        if why == "asked":
            await node.pull(image)
        elif why == "started":
            node.pods.bind("web")
        await asyncio.sleep(60)
        assert (len(node.requests), node.feature.pulls(), node.crashes) == (why == "asked", [], [])


@virtual
async def test_it_tries_once_and_goes_on_to_the_next_image(folder):
    async with AheadNode(folder) as node:
        images = node.define("bad", error="not found"), node.define("good")
        for _ in range(5):
            node.pods.bind("web", *images)
            await asyncio.sleep(100)
        assert [*map(node.ended, images)] == [[("prefetch", "error")], DONE]


@virtual
async def test_the_layers_wait_for_their_pod_and_the_kubelet_makes_its_own_pull(folder):
    async with AheadNode(folder) as node:
        node.pods.bind("web", image := node.define("app", 100))
        await asyncio.sleep(700)
        assert (node.has_layers(image), node.simulator._store.names) == (True, {})
        assert await seconds_for(node.pull(image)) < 0.3
        await asyncio.sleep(10)
        assert (node.has(image), node.simulator.bytes_fetched, node.simulator.leases) == (True, 100 * MIB, {})


@pytest.mark.parametrize(("seconds", "is_claimed"), [(3, True), (10, True), (10, False)])
@virtual
async def test_the_bytes_of_a_pod_that_is_gone_wait_a_little_for_its_successor(folder, seconds, is_claimed):
    async with AheadNode(folder) as node:
        for pod in ("old", "new"):
            node.pods.bind(pod, image := node.define("app", 100))
            await asyncio.sleep(seconds)
            node.pods.bind(pod)
            await asyncio.sleep(30 if pod == "old" else 500)
        if is_claimed:
            await node.pull(image, "new")
            assert node.simulator.bytes_fetched == 100 * MIB
        await asyncio.sleep(110)
        assert (node.simulator.leases, node.disk_usage().used > 0) == ({}, is_claimed)


@pytest.mark.parametrize(
    ("config", "most"), [({}, 6), ({"maxParallelImagePulls": 2}, 2), ({"serializeImagePulls": True}, 1)]
)
@virtual
async def test_it_keeps_to_the_kubelets_limit(folder, config, most):
    async with AheadNode(folder) as node:
        node.run_kubelet(**config)
        for n in range(6):
            node.pods.bind(f"web-{n}", node.define(f"app-{n}", 20))
        await asyncio.sleep(20)
        assert (node.simulator.peak_pulls, node.simulator.bytes_fetched) == (most, 120 * MIB)


@pytest.mark.parametrize(("is_pinned", "seconds"), [(False, 2), (True, 12)])
@virtual
async def test_it_yields_to_a_slow_sandbox_for_a_time(folder, is_pinned, seconds):
    async def hang(answer):
        await asyncio.sleep(100)

    async def listing(answer):
        return Reply(cri.ListImagesResponse(images=[{"pinned": is_pinned}]).SerializeToString())

    async with AheadNode(folder) as node:
        node.pods.bind("web", image := node.define("app", 2000))
        await asyncio.sleep(5)
        node.intercept("RunPodSandbox", hang)
        node.intercept("ListImages", listing)
        node.start(node.run_pod())
        await asyncio.sleep(seconds - 1.5)
        assert node.view(image).state == "downloading"
        await asyncio.sleep(1.5)
        assert node.view(image).state == "paused"
        await asyncio.sleep(31)
        assert node.view(image).state == "downloading"


@virtual
async def test_no_other_account_pays_for_a_secret_that_cannot_be_read(folder):
    async def away(namespace, name):
        raise UserError("the API server is away")

    async with AheadNode(folder) as node:
        node.cluster.pull_secret = away
        node.pods.bind("web", node.define("public"), pull_secrets=("registry",))
        await asyncio.sleep(5)
        assert node.requests == []


@virtual
async def test_replicas_share_one_prefetch(folder):
    async with AheadNode(folder) as node:
        for n in range(5):
            node.pods.bind(f"web-{n}", image := node.define("app", 100))
            await asyncio.sleep(0.5)
        await asyncio.sleep(10)
        assert (len(node.requests), node.ended(image)) == (1, DONE)


@pytest.mark.parametrize("limits", [{}, {"maxParallel": 1}, {"maxParallelLarge": 1}, {"preempt": False}])
@pytest.mark.parametrize("max_downloads", [None, 1])
@virtual
async def test_a_pod_that_waits_has_the_link_to_itself(folder, limits, max_downloads):
    async with AheadNode(folder, max_downloads=max_downloads) as node:
        node.configure(queueTimeout="5s", **limits)
        node.pods.bind("later", later := node.define("later", 600))
        for n in range(8):  # more often than a pod's pull may be paused
            await asyncio.sleep(3)
            assert await seconds_for(node.pull(node.define(f"now-{n}", 120), "now")) < 6.5
        await asyncio.sleep(30)
        assert (node.ended(later), node.simulator.bytes_fetched) == (DONE, 1560 * MIB)


@virtual
async def test_checks_and_a_hung_pull_do_not_stop_it(folder):
    async with AheadNode(folder) as node:
        node.pull(node.define("hung", resolve_seconds=200), "hung")
        node.pods.bind("later", later := node.define("later", 400))
        await asyncio.sleep(6)
        for _ in range(20):
            await node.pull(node.define("there", present=True, resolve_seconds=1), "always")
        assert (node.ended(later), node.view(later).pauses) == (DONE, 1)  # that one is its probe


@pytest.mark.parametrize(
    ("hangs", "spelling"), [(False, "nginx"), (False, "docker.io/library/nginx"), (True, "nginx")]
)
@virtual
async def test_the_kubelet_takes_over_the_bytes_and_never_waits_for_our_call(folder, hangs, spelling):
    async with AheadNode(folder) as node:
        node.simulator.define_image("nginx", [200 * MIB], resolve_seconds=200 * hangs)
        node.pods.bind("web", spelling)
        await asyncio.sleep(7)
        node.simulator.define_image("nginx", [200 * MIB])
        assert await seconds_for(node.pull("nginx:latest")) < (10.2 if hangs else 4.3)
        await asyncio.sleep(3)
        assert node.ended(spelling) == [("prefetch", "taken_over")]
        counted = node.metrics.get_sample_value("criproxy_pull_bytes_total", {"registry": "docker.io"})
        assert (node.simulator.bytes_fetched, counted, node.simulator.leases) == (200 * MIB, 200 * MIB, {})


@virtual
async def test_a_pull_that_took_over_makes_way_although_it_has_many_bytes_to_lose(folder):
    async with AheadNode(folder) as node:
        node.pods.bind("model", large := node.define("large", 1000))
        await asyncio.sleep(10)
        node.pull(large, "model")
        await asyncio.sleep(3)
        assert await seconds_for(node.pull(node.define("app", 200), "app")) < 12  # 20 s on a shared link


@virtual
async def test_after_a_rate_limit_it_leaves_the_registry_alone_and_delays_no_pod(folder):
    async with AheadNode(folder) as node:
        node.pods.bind(
            "web", node.define("limited", error="429 Too Many Requests"), app := node.define("app")
        )
        node.pods.bind("db", "other.example/db:1")
        await asyncio.sleep(2)
        assert await seconds_for(node.pull(node.define("now"), "now")) < 0.3
        await asyncio.sleep(600)
        assert (node.has_layers(app), node.has_layers("other.example/db:1")) == (False, True)
        assert node.metrics.get_sample_value("criproxy_pulls_queued") == 0
        assert await seconds_for(node.pull(app)) < 0.3


@virtual
async def test_secrets_are_tried_in_order_and_then_the_nodes_own(folder):
    async with AheadNode(folder) as node:
        node.cluster.secrets["default", "old"] = docker_config(account=("old", "x"))
        (folder / "config.json").write_bytes(docker_config())
        node.pods.bind("web", image := node.define("app", credentials=ACCOUNT), pull_secrets=("no", "old"))
        await asyncio.sleep(5)
        assert ([request.auth.username for request in node.requests], node.has_layers(image)) == (
            ["old", "ann"],
            True,
        )


@virtual
async def test_nothing_is_fetched_for_a_pod_whose_malformed_secret_fails_the_kubelets_pull(folder):
    async with AheadNode(folder) as node:
        node.cluster.secrets["default", "good"] = docker_config()
        node.cluster.secrets["default", "bad"] = b'{"auths": {"other.example": {"auth": "no base64"}}}'
        node.pods.bind("web", node.define("app", credentials=ACCOUNT), pull_secrets=("good", "bad"))
        await asyncio.sleep(5)
        assert node.requests == []


ANSWER = provider_answer()


@pytest.mark.parametrize(
    ("script", "settings", "uid", "problem"),
    [
        (f"grep -q r.example/app && [ $1$ZONE = one2 ] && {ANSWER}", {}, 0, None),
        (ANSWER, {}, 1000, "401"),
        (ANSWER, {"matchImages": ["other.example"]}, 0, "401"),
        (ANSWER, {"tokenAttributes": {}}, 0, "401"),
        (f"{ANSWER}; exit 3", {}, 0, "the credential provider cloud: it exited with status 3"),
        (f"{ANSWER} | tr -d :", {}, 0, "printed no CredentialProviderResponse"),
        ("", {"name": "missing"}, 0, "can't be run"),
        ("", {"matchImages": 1}, 0, "providers.yaml"),
    ],
)
@virtual
async def test_credential_providers(folder, script, settings, uid, problem):
    async with AheadNode(folder) as node:
        node.add_provider(script, settings, uid)
        batch = node.feature.pull_ahead(
            [node.define("app", credentials=ACCOUNT)], serial=False, if_not_present=False
        )
        *_, (view,) = [frame async for frame in batch]
        assert problem in view.error if problem else view.result == "success"
        assert ACCOUNT[1] not in view.error


@virtual
async def test_a_pod_that_shares_its_download_takes_its_place_once_that_hangs(folder):
    async with AheadNode(folder) as node:
        node.pods.bind("web", image := node.define("app", 400, resumable=False))
        await asyncio.sleep(8)
        call = node.pull(image)
        await asyncio.sleep(2)
        assert node.ended(image) == []
        node.simulator.set_link_rate(0)
        await asyncio.sleep(20)
        assert (node.ended(image), call.done()) == ([("prefetch", "taken_over")], False)


@pytest.mark.parametrize("same_image", [True, False])
@virtual
async def test_it_is_not_cut_short_before_it_has_its_manifests(folder, same_image):
    async with AheadNode(folder) as node:
        node.run_kubelet(serializeImagePulls=True)
        node.pods.bind("web", image := node.define("app", 100, resolve_seconds=1))
        await asyncio.sleep(1.2)
        call = node.pull(image if same_image else node.define("other", 20), "other")
        await asyncio.sleep(0.7)
        assert (node.simulator.pulls_in_flight, len(node.requests)) == ([image], 1)
        await asyncio.sleep(0.6)
        assert (len(node.requests), node.simulator.peak_pulls) == (2, 1)
        assert (await call).startswith("sha256:")
