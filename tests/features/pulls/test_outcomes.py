"""How a pull ends, and what it leaves, where the real node can't be made to show it."""

import asyncio
import random

import pytest

from criproxy.features.pulls.notices import BytesFetched
from criproxy.relay.call import CallError, Code
from criproxy.runtimes.containerd import leases, manifest
from tests.features.pulls.node import PullNode, policies, virtual
from tests.features.pulls.support import MIB


async def hang(answer):
    await asyncio.Event().wait()


async def store_and_say_nothing(answer):
    await hang(await answer())


async def store_after_the_cancel(answer):
    """The image takes 1.1 s, and the test ends the pull after 1 s."""
    await hang(await asyncio.shield(answer()))


@pytest.mark.parametrize("runtime", ["sized", "unsized", "opaque"])
@pytest.mark.parametrize(
    ("ending", "behaviour", "seconds"),
    [
        ("cancel", store_and_say_nothing, 0),
        ("delete", store_and_say_nothing, 0),
        ("timeout", store_and_say_nothing, 0),
        ("cancel", store_after_the_cancel, 1.1),
        ("cancel", store_and_say_nothing, 9),
    ],
)
@virtual
async def test_a_pull_that_we_end_succeeds_if_and_only_if_the_image_is_stored(
    monkeypatch, runtime, ending, behaviour, seconds
):
    if runtime == "unsized":
        monkeypatch.setattr(manifest, "MAX_LAYERS", 0)
    async with PullNode(containerd_api=runtime != "opaque") as node:
        node.intercept("PullImage", behaviour)
        call = node.pull("app", layers=[1], unpack_seconds=seconds)
        await asyncio.sleep(1)
        if ending == "cancel":
            await node.feature.cancel(node.view("app").id)
        elif ending == "delete":
            node.pods.delete("web")
        else:
            node.feature.configure(policies(pullTimeout="1s"))
        assert (await call).startswith("sha256:" if seconds < 9 else "criproxy: ")
        assert node.view("app").result == ("success" if seconds < 9 else "cancelled")
        await asyncio.sleep(1)
        assert (node.simulator.leases, node.crashes) == ({}, [])


@pytest.mark.parametrize("slow", ["ListStatuses", "ListResources", "ImageStatus"])
@virtual
async def test_a_busy_runtime_is_given_time_to_say_that_it_stored_the_image(slow):
    async def late(call):
        if call.method.path.endswith(slow):
            if call.seconds_left() < 1.5:
                raise CallError(Code.DEADLINE_EXCEEDED, "too late")
            await asyncio.sleep(1.5)
        return await unary(call)

    async with PullNode() as node:
        unary, node.runtime.unary = node.runtime.unary, late
        node.intercept("PullImage", store_and_say_nothing)
        call = node.pull("app", layers=[1])
        await asyncio.sleep(1)
        node.feature.configure(policies(pullTimeout="1s"))
        assert (await call).startswith("sha256:")


@pytest.mark.parametrize("how", ["while it ran", "by digest", "while it was queued"])
@virtual
async def test_on_an_opaque_runtime_another_accounts_image_is_no_success(how):
    """Success would entitle the caller to the image, and the registry never let it in."""
    async with PullNode(containerd_api=False) as node:
        node.simulator.define_image("app", [20 * MIB])
        offer = node.simulator._images.offers["docker.io/library/app:latest"]
        name = f"app@{offer.image.documents[0].digest}" if how == "by digest" else "app"
        if how == "while it was queued":
            node.feature.configure(policies(maxParallelLarge=1))
        allowed = node.pull("app", "theirs", user="ann")
        await asyncio.sleep(0.1)
        call = node.pull(name, user="eve", resolve_seconds=600)
        assert (await allowed).startswith("sha256:")
        await asyncio.sleep(1)
        await node.feature.cancel(node.view(name).id)
        assert (await call).startswith("criproxy: the pull was cancelled")


@virtual
async def test_on_an_opaque_runtime_an_overdue_pull_keeps_its_turn():
    async with PullNode(containerd_api=False) as node:
        rule = {"match": {"images": ["low"]}, "priority": -1}
        node.feature.configure(
            policies(maxParallel=1, maxParallelLarge=1, queueTimeout="10s", priorities=[rule])
        )
        node.pull("first", resolve_seconds=6)
        await asyncio.sleep(0.1)
        low, high = node.pull("low"), node.pull("high", resolve_seconds=6)
        assert (await low).startswith("sha256:")
        assert not high.done()


async def fail_halfway(node):
    node.feature.configure(policies(pullTimeout="1s"))
    assert "timed out" in await node.pull("app", layers=[40 * MIB])
    node.feature.configure(policies())
    await asyncio.sleep(5)


