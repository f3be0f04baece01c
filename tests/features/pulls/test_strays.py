"""No caller sees an image that a call of ours must take back, and a pause changes no pull's outcome."""

import asyncio
import random

import pytest

from criproxy.core.state import StateFolder
from criproxy.cri.containerd.v1 import leases_pb2
from criproxy.cri.methods import METHODS
from criproxy.relay.call import Call, CallError, Code
from criproxy.runtimes.detect import Runtimes
from tests.features.node import LocalRuntime, Recorder
from tests.features.pulls.ahead import AheadNode
from tests.features.pulls.annotated import AnnotatedNode
from tests.features.pulls.node import policies, virtual
from tests.features.pulls.support import MIB, prepull

APP = "r.example/app:1"


def names(node):
    return set(node.simulator._store.names)


def all_names(node, reference):
    image = node.simulator._images.offers[reference].image
    return {reference, image.id, f"{reference.rpartition(':')[0]}@{image.documents[0].digest}"}


def alias(node, reference):
    node.simulator._images.offer(reference, node.simulator._images.offers[APP])
    return reference


def delay(node, method, seconds):
    """The runtime does its work at once, and answers late."""

    async def late(answer):
        reply = await answer()
        await asyncio.sleep(seconds() if callable(seconds) else seconds)
        return reply

    node.intercept(method, late)


async def is_listed(node):
    return APP.encode() in await node.call("ListImages")


async def is_streamed(node):
    async def stream(call, sink):
        await sink.send(await node.call("ListImages", direct=True))
        return ()

    await node.feature.stream(Call(METHODS["StreamImages"], b""), sink := Recorder(False), stream)
    return APP.encode() in b"".join(sink.bodies)


@pytest.mark.parametrize("way", ["tag", "digest", "ID", "list", "stream"])
@virtual
async def test_a_caller_who_comes_between_the_pull_and_the_removal_sees_nothing(folder, way):
    async with AheadNode(folder) as node:
        delay(node, "PullImage", 5)
        node.pods.bind("web", node.define("app"))
        await asyncio.sleep(3)
        assert names(node) == all_names(node, APP)
        tag, digest, image_id = sorted(names(node), key=lambda name: (name[0], "@" in name))
        asked = {"tag": tag, "digest": digest, "ID": image_id}.get(way)
        assert not await (
            node.sees(asked) if asked else {"list": is_listed, "stream": is_streamed}[way](node)
        )
        await asyncio.sleep(10)
        assert (names(node), node.has_layers(APP)) == (set(), True)


@pytest.mark.parametrize("asked", ["before the bug", "after the bug"])
@virtual
async def test_nor_does_one_who_meets_a_bug_in_the_feature(folder, asked):
    async with AheadNode(folder) as node:
        delay(node, "PullImage", 5)
        delay(node, "Images/Get", 0.2)
        node.pods.bind("web", node.define("app"))
        await asyncio.sleep(4)
        assert APP in names(node)
        asking = node.start(node.sees(APP))
        if asked == "before the bug":
            await asyncio.sleep(0.1)
        node.feature._context.scope.on_bug("a test", KeyError())
        assert not await asking


@pytest.mark.parametrize("other", ["r.example/app:same", "other.example/copy:1"])
@pytest.mark.parametrize("when", ["before", "meanwhile"])
@virtual
async def test_only_the_names_that_it_added_are_removed(folder, other, when):
    async with AheadNode(folder) as node:
        node.define("app")
        alias(node, other)
        if when == "before":
            await node.pull(other, "db")
        pulls = iter([5, 0])
        delay(node, "PullImage", lambda: next(pulls))
        node.pods.bind("web", APP)
        await asyncio.sleep(3)
        if when == "meanwhile":
            await node.pull(other, "db")
        await asyncio.sleep(20)
        assert names(node) == all_names(node, other)


