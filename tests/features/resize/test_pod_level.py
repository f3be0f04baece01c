"""Pods that set their resources as a whole, and restored pods, whose start criproxy doesn't see."""

import asyncio

import pytest

from tests.features.resize.samples import NEVER_SHRINK, policy
from tests.features.resize.test_patches import on_a_virtual_clock
from tests.features.resize.test_unstoppable import events_of, with_and_without_the_api_server
from tests.features.resize.world import START, World

BARE = dict.fromkeys(START)
WHOLE = {"request": 300, "cpu": 400, "memory": 256}
KEEP_REQUEST = policy("new.cpuRequest == old.cpuRequest", name="request")


@pytest.mark.parametrize("memory", [200, 512])
@pytest.mark.parametrize("is_restored", [False, True], ids=["seen", "restored"])
@pytest.mark.parametrize(
    ("scope", "containers"),
    [
        ("Pod", {"app": BARE}),
        ("Container", {"app": BARE, "side": BARE}),
        ("Container", {"side": {}, "app": BARE | {"request": 50}}),
        ("Pod", {"side": {}}),
    ],
    ids=["bare", "two bare", "one with its own", "all with their own"],
)
@on_a_virtual_clock
async def test_a_patch_of_pod_level_resources_is_one_verdict(scope, containers, is_restored, memory):
    async with World(
        policy("new.cpuLimit <= 0.5", scope=scope), KEEP_REQUEST, obeys_pod_declines=True
    ) as world:
        pod = await world.run_pod(whole=WHOLE, direct=is_restored, **containers)
        before = dict(pod.actuated)
        error = await pod.resize(whole={"memory": memory, "cpu": 600}, side={"memory": 100})
        assert "(CPU limit 400m -> 600m)" in error.message
        await world.restart()
        pod.show()
        assert (await pod.sync()).message == error.message
        assert (pod.actuated, pod.cgroup) == (before, WHOLE)

        assert await pod.resize(whole={"cpu": 500}) is None
        assert pod.cgroup == WHOLE | {"memory": memory, "cpu": 500}
        assert {judged_as for *_, judged_as in world.history} == {"Patch"}
        assert not any("request" in change for change, *_ in world.history)


@with_and_without_the_api_server
@pytest.mark.parametrize("change", [{"memory": 200}, {"cpu": 500}], ids=str)
@on_a_virtual_clock
async def test_rules_see_no_cpu_request_where_the_container_has_none(linked, change):
    async with World(policy("old.cpuRequest == 0.0 && new.cpuRequest == 0.0"), linked=linked) as world:
        pod = await world.run_pod(whole=WHOLE, app=BARE)
        assert await pod.resize(whole=change) is None
        assert len(world.history) == 1


@with_and_without_the_api_server
@on_a_virtual_clock
async def test_a_real_request_that_drops_to_nothing_is_judged(linked):
    async with World(KEEP_REQUEST, linked=linked) as world:
        pod = await world.run_pod(app={"request": 200})
        assert "CPU request 200m -> 0" in (await pod.resize(app={"request": 1})).message


@pytest.mark.parametrize("sidecars", [[], ["app"]], ids=["container", "sidecar"])
@on_a_virtual_clock
async def test_a_crash_during_the_decline_takes_the_pod_to_the_containers_new_limit(sidecars):
    async with World(policy("false", scope="Pod"), obeys_pod_declines=True) as world:
        pod = await world.run_pod(whole=WHOLE, app=BARE, side=BARE, sidecars=sidecars)
        assert await pod.resize(whole={"memory": 512, "cpu": 600})
        events = events_of(world)
        pod.crash("app")
        assert await pod.sync() is None
        assert pod.cgroup == WHOLE | {"memory": 512, "cpu": 600}
        assert {each.reason for each in events} == {"ResizeBypassed"}


@pytest.mark.parametrize("scope", ["Container", "Pod"])
@on_a_virtual_clock
async def test_a_restored_pod_is_judged_by_its_true_size(scope):
    """A restored pod has no RunPodSandbox or CreateContainer."""
    rules = policy(NEVER_SHRINK, "sinceLastResize >= duration('5m')", scope=scope)
    async with World(rules, obeys_pod_declines=True) as world:
        pod = await world.run_pod(direct=True)
        assert "(memory limit 128Mi -> 64Mi)" in (await pod.resize(app={"memory": 64})).message
        assert await pod.resize(app={"memory": 256, "cpu": 300}) is None
        assert await pod.resize(app={"memory": 512})
        await asyncio.sleep(300)
        assert await pod.sync() is None
        assert {judged_as for *_, judged_as in world.history} == {"Patch"}
