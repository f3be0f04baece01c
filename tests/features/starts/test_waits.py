"""Waits that look like something else: another pull of the pod's image, and postStart hooks."""

import asyncio
from asyncio import sleep
from unittest.mock import ANY

import pytest

from criproxy.features.pulls.policy import PullSpec
from tests.features.starts.rig import IMAGE, StartNode, play, stamp

MIB = 2**20


@pytest.fixture
def on_node(tmp_path):
    def run(scenario):
        async def whole():
            async with StartNode(tmp_path, "pulls") as node:
                node.simulator.define_image(IMAGE, [400 * MIB], unpack_seconds=4)
                node.simulator.set_link_rate(10 * MIB)
                await scenario(node)
                assert node.crashes == node.problems == []

        play(whole())

    return run


async def pull_for(node, name, after_seconds=0, image=IMAGE, in_kubelet_until=None):
    await sleep(after_seconds)
    await node.sandbox(name)
    if in_kubelet_until:
        await in_kubelet_until
    assert await node.pull(image, name)
    return (await node.story(name))[2]


def test_replicas_that_wait_for_one_download_are_downloading(on_node):
    async def scenario(node):
        pulls = [node.start(pull_for(node, f"web-{at}", at)) for at in (0, 5, 10)]
        await sleep(20)
        assert (await node.story("web-5"))[2] == {"download": 15}
        assert await asyncio.gather(*pulls) == [{"download": each, "unpack": ANY} for each in (40, 35, 30)]
        assert f"downloading {IMAGE} (shared with another pull)" in (await node.explain("web-5")).summary

    on_node(scenario)


def test_so_is_one_that_waits_in_the_queue_of_a_kubelet_with_serial_pulls(on_node):
    async def scenario(node):
        first = node.start(pull_for(node, "first"))
        assert await pull_for(node, "second", 10, in_kubelet_until=first) == {"download": 30, "unpack": ANY}

    on_node(scenario)


def test_a_wait_for_another_image_is_queueing_and_one_for_another_spelling_is_not(on_node):
    async def scenario(node):
        node.features["pulls"]._gate.configure(PullSpec(maxParallel=1))
        node.simulator.define_image("docker.io/library/model:7", [200 * MIB])
        node.start(pull_for(node, "first", 0, "model:7"))
        same = node.start(pull_for(node, "same", 5, "docker.io/library/model:7"))
        assert (await pull_for(node, "other", 10))["queued"] == 10
        assert await same == {"download": 15}

    on_node(scenario)


@pytest.mark.parametrize(
    ("hook", "probe", "phases"),
    [
        (20, 0, {"kubelet": 20}),
        (20, 7, {"kubelet": 20, "readiness": 7}),
        (1, 0, {"kubelet": 1}),
        (1, 7, {"readiness": 8}),
    ],
)
def test_readiness_begins_when_the_last_hook_has_ended(on_node, hook, probe, phases):
    async def scenario(node):
        node.show(phase="Pending")
        await node.container(await node.sandbox())
        await sleep(hook)
        assert (await node.story())[2] == {"kubelet": hook}
        if probe:
            node.show(phase="Running")
            await sleep(probe)
        node.show(phase="Running", ready=stamp())
        assert await node.story() == ("binding", "ready", phases)
        assert ("started app, such as for a postStart" in (await node.explain()).summary) == (hook == 20)

    on_node(scenario)


@pytest.mark.parametrize("hook", [0.5, 20])
def test_a_pod_that_is_ready_as_soon_as_it_runs_has_no_sliver_of_readiness(on_node, hook):
    async def scenario(node):
        node.show(phase="Pending")
        await node.container(await node.sandbox())
        await sleep(hook)
        node.show(phase="Running")
        await sleep(0.005)
        node.show(phase="Running", ready=stamp())
        assert "readiness" not in [each.name for each in (await node.explain()).phases]

    on_node(scenario)


def test_a_hook_before_the_next_container_is_named_too(on_node):
    async def scenario(node):
        node.show(phase="Pending")
        await node.container(sandbox := await node.sandbox(), "first")
        await sleep(20)
        await node.container(sandbox)
        node.show(phase="Running", ready=stamp())
        assert "started first, such as for a postStart hook" in (await node.explain()).summary

    on_node(scenario)


def test_an_image_was_already_there_only_for_a_pod_that_waited_for_none_of_it(on_node):
    async def scenario(node):
        await asyncio.gather(*(pull_for(node, f"web-{at}", at) for at in (0, 42, 60)))
        first, sharing, late = [await node.explain(f"web-{at}") for at in (0, 42, 60)]
        assert "already there" not in first.summary + sharing.summary
        assert late.summary.endswith(f". {IMAGE} was already there.")

    on_node(scenario)