@pytest.mark.parametrize("seed", range(12))
@virtual
async def test_whatever_the_timing_a_name_is_seen_only_once_a_pod_has_pulled_it(folder, seed):
    chance = random.Random(seed)
    async with AheadNode(folder) as node:
        node.define("app", unpack_seconds=chance.random())
        references = [APP, alias(node, "r.example/app:same"), min(all_names(node, APP) - {APP})]
        for method in ("PullImage", "ImageStatus", "Images/Get", "Images/List", "Images/Delete"):
            delay(node, method, lambda: chance.random() / 4)
        pulled, asked, got = chance.choice(references), asyncio.Event(), asyncio.Event()

        async def look(name):
            while True:
                had = got.is_set() and name == pulled
                is_seen = await node.sees(name)
                assert is_seen if had else not is_seen or (asked.is_set() and name in (pulled, references[2]))

        looks = [node.start(look(name)) for name in references]
        node.pods.bind("web", APP)
        node.pods.bind("db", references[1])
        await asyncio.sleep(1 + 3 * chance.random())
        asked.set()
        assert (await node.pull(pulled, "other")).startswith("sha256:")
        got.set()
        await asyncio.sleep(15)
        assert [each.exception() for each in looks if each.done()] == []
        assert names(node) == all_names(node, APP) - {APP} | {pulled}


@virtual
async def test_a_pull_that_took_over_is_not_repeated_because_somebody_looked_before_its_answer(folder):
    async with AheadNode(folder) as node:
        delay(node, "PullImage", 0.5)
        node.pods.bind("web", node.define("app", 20))
        await asyncio.sleep(1.5)
        call = node.pull(APP)
        while not node.has(APP):
            await asyncio.sleep(0.01)
        assert await node.sees(APP)
        assert ((await call).startswith("sha256:"), len(node.requests)) == (True, 2)


@pytest.mark.parametrize("answer_seconds", [0.5, 3, 20])
@pytest.mark.parametrize("mib", [20, 60, 100])
@virtual
async def test_a_pull_that_took_over_has_its_image_however_late_it_is_answered(folder, mib, answer_seconds):
    async with AheadNode(folder) as node:
        delay(node, "PullImage", answer_seconds)
        node.pods.bind("web", node.define("app", mib))
        await asyncio.sleep(1.5)
        assert (await node.pull(APP)).startswith("sha256:")
        assert names(node) == all_names(node, APP)


@pytest.mark.parametrize("way", ["new pod", "annotation", "Prepull"])
@pytest.mark.parametrize(
    ("runtime", "images", "is_fetched"),
    [
        ("ours", "", True),
        ("link", "", True),
        ("other", "ours", True),
        ("unseen", "", True),
        ("other", "", False),
        ("ours", "other", False),
    ],
)
@virtual
async def test_nothing_is_fetched_that_would_be_taken_from_a_kubelet_which_goes_past(
    folder, way, runtime, images, is_fetched
):
    for name in ("ours", "other"):
        (folder / name).touch()
    (folder / "link").symlink_to("ours")
    async with AnnotatedNode(folder, settings={"listen": folder / "ours"}) as node:
        node.run_kubelet(
            f"--container-runtime-endpoint=unix://{folder / runtime}",
            imageServiceEndpoint=images and str(folder / images),
        )
        node.define("app")
        if way == "new pod":
            node.pods.bind("web", APP)
        elif way == "annotation":
            node.annotate(APP)
        else:
            node.configure(prepull(APP, pullSecrets=["default/registry"]))
        await asyncio.sleep(5)
        assert (len(node.requests), node.has_layers(APP)) == (is_fetched, is_fetched)
        if way != "new pod":
            said = node.condition() if way == "annotation" else node.conditions[-1]
            assert ("go past criproxy" in said.message) != is_fetched
            node.run_kubelet(f"--container-runtime-endpoint={folder}/ours")
            await asyncio.sleep(60)
            assert node.has_layers(APP)


@pytest.mark.parametrize("multi_arch", [False, True])
@pytest.mark.parametrize("wanted", [None, "by tag", "by digest", "by another tag", "before"])
@virtual
async def test_when_a_pods_pull_moves_the_tag_on_the_image_before_stays_only_if_it_was_pulled(
    folder, wanted, multi_arch
):
    async with AheadNode(folder) as node:
        node.define("app", multi_arch=multi_arch)
        old = all_names(node, APP) - {APP}
        other = {"by digest": min(old), "by another tag": alias(node, "r.example/app:same")}.get(wanted, APP)
        if wanted == "before":
            await node.pull(min(old), "db")
        pulls = iter([5, 0, 0])
        delay(node, "PullImage", lambda: next(pulls))
        delay(node, "Images/Get", 0.01)
        node.pods.bind("web", APP)
        await asyncio.sleep(3)
        assert APP in names(node)
        if wanted not in (None, "before"):
            await node.pull(other, "db")
        node.define("app", 2)
        await node.pull(APP)
        await asyncio.sleep(20)
        assert names(node) == all_names(node, APP) | ({*old, other} if wanted else set())