@pytest.mark.parametrize("case", ["soon", "too late", "short disk", "disk fills"])
@virtual
async def test_a_failed_pulls_bytes_stay_for_a_time_and_only_while_there_is_room(disk, case):
    disk.free = (14 if case == "short disk" else 18) * 2**30
    async with PullNode() as node:
        await fail_halfway(node)
        assert len(node.simulator.leases) == (case != "short disk")
        disk.free = 14 * 2**30 if case == "disk fills" else disk.free
        await asyncio.sleep(leases.ABANDONED_SECONDS - (0 if case == "too late" else 10))
        assert len(node.simulator.leases) == node.feature.report().facts["keptLeases"] == (case == "soon")
        assert (await node.pull("app")).startswith("sha256:")
        assert (node.simulator.bytes_fetched == 40 * MIB) == (case == "soon")
        await asyncio.sleep(1)
        assert (node.simulator.leases, node.crashes) == ({}, [])


@virtual
async def test_only_so_many_failed_pulls_keep_their_bytes(monkeypatch):
    monkeypatch.setattr(leases, "MAX_KEPT", 2)
    async with PullNode() as node:
        node.feature.configure(policies(pullTimeout="500ms"))
        for image in "abc":
            await node.pull(image, layers=[40 * MIB])
        await asyncio.sleep(1)
        assert [
            labels[leases.IMAGE_LABEL].rpartition("/")[2] for labels in node.simulator.leases.values()
        ] == ["b:latest", "c:latest"]


@virtual
async def test_with_no_total_a_pull_downloads_and_counts_and_stalls_only_when_its_bytes_stop(monkeypatch):
    monkeypatch.setattr(manifest, "MAX_LAYERS", 0)
    async with PullNode() as node:
        node.feature.configure(policies(stallTimeout="2s"))
        calls = [node.pull("app", layers=[200 * MIB], unpack_seconds=5)]
        await asyncio.sleep(1)
        calls.append(node.pull("app", namespace="other"))  # it waits in silence for the same layer
        await asyncio.sleep(4)
        view = node.feature.pulls()[0]
        assert (view.state, view.bytes_total) == ("downloading", None)
        assert view.bytes_done == pytest.approx(100 * MIB, rel=0.05)
        assert " MiB so far, " in view.describe()
        assert all(answer.startswith("sha256:") for answer in await asyncio.gather(*calls))
        counted = node.metrics.get_sample_value("criproxy_pull_bytes_total", {"registry": "docker.io"})
        assert counted == pytest.approx(200 * MIB, rel=0.02)
        call = node.pull("frozen", layers=[200 * MIB])
        await asyncio.sleep(1)
        node.simulator.set_link_rate(0)
        assert "stalled" in await call


@virtual
async def test_a_pull_is_measured_again_once_the_runtime_answers_again():
    async def fail(answer):
        raise CallError(Code.INTERNAL, "it failed")

    async with PullNode() as node:
        node.feature.configure(policies(stallTimeout="2s"))
        call = node.pull("app", layers=[900 * MIB])
        await asyncio.sleep(1)
        real = node.runtime.unary
        node.intercept("ListStatuses", fail)
        await asyncio.sleep(5)
        assert node.view("app").state == "pulling"
        node.runtime.unary = real
        await asyncio.sleep(1)
        assert node.view("app").state == "downloading"
        node.simulator.set_link_rate(0)
        assert "stalled" in await call


@virtual
async def test_lookups_that_hang_stall_no_pull():
    async def time_out(answer):
        await asyncio.sleep(5)
        raise CallError(Code.DEADLINE_EXCEEDED, "deadline exceeded")

    async with PullNode() as node:
        node.feature.configure(policies(stallTimeout="15s"))
        node.intercept("ListStatuses", time_out)
        calls = [node.pull(f"app{n}", resolve_seconds=20) for n in range(6)]
        assert all(answer.startswith("sha256:") for answer in await asyncio.gather(*calls))


@pytest.mark.parametrize("seed", [*range(20), 399])
@virtual
async def test_a_layer_that_comes_in_the_middle_of_a_look_counts_as_fetched(seed):
    chance = random.Random(seed)

    async def late(answer):
        reply = await answer()
        await asyncio.sleep(chance.random() / 40)
        return reply

    async def fetch_late(*arguments, **options):
        await asyncio.sleep(chance.random() / 10)
        await fetch(*arguments, **options)

    async with PullNode() as node:
        images = node.simulator._images
        fetch, images._fetch = images._fetch, fetch_late
        for method in ("Leases/ListResources", "Content/ListStatuses", "Content/Read", "Content/Info"):
            node.intercept(method, late)
        counts = []
        node.notices.subscribe(BytesFetched, lambda notice: counts.append(notice.count))
        node.simulator.define_image("base", [], shared={"os": MIB}, present=True)
        await node.pull("app", layers=[1000, 2000, 4000], shared={"os": MIB}, unpack_seconds=1)
        assert sum(counts) == 7000
