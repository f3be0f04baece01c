"""Containers that restart at their new size, under a kubelet that obeys the decline of a pod's call."""

import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from criproxy.cri.v1 import cri_pb2 as cri
from criproxy.notices.cluster import ClusterEvent
from tests.features.resize.samples import NEVER_SHRINK, policy
from tests.features.resize.test_patches import PODS, on_a_virtual_clock
from tests.features.resize.world import START, World, total

CEILING = policy("new.memoryLimit <= quantity('300Mi')", "new.cpuLimit <= 0.45", name="ceiling", scope="Pod")
LARGE = {"memory": 512, "cpu": 500, "request": 300}
with_and_without_the_api_server = pytest.mark.parametrize("linked", [True, False], ids=["Patch", "Call"])


def events_of(world):
    events = []
    world.notices.subscribe(ClusterEvent, events.append)
    return events


@with_and_without_the_api_server
@pytest.mark.parametrize("sidecars", [[], ["jvm"]], ids=["container", "sidecar"])
@pytest.mark.parametrize(
    "change", [LARGE, {"memory": 200}, {"cpu": 300}, {"memory": 150, "cpu": 500}], ids=str
)
@pytest.mark.parametrize("is_older", [False, True], ids=["seen", "older"])
@on_a_virtual_clock
async def test_a_resize_by_restart_goes_through_whole_and_is_reported(linked, sidecars, change, is_older):
    async with World(CEILING, linked=linked, obeys_pod_declines=True) as world:
        pod = await world.run_pod(app={}, jvm={}, by_restart=["jvm"], sidecars=sidecars, direct=is_older)
        events = events_of(world)
        assert await pod.resize(jvm=change) is None
        assert pod.cgroup == total(pod.spec)
        (event,) = events
        assert (event.reason, event.warning) == ("ResizeBypassed", True)
        assert "ResizePolicy ceiling declined resizing the pod" in event.message
        assert {judged_as for *_, judged_as in world.history} == {"Patch" if linked else "Call"}
        if linked:
            assert "container jvm restarted at a size" in world.feature.report().warnings[0]

        await asyncio.sleep(0 if linked or not sidecars else 5)
        assert "ceiling declined" in (await pod.resize(app={"memory": 1024})).message
        assert world.crashes == []


@with_and_without_the_api_server
@on_a_virtual_clock
async def test_a_resize_by_restart_that_is_accepted_is_no_bypass(linked):
    async with World(CEILING, linked=linked, obeys_pod_declines=True) as world:
        pod, events = await world.run_pod(by_restart=["app"]), events_of(world)
        assert await pod.resize(app={"memory": 256}) is None
        assert (events, world.feature.report().warnings) == ([], [])


@pytest.mark.parametrize("sidecars", [[], ["jvm"]], ids=["container", "sidecar"])
@on_a_virtual_clock
async def test_a_first_call_that_waits_for_the_api_server_cuts_no_restart_in_two(sidecars):
    async with World(CEILING, obeys_pod_declines=True) as world:
        world.linked = False  # the watch never lists
        pod = await world.run_pod(app={}, jvm={}, by_restart=["jvm"], sidecars=sidecars)
        events = events_of(world)
        assert await pod.resize(jvm={"memory": 200, "cpu": 300}) is None
        assert (pod.cgroup, [each.reason for each in events]) == (total(pod.spec), ["ResizeBypassed"])


@on_a_virtual_clock
async def test_a_shrink_by_restart_takes_the_pod_with_it():
    async with World(policy(NEVER_SHRINK, scope="Pod"), obeys_pod_declines=True) as world:
        pod, events = await world.run_pod(by_restart=["app"]), events_of(world)
        assert await pod.resize(app={"memory": 64}) is None
        assert (pod.cgroup["memory"], [each.reason for each in events]) == (64, ["ResizeBypassed"])


@pytest.mark.parametrize(
    ("jvm", "passes"), [(LARGE, True), ({"memory": 64}, False)], ids=["grows", "shrinks"]
)
@on_a_virtual_clock
async def test_another_containers_decline_stands_unless_the_restarted_one_needs_room(jvm, passes):
    async with World(policy(NEVER_SHRINK), obeys_pod_declines=True) as world:
        pod = await world.run_pod(app={}, jvm={}, by_restart=["jvm"])
        assert (await pod.resize(app={"memory": 100}, jvm=jvm) is None) == passes
        assert (await pod.sync() is None) == passes
        assert pod.actuated["app"]["memory"] == (100 if passes else 128)
        assert pod.cgroup == total(pod.spec if passes else {"app": START, "jvm": START})


@with_and_without_the_api_server
@on_a_virtual_clock
async def test_a_restart_for_another_reason_lifts_no_decline(linked):
    async with World(CEILING, linked=linked, obeys_pod_declines=True) as world:
        pod = await world.run_pod(app={}, side={})
        await world.call("StopContainer", cri.IdRequest(id=pod.ids["side"]))
        await pod.start("side")
        assert "ceiling declined" in (await pod.resize(app=LARGE)).message


@pytest.mark.parametrize("scope", ["Container", "Pod"])
@pytest.mark.parametrize("key", ["memory", "cpu"])
@on_a_virtual_clock
async def test_a_container_that_crashes_during_a_decline_finds_room_in_its_pod(scope, key):
    async with World(policy("false", scope=scope), obeys_pod_declines=True) as world:
        pod, events = await world.run_pod(), events_of(world)
        for _ in range(2):
            assert await pod.resize(app={key: 512, "request": 150})
        assert (pod.actuated["app"], pod.cgroup) == (START, START | {key: 512})
        pod.crash("app")
        await pod.sync()
        assert pod.actuated["app"][key] == pod.cgroup[key] == 512
        assert events[-1].reason == "ResizeBypassed"


@on_a_virtual_clock
async def test_without_the_api_server_a_crash_during_a_pods_decline_is_reported():
    async with World(CEILING, linked=False, obeys_pod_declines=True) as world:
        pod = await world.run_pod()
        assert await pod.resize(app={"memory": 512})
        pod.crash("app")
        await pod.sync()
        (warning,) = world.feature.report().warnings
        assert "ResizePolicy ceiling declined (memory limit 128Mi -> 512Mi); resize it back" in warning


@settings(max_examples=60)
@given(
    PODS,
    st.lists(st.tuples(PODS, st.sampled_from([None, "app", "side"])), min_size=1, max_size=3),
    st.sampled_from([[], ["side"], ["app", "side"]]),
    st.sampled_from([[], ["side"]]),
    st.sampled_from(["Container", "Pod"]),
)
@on_a_virtual_clock
async def test_no_decline_leaves_a_container_more_memory_than_its_pod(
    first, patches, by_restart, sidecars, scope
):
    rules = policy("new.cpuLimit <= 0.4", NEVER_SHRINK, scope=scope)
    async with World(rules, obeys_pod_declines=True) as world:
        pod = await world.run_pod(**first, by_restart=by_restart, sidecars=sidecars)
        for patch, crashes in patches:
            await pod.resize(**patch)
            if crashes:
                pod.crash(crashes)
                await pod.sync()
            assert max(size["memory"] for size in pod.actuated.values()) <= pod.cgroup["memory"]
        assert world.crashes == []