@virtual
async def test_an_image_that_is_stored_after_the_cancel_goes_too(folder):
    async def store_anyway(answer):
        await asyncio.shield(answer())

    async with AheadNode(folder) as node:
        node.intercept("PullImage", store_anyway)
        node.pods.bind("web", node.define("app", unpack_seconds=3))
        await asyncio.sleep(2)
        node.pods.bind("web")
        await asyncio.sleep(10)
        assert (names(node), node.has_layers(APP)) == (set(), True)


@virtual
async def test_a_failed_call_leaves_no_image_that_every_pod_could_use(folder):
    async def store_anyway(answer):
        await asyncio.shield(answer())

    async with AheadNode(folder) as node:
        node.intercept("PullImage", store_anyway)
        call = node.pull(node.define("app", unpack_seconds=3))
        await asyncio.sleep(1)
        await node.feature.cancel(node.view(APP).id)
        assert (await call).startswith("criproxy: ")
        await asyncio.sleep(10)
        assert names(node) == set()


@virtual
async def test_while_its_names_cannot_be_removed_it_is_absent(folder):
    async def fail(answer):
        raise CallError(Code.INTERNAL, "the disk is full")

    async with AheadNode(folder) as node:
        real = node.runtime.unary
        node.intercept("Images/Delete", fail)
        node.pods.bind("web", node.define("app"))
        await asyncio.sleep(2)
        node.pods.bind("web")
        await asyncio.sleep(700)
        assert (node.has(APP), await node.sees(APP), len(node.simulator.leases)) == (True, False, 1)
        node.runtime.unary = real
        await asyncio.sleep(5)
        assert (names(node), node.simulator.leases) == (set(), {})


@pytest.mark.parametrize("is_used", [False, True], ids=["unused", "used under the bypass"])
@virtual
async def test_after_a_kill_the_next_daemon_removes_it_before_it_answers(folder, is_used):
    state, runtime = StateFolder(folder / "state", print), LocalRuntime()
    store = runtime._simulator._store
    state.save("pull-leases", 1, {"owner": "us"})
    labels = {"criproxy/owner": "us", "criproxy/image": APP, "criproxy/layers-only": "true"}
    store.create_lease(leases_pb2.CreateRequest(id="criproxy-old", labels=labels))
    runtime._simulator.define_image(APP, present=True)
    store.lease("criproxy-old").digests.update(store.blobs)
    context = (node := AheadNode(folder, runtime=runtime)).feature._context
    context.runtimes.known |= Runtimes(context.runtime, state, node.notices).known
    if is_used:
        await node.run_pod(image=APP, direct=True)
    assert await node.sees(APP) == is_used
    assert names(node) == (all_names(node, APP) if is_used else set())
    state.close()


def leave_hollow_when_cancelled(node):
    async def pull(answer):
        try:
            return await answer()
        except asyncio.CancelledError:
            node.simulator._store.add_image(APP, node.simulator._images.offers[APP].image, unpacked=False)
            raise

    node.intercept("PullImage", pull)


async def pause(node):
    """APP's pull, which stays paused for about two seconds."""
    node.feature.configure(policies(maxParallelLarge=1, largeAbove="10Mi"))
    call = node.pull(node.define("app", 200, multi_arch=True))
    await asyncio.sleep(1)
    node.pull(node.define("small", 50), "small")
    await asyncio.sleep(1)
    assert node.view(APP).state == "paused"
    return call


@virtual
async def test_a_pause_that_leaves_a_hollow_image_is_no_success_and_nobody_sees_it(folder):
    async with AheadNode(folder) as node:
        leave_hollow_when_cancelled(node)
        call = await pause(node)
        assert (call.done(), await node.sees(APP)) == (False, False)
        assert (await call).startswith("sha256:")
        await asyncio.sleep(10)
        assert (await node.sees(APP), node.has_layers(APP)) == (True, True)


@virtual
async def test_an_ended_pull_leaves_no_hollow_image(folder):
    async with AheadNode(folder) as node:
        leave_hollow_when_cancelled(node)
        call = node.pull(node.define("app", 200))
        await asyncio.sleep(1)
        await node.feature.cancel(node.view(APP).id)
        assert (await call).startswith("criproxy: ")
        assert names(node) == set()


