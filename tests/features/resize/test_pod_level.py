"""Pods that set their resources as a whole, and pods that are restored from a checkpoint."""

import asyncio

import pytest

from criproxy.cri.v1 import cri_pb2 as cri
from tests.features.resize.samples import NEVER_SHRINK, policy
from tests.features.resize.test_patches import on_a_virtual_clock
from tests.features.resize.test_unstoppable import events_of, with_and_without_the_api_server
from tests.features.resize.world import START, Pod, World

BARE = dict.fromkeys(START)
WHOLE = {"request": 300, "cpu": 400, "memory": 256}
KEEP_REQUEST = policy("new.cpuRequest == old.cpuRequest", name="request")


@pytest.mark.parametrize("memory", [200, 512])
@pytest.mark.parametrize("how", ["seen", "direct", "restored"])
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
async def test_a_patch_of_pod_level_resources_is_one_verdict(scope, containers, how, memory):
    async with World(
        policy("new.cpuLimit <= 0.5", scope=scope), KEEP_REQUEST, obeys_pod_declines=True
    ) as world:
        pod = await world.run_pod(
            whole=WHOLE, direct=how == "direct", restored=how == "restored", **containers
        )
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


@with_and_without_the_api_server
@pytest.mark.parametrize("scope", ["Container", "Pod"])
@on_a_virtual_clock
async def test_a_restored_pod_is_judged_by_its_true_size(scope, linked):
    """A restored pod has no RunPodSandbox or CreateContainer."""
    rules = policy(NEVER_SHRINK, "sinceLastResize >= duration('5m')", scope=scope)
    async with World(rules, linked=linked, obeys_pod_declines=True) as world:
        pod = await world.run_pod(restored=True)
        assert "(memory limit 128Mi -> 64Mi)" in (await pod.resize(app={"memory": 64})).message
        await asyncio.sleep(0 if linked else 300)  # judged by call, the container has shrunk already
        assert await pod.resize(app={"memory": 256, "cpu": 300}) is None
        assert await pod.resize(app={"memory": 512})
        await asyncio.sleep(300)
        assert await pod.sync() is None
        assert {judged_as for *_, judged_as in world.history} == {"Patch" if linked else "Call"}


@on_a_virtual_clock
async def test_without_the_api_server_the_resize_of_an_older_pod_is_its_last():
    calm = policy("sinceLastResize >= duration('5m')", scope="Pod")
    async with World(calm, linked=False, obeys_pod_declines=True) as world:
        pod = await world.run_pod(direct=True)
        assert await pod.resize(app={"memory": 256}) is None
        await asyncio.sleep(60)
        assert "sinceLastResize" in (await pod.resize(app={"memory": 512})).message


@pytest.mark.parametrize(("held", "passes"), [("max", False), (str(128 << 20), True)])
@on_a_virtual_clock
async def test_a_restored_pod_has_no_limit_if_its_cgroup_has_none(tmp_path, held, passes):
    """A sandbox comes with the sum of the limits that are set."""
    (folder := tmp_path / "absent/web").mkdir(parents=True)
    (folder / "memory.max").write_text(held)
    rules = policy("new.memoryLimit <= quantity('1Gi')", scope="Pod")
    async with World(rules, linked=False, obeys_pod_declines=True, cgroup_root=tmp_path) as world:
        pod = await world.run_pod(restored=True)
        pod.cgroup["memory"] = 128 if passes else None
        assert (await pod.resize(app={"cpu": 300}) is None) == passes


@pytest.mark.parametrize("field", [b"", b"/checkpoints/web", b"\n\x05\n\x03app", b"\xff"], ids=str)
@pytest.mark.parametrize("scope", ["Container", "Pod"])
@on_a_virtual_clock
async def test_a_restore_with_something_else_in_the_place_of_its_sandbox_is_harmless(scope, field):
    """That field's number is inferred. The third is the configuration of a container."""
    rules = policy(NEVER_SHRINK, scope=scope, match={"namespaces": ["default"]})
    request = cri.Empty.FromString(bytes([2 << 3 | 2, len(field)]) + field)
    async with World(rules, obeys_pod_declines=True) as world:
        pod = Pod(world, "web", "r.example/app:1", {"app": START}, (), (), {})
        await pod.restore(request)
        assert "(memory limit 128Mi -> 64Mi)" in (await pod.resize(app={"memory": 64})).message
        assert world.crashes == []
