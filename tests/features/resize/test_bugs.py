"""Whatever has a bug, a verdict that was reached stands, and otherwise failurePolicy decides."""

import asyncio
import re
from pathlib import Path

import pytest

from criproxy.cri.v1 import cri_pb2 as cri
from criproxy.features.resize.judge import Judge
from criproxy.plugin import ENTRY_POINT_GROUP
from criproxy.relay.call import CallError, Code
from tests.features.resize.samples import install, policy
from tests.features.resize.world import START, World, policies
from tests.sweep import VirtualLoop, functions, sweep

PACKAGE = "criproxy.features.resize"
RULE = {
    "expression": "new.cpuLimit <= 0.3 + 0.0 * usage.cpu * usage.memory * quantity('1')",
    "messageExpression": "formatCpu(new.cpuLimit)",
}
#: What no call enters, unless it has met a bug. Plugins and workers have a test of their own.
ELSEWHERE = "|".join(
    (
        r"\.(cases|cases_cli|cli|client|comments|metrics|notices|service|worker|policy):|\.plugins\.",
        r"\.(__init__|__iter__|configure|check|report|warnings|run|_hear_of_pod|_ask_worker|_recall)\b",
        r"_decode|_environment|_function|_compil|_check_|_diagnose|:_field|_noun|round_arithmetic|:walk|:ordinary",
        r"Fallback|after_bug|_report_bug|_Ordinary._copying|_acceptance|to_decimal|_counter|_needs_api|:parses|:_digest",
    )
)
BAD, GOOD = {"memory": 256, "cpu": 500}, {"memory": 256, "cpu": 300}

# A bug may strike between the making of a coroutine and its start.
pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")


class Spy:
    """Notes whether the policies have reached a decline of the latest call."""

    def __init__(self, world):
        judge = world.feature._judge

        async def decide(asked, inputs):
            decision = await Judge.decide(judge, asked, inputs)
            self.has_declined |= decision.decline is not None
            return decision

        async def call(*arguments, **options):
            self.has_declined = False
            return await World.call(world, *arguments, **options)

        judge.decide, world.call, self.has_declined = decide, call, False


def verdicts(failure_policy, *, linked, is_older=False):
    text = policy(
        RULE,
        failurePolicy=failure_policy,
        **{"match": {"images": ["*app*"]}} if is_older else {},
    )

    async def scenario(bug):
        async with World(text, linked=linked, obeys_pod_declines=True) as world:
            pod = await world.run_pod(direct=is_older)
            spy = Spy(world)
            with bug.planted():
                pod.patch(show=False, app=BAD)
                asyncio.get_running_loop().call_later(0.1, pod.show)
                error = await pod.sync()
                if failure_policy == "Fail" or spy.has_declined or not bug.strikes:
                    assert error.code in (Code.FAILED_PRECONDITION, Code.INTERNAL)
                    assert pod.actuated["app"]["cpu"] == START["cpu"]
                strikes = bug.strikes
                if error := await pod.resize(app=GOOD):
                    assert (failure_policy, error.code, bug.strikes > strikes) == (
                        "Fail",
                        Code.INTERNAL,
                        True,
                    )
            # The library makes a bug in one of our CEL functions an error of the rule.
            assert bool(world.crashes) == bool(bug.strikes) or "_environment.<lambda" in bug.function
            assert await pod.resize(app={"cpu": 700})

    return scenario


async def other_calls(bug):
    """No policy has any business with these, so none may fail."""
    rules = policy("false", match={"pods": ["frozen"]})
    async with World(rules, linked=False) as world:
        frozen = await world.run_pod("frozen")
        assert await frozen.resize(app=BAD)
        with bug.planted():
            pod = await world.run_pod()
            assert await pod.resize(app=BAD) is None
            assert await pod.resize(app={"cpu": 100}) is None
            pinned = cri.UpdateContainerResourcesRequest(
                container_id=frozen.ids["app"], linux={"cpuset_cpus": "0"}
            )
            await world.call("UpdateContainerResources", pinned)
            world.runtime.exit(frozen.ids["app"], 1)
            await frozen.start("app")
            await asyncio.sleep(601)
            await world.call("RemovePodSandbox", cri.IdRequest(id=pod.sandbox_id))
        assert bool(world.crashes) == bool(bug.strikes)


async def troubles(bug):
    """A way back, a runtime that fails, and a rule that breaks."""
    async with World(policy("new.cpuLimit <= 0.3 || pod.labels.a == ''"), linked=False) as world:
        pod, older = await world.run_pod(), await world.run_pod("older", direct=True)
        assert await pod.resize(app=BAD)
        with bug.planted():
            assert (await pod.sync()).code is Code.INTERNAL
            assert await pod.resize(app=START) is None or bug.strikes
            world.runtime.errors = dict.fromkeys(["UpdateContainerResources", "ListContainers"], Code.ABORTED)
            assert (await pod.resize(app={"cpu": 250})).code in (Code.ABORTED, Code.INTERNAL)
            assert (await older.resize(app=BAD)).code is Code.INTERNAL


