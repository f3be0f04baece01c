"""What is shown of pulls, and what that costs."""

import asyncio
import gc
import re
from dataclasses import replace

import pytest

from criproxy.admin.v1 import pulls_pb2 as pb
from criproxy.core.subject import Pod
from criproxy.features.pulls import gate, listing, watchers
from criproxy.notices.cluster import ClusterEvent, PodCondition
from criproxy.relay.call import Call
from criproxy.testing.simulator.registry import Blob
from tests.features.pulls.node import PullNode, policies, virtual
from tests.features.pulls.support import MIB

LARGE = {"layers": [900 * MIB]}


@pytest.mark.parametrize(
    ("spec", "runtime", "image", "words"),
    [
        ({"maxParallel": 1}, {}, LARGE, "waiting for a free slot, {}, about 1[5-8]s"),
        ({"maxParallelLarge": 1}, {}, LARGE, "waiting for a slot for large pulls, {}, about 1[5-8]s"),
        ({}, {}, LARGE, "waiting for its turn on the link, {}, about 1[5-9]s"),
        ({}, {}, {"layers": [], "shared": {"os": 390 * MIB}}, "1[5-8]s left, waiting for a shared layer, {}"),
        ({"preempt": False}, {"max_downloads": 3}, LARGE, "download slot in the runtime, {}, about 1[5-8]s"),
    ],
)
@virtual
async def test_a_wait_names_its_pull_and_time_and_nothing_of_another_namespace(spec, runtime, image, words):
    async with PullNode(**runtime) as node:
        told = []
        node.notices.subscribe(ClusterEvent, told.append)
        node.notices.subscribe(PodCondition, told.append)
        node.feature.configure(policies(**spec, progress={"interval": "1s", "podCondition": True}))
        layers = {"layers": [130 * MIB] * 3} if runtime else {"layers": [], "shared": {"os": 390 * MIB}}
        node.pull("secret", "theirs", namespace="foreign", **layers)
        await asyncio.sleep(0.2)
        node.pull("app", "mine", **image)
        await asyncio.sleep(3.5)
        behind = f"behind pull {node.view('secret').id}"
        assert re.search(words.format(f"{behind} of secret") + "$", node.view("app").describe())
        mine = [notice.message for notice in told if notice.pod.name == "mine"]
        assert all(re.search(words.format(behind) + "$", message) for message in mine[-2:])
        assert not re.search("secret|theirs|foreign", str(mine))


@virtual
async def test_a_later_call_for_a_paused_pulls_tag_waits_for_its_turn_and_its_download():
    async with PullNode() as node:
        node.feature.configure(policies(maxParallelLarge=1))
        node.pull("app", layers=[820 * MIB])
        await asyncio.sleep(1)
        node.pull("app", "later"), node.pull("better", layers=[240 * MIB])
        await asyncio.sleep(2)
        first, later = sorted((v for v in node.feature.pulls() if v.image == "app"), key=lambda v: -v.pauses)
        assert later.behind.id == first.id
        assert (first.wait_seconds, later.wait_seconds) == pytest.approx((10, 50), abs=2)


@virtual
async def test_pulls_of_one_image_in_two_compressions_each_show_their_own():
    async with PullNode() as node:
        node.feature.configure(policies(preempt=False))
        node.simulator.define_image("app", [300 * MIB])
        offers, name = node.simulator._images.offers, "docker.io/library/app:latest"
        gzip, layer = offers[name].image, Blob.layer("zstd", 200 * MIB)
        other = Blob.document("manifest", config=gzip.documents[-1].descriptor(), layers=[layer.descriptor()])
        gzip = replace(gzip, documents=(other, *gzip.documents))
        for namespace, image in (("a", gzip), ("b", replace(gzip, layers=(layer,)))):
            offers[name] = replace(offers[name], image=image)
            node.pull("app", namespace=namespace)
            await asyncio.sleep(3)
        assert [view.bytes_total for view in node.feature.pulls()] == [300 * MIB, 200 * MIB]


@virtual
async def test_ended_pulls_keep_neither_their_pods_labels_nor_their_requests():
    def alive():
        return sum(
            type(each) is Call or (type(each) is Pod and "heavy" in each.labels) for each in gc.get_objects()
        )

    async with PullNode() as node:
        node.feature.configure(policies(progress={"podCondition": True}))
        node.simulator.define_image("gone", error="x" * 100_000 + " not found")
        gc.collect()
        before = alive()
        for _ in range(gate.MAX_RECENT + 10):
            await node.pull("gone", labels={"heavy": "v"})
        await asyncio.sleep(1)
        gc.collect()
        assert alive() <= before
        recent = node.feature.pulls(recent=True)
        assert len(recent) == gate.MAX_RECENT
        assert len(repr(recent[-1])) < 4000


@virtual
async def test_waiting_pulls_keep_no_labels_and_a_later_rule_still_sees_them():
    async with PullNode() as node:
        node.feature.configure(policies(maxParallel=1))
        for name in ("first", "plain", "labelled"):
            node.pull(name, name, labels={"waiting": name}, layers=[100 * MIB])
        await asyncio.sleep(0.1)
        assert not any(type(each) is Pod and "waiting" in each.labels for each in gc.get_objects())
        rule = {"match": {"selector": {"matchLabels": {"waiting": "labelled"}}}, "priority": 7}
        node.feature.configure(policies(maxParallel=1, priorities=[rule]))
        await asyncio.sleep(0.1)
        assert [node.view(name).priority for name in ("plain", "labelled")] == [0, 7]


@virtual
async def test_a_frame_is_built_once_for_all_watchers(monkeypatch):
    built, views = [], listing.views
    monkeypatch.setattr(listing, "views", lambda *arguments: built.append(1) or views(*arguments))
    async with PullNode() as node:
        streams = [[] for _ in range(30)]
        for frames in streams:  # each begins at a moment of its own
            node.start(node.admin("WatchPulls", pb.WatchPullsRequest(), frames))
            await asyncio.sleep(0.013)
        built.clear()
        await node.pull("app", layers=[30 * MIB])
        await asyncio.sleep(1)
        assert len(built) <= 1.5 / watchers.FRAME_SECONDS + 3
        for frames in streams:
            states = [pull.state for frame in frames for pull in pb.PullList.FromString(frame).pulls]
            assert states.count("downloading") >= 5
            assert (states[-1], states.count("done")) == ("done", 1)