@pytest.mark.parametrize("change", [{}, {"error": "not found"}], ids=["moved", "deleted"])
@virtual
async def test_a_paused_pull_gets_the_image_that_it_began_with(folder, change):
    async with AheadNode(folder) as node:
        call = await pause(node)
        first, expected = node.simulator._images.offers[APP].image, all_names(node, APP)
        node.define("app", 10, **change)
        later = node.pull(APP, "later")
        assert await call == first.id == node.simulator._images.find(APP).id
        assert expected <= names(node)
        assert await later == (change.get("error") or node.simulator._images.offers[APP].image.id)


@pytest.mark.parametrize(("failures", "works"), [(1, True), (4, True), (5, False)])
@virtual
async def test_a_resume_that_the_registry_refuses_is_tried_again(folder, failures, works):
    refusals = iter(())

    async def refuse(answer):
        if next(refusals, None) is not None:
            raise CallError(Code.UNKNOWN, "503 Service Unavailable")
        return await answer()

    async with AheadNode(folder) as node:
        node.intercept("PullImage", refuse)
        call = await pause(node)
        refusals = iter(range(failures))
        assert (await call).startswith("sha256:" if works else "503")
        assert (await node.sees(APP), node.simulator.bytes_fetched == 250 * MIB) == (works, works)


@virtual
async def test_a_resumed_pull_that_cannot_be_given_its_tag_is_sent_by_the_tag(folder):
    async def fail(answer):
        raise CallError(Code.UNIMPLEMENTED, "no such service")

    async with AheadNode(folder) as node:
        call = await pause(node)
        node.intercept("Images/Create", fail)
        assert (await call).startswith("sha256:")
        assert (await node.sees(APP), node.simulator.bytes_fetched) == (True, 250 * MIB)


@pytest.mark.parametrize(("other_mib", "resumable"), [(0, True), (8200, True), (0, False)])
@virtual
async def test_a_pod_that_is_replaced_faster_than_its_image_comes_starts_in_the_end(
    folder, other_mib, resumable
):
    async with AheadNode(folder) as node:
        node.other_mib = other_mib
        node.define("app", 400, resumable=resumable)
        for pod in ("first", "second"):
            call = node.pull(APP, pod)
            await asyncio.sleep(14)
            node.pods.delete(pod)
            await asyncio.sleep(3)
        assert (await asyncio.wait_for(call, 14)).startswith("sha256:")
        assert node.simulator.bytes_fetched <= (400 if resumable else 500) * MIB


@virtual
async def test_an_image_that_is_loaded_by_hand_during_a_prefetch_stays(folder):
    async with AheadNode(folder) as node:
        node.pods.bind("web", node.define("app", resolve_seconds=100))
        await asyncio.sleep(2)
        node.define("app", 2, present=True)
        assert await node.sees(APP)
        node.pods.bind("web")
        await asyncio.sleep(10)
        assert names(node) == all_names(node, APP)


@virtual
async def test_a_failed_pull_removes_no_image_that_was_there_before(folder):
    async with AheadNode(folder) as node:
        node.define("app", present=True, error="401 Unauthorized")
        node.simulator._store.snapshots.clear()  # the runtime can unpack its blobs again
        assert await node.pull(APP) == "401 Unauthorized"
        await asyncio.sleep(10)
        assert await node.sees(APP)


@virtual
async def test_a_prefetch_by_digest_leaves_a_pods_image_its_digest(folder):
    async with AheadNode(folder) as node:
        node.define("app")
        pulls = iter([5, 0])
        delay(node, "PullImage", lambda: next(pulls))
        node.pods.bind("web", min(all_names(node, APP) - {APP}))
        await asyncio.sleep(3)
        await node.pull(APP, "db")
        await asyncio.sleep(20)
        assert names(node) == all_names(node, APP)


@virtual
async def test_a_look_that_fails_hides_no_other_tag(folder):
    async def fail(answer):
        raise CallError(Code.INTERNAL, "it failed")

    async with AheadNode(folder) as node:
        node.simulator.define_image("r.example/app:0", present=True)
        node.pods.bind("web", node.define("app", 200))
        await asyncio.sleep(2)
        node.intercept("Images/Get", fail)
        assert await node.sees("r.example/app:0")