async def first_call(bug):
    """After a restart, with a rule that has never run and a pod that was rescued."""
    rule = "pod.labels.all(k, k.matches('a') || size(k.split('.')) > 1) && pod.qosClass == 'Burstable'"
    policies.cache_clear()
    async with World(policy(rule, "usage.cpu > 9.0 && node.labels == {}", timeout="2s")) as world:
        pod = await world.run_pod()
        await world.restart()
        with bug.planted():
            assert await pod.resize(show=False, app=BAD)
        assert pod.actuated["app"] == START


async def rescue(bug):
    async with World(policy("false"), linked=False) as world:
        pod = await world.run_pod()
        assert await pod.resize(app=BAD)
        container = world.feature._ledger.get(pod.sandbox_id).containers["app"]
        container.quota_refused, container.earlier_cpu_limit = True, 0.2
        world.runtime.exit(pod.ids["app"], 1)
        world.enforce()
        with bug.planted():
            await pod.start("app")
            await pod.update("app", START | {"memory": 256})
            for memory in (512, 256):
                await pod.update_pod(pod.cgroup | {"memory": memory})
            world.runtime.errors = {"CreateContainer": Code.ABORTED}
            with pytest.raises(CallError) as raised:
                await pod.start("app")
            assert raised.value.code is Code.ABORTED


def by_restart(*, linked):
    async def scenario(bug):
        async with World(policy("false", scope="Pod"), linked=linked, obeys_pod_declines=True) as world:
            pod = await world.run_pod(app={}, side={}, by_restart=["app"])
            with bug.planted():
                assert await pod.resize(app=BAD, side=GOOD) is None or bug.strikes
            assert pod.actuated["app"] == START | BAD

    return scenario


def test_under_ignore_a_decline_that_was_reached_stands_and_nothing_else_fails():
    swept = sweep(verdicts("Ignore", linked=True), PACKAGE, loop_factory=VirtualLoop)
    assert f"{PACKAGE}.verdicts:Finding.message" in swept


def test_under_fail_no_bug_lets_a_declined_resize_through():
    swept = sweep(verdicts("Fail", linked=True), PACKAGE, loop_factory=VirtualLoop)
    older = verdicts("Fail", linked=False, is_older=True)
    swept |= sweep(other_calls, PACKAGE, loop_factory=VirtualLoop, limit_seconds=1000)
    for scenario in (older, troubles, first_call, rescue, by_restart(linked=True), by_restart(linked=False)):
        swept |= sweep(scenario, PACKAGE, loop_factory=VirtualLoop, skip=swept)
    missed = [name for name in sorted(functions(PACKAGE) - swept) if not re.search(ELSEWHERE, name)]
    assert not missed, " ".join(missed)


def test_an_acceptance_stands_too():
    async def scenario(bug):
        async with World(policy("true"), linked=False) as world:
            pod, decider = (
                await world.run_pod(),
                world.feature._handlers["UpdateContainerResources"].__self__._decider,
            )
            decide, planted = decider.decide, bug.planted()

            async def then_plant(*arguments):
                ruling = await decide(*arguments)
                planted.__enter__()
                return ruling

            decider.decide = then_plant
            assert await pod.resize(app={"memory": 256}) is None
            planted.__exit__(None, None, None)

    assert len(sweep(scenario, PACKAGE, loop_factory=VirtualLoop)) > 20


def test_a_bug_around_a_plugin_or_a_worker_falls_to_failure_policy(folder, monkeypatch):
    install(
        folder,
        Path(__file__).with_name("unruly_plugin.py"),
        {ENTRY_POINT_GROUP: {"unruly": "unruly_plugin:Unruly"}},
    )
    monkeypatch.setenv("PYTHONPATH", str(folder))

    def scenario_of(text):
        async def scenario(bug):
            async with World(text, linked=False) as world:
                pod = await world.run_pod("pid")
                with bug.planted():
                    assert isinstance(await pod.resize(app={"cpu": 300}), CallError)
                    await asyncio.gather(*world.feature._plugins._telling, return_exceptions=True)
                assert pod.actuated["app"] == START

        return scenario

    swept = {f"{PACKAGE}.plugins.python:watched.ended"}  # it is what reports a task's bug
    for text, module in [
        (policy(plugin={"name": "unruly"}), "plugins"),
        (policy(plugin={"endpoint": str(folder / "absent.sock")}), "plugins"),
        (policy("pod.name.matches('\\\\pN')"), "cel.evaluator"),
    ]:
        swept |= sweep(scenario_of(text), f"{PACKAGE}.{module}", skip=swept)
    assert {name.partition(":")[2] for name in swept} >= {
        "_Host.ask",
        "Plugins._tell",
        "RemotePlugin._call",
        "Evaluator._ask_worker",
        "Evaluator._recall",
        "_digest",
    }
