"""No pod can make a rule hold up the event loop, or fill the memory."""

import asyncio
import random

import pytest

from criproxy.core.subject import Pod, Subject
from criproxy.cri.v1 import cri_pb2 as cri
from criproxy.features.resize.cel import evaluator
from criproxy.features.resize.cel.errors import EvaluationError
from criproxy.features.resize.cel.program import Bindings, Program
from criproxy.features.resize.history import History
from criproxy.features.resize.policy import ResizePolicy
from criproxy.features.resize.sizes import Size
from criproxy.features.resize.verdicts import Decision, Resize
from tests.features.heavy import bytes_kept
from tests.features.resize.rig import declined, failed
from tests.features.resize.samples import ROOT, policy
from tests.policy.samples import load
from tests.waiting import wait_for

FREEZE = '!pod.annotations.exists(k, k.matches("^[a-z0-9.-]{1,253}/freeze-[a-z]{1,63}$"))'
MANY = {f"k{number}": "v" for number in range(9000)}
LONG = {"a": "".join(random.Random(1).choices("ab", k=250_000))}
ORDINARY = {
    "pod.name": "web-5d9c7b6f4-abcde",
    "container.image": "registry.example/team/web:1.2.3@sha256:" + "a" * 64,
    "pod.labels": {f"example.com/label-{number}": "value" for number in range(12)},
    "pod.annotations": {f"example.com/note-{number}": "v" for number in range(12)} | {"manifest": "x" * 9000},
}


@pytest.mark.parametrize(
    ("expression", "values"),
    [
        (FREEZE, {"pod.annotations": MANY}),
        ("pod.labels.all(k, k.matches('^k'))", {"pod.labels": MANY}),
        ("pod.labels.all(a, pod.labels.all(b, a != b + 'x'))", {"pod.labels": MANY}),
        ("size(pod.labels.map(k, k)) > 0", {"pod.labels": dict(list(MANY.items())[:1000])}),
        ("pod.annotations.a.matches('(a|b)*a(a|b){200}c')", {"pod.annotations": LONG}),
        ("pod.annotations[?'a'].orValue('').matches('a[ab]{20}c')", {"pod.annotations": LONG}),
        ("size(pod.annotations.a.split('').map(x, x)) > 0", {"pod.annotations": {"a": "x" * 9000}}),
        ("pod.annotations.a.contains(pod.annotations.a + 'c')", {"pod.annotations": {"a": "a" * 30_000}}),
        ("pod.labels.a.replace('', pod.labels.a) == ''", {"pod.labels": {"a": "a" * 30_000}}),
        ("pod.name.matches(pod.labels.pattern)", {"pod.labels": {"pattern": "a"}}),
        ("pod.name.matches('\\\\pL{20}')", {}),
        ("pod.name.matches('((a{10}){10}){10}')", {}),
        ("pod.labels.a.format([1.0]) == ''", {"pod.labels": {"a": "%.999999999f"}}),
    ],
    ids=range(13),
)
def test_what_is_kept_off_the_event_loop(expression, values):
    program, bindings = Program(expression, bool), Bindings({"pod.name": "web"} | values)
    assert not program.is_quick(bindings)
    assert not program.holds(bindings)


def test_ordinary_rules_on_an_ordinary_pod_need_no_process():
    policies = load(ROOT / "policies" / "resize").of(ResizePolicy)
    programs = [each.spec.all_rules for each in policies] + [
        Program(source, bool)
        for source in (
            "container.image.matches('^registry[.]example/(team|ops)/')",
            "!('freeze' in pod.annotations) && size(pod.annotations) < 100",
            "!pod.annotations.exists(k, k.startsWith('freeze'))",
            "!pod.labels.exists(k, k.matches('/freeze-[a-z]+$'))",
        )
    ]
    assert [each.source for each in programs if not each.is_quick(Bindings(ORDINARY))] == []


def test_a_pod_with_9000_annotations_holds_up_no_other_call(rig):
    rig.enforce(policy(FREEZE, timeout="10m"), policy(FREEZE, name="q", timeout="10m"))
    heavy, light = rig.run_pod("heavy", annotations=MANY), rig.run_pod(annotations={"a.b/freeze-x": ""})
    request = cri.UpdateContainerResourcesRequest(container_id=heavy.container_id, linux={"cpu_shares": 512})
    waiting = rig.kubelet.start_call("UpdateContainerResources", request)
    wait_for(lambda: rig.runtime.calls("PodSandboxStatus"))
    assert "it requires" in declined(rig.kubelet.resize, light.container_id, cpu_limit=1)
    assert not waiting.done()
    waiting.cancel()


def test_a_rule_that_takes_too_long_is_stopped_and_not_run_again_at_each_retry(rig, monkeypatch):
    monkeypatch.setattr(evaluator, "MIN_SECONDS", 0)
    app = rig.run_pod(labels=MANY).container_id
    rig.enforce(policy(FREEZE.replace("annotations", "labels"), timeout="300ms"))
    assert "it was stopped after 300ms" in failed(rig.kubelet.resize, app, cpu_limit=1)
    monkeypatch.setattr(asyncio, "create_subprocess_exec", None)
    assert "it was stopped after 300ms" in failed(rig.kubelet.resize, app, cpu_limit=1)


async def test_a_stop_is_remembered_for_its_pod_while_usage_drifts_and_an_answer_is_not():
    async def ask_worker(request, seconds):
        asked.append(request)
        return await real(request, 0) if b"9.0" in request else {"value": True}

    async def evaluate(usage, limit, pod="a"):
        bindings = Bindings(
            {"pod.uid": pod, "pod.annotations": MANY, "usage.cpu": usage, "new.cpuLimit": limit}
        )
        return await chosen.evaluate(Program(f"{FREEZE} && usage.cpu < new.cpuLimit", bool), bindings, 1)

    asked, chosen = [], evaluator.Evaluator()
    real, chosen._ask_worker = chosen._ask_worker, ask_worker
    for usage in (0.1, 0.2):
        with pytest.raises(EvaluationError, match="it was stopped"):
            await evaluate(usage, 9.0)
    assert len(asked) == 1
    assert [await evaluate(usage, 2.0) for usage in (0.1, 0.2, 0.2)] == [True] * 3
    assert len(asked) == 3
    with pytest.raises(EvaluationError, match="it was stopped"):
        await evaluate(0.3, 9.0, "its twin")
    assert len(asked) == 4


async def test_a_worker_gives_what_the_event_loop_would():
    async def evaluate(source, result):
        bindings = Bindings({"pod.labels": MANY, "new.cpuLimit": float("inf")})
        program = Program(source, result)
        assert not program.is_quick(bindings)
        return await evaluator.Evaluator().evaluate(program, bindings, 60)

    every = "pod.labels.all(k, k != '')"
    assert await evaluate(f"{every} ? formatCpu(new.cpuLimit) : ''", str) == "unlimited"
    with pytest.raises(EvaluationError) as caught:
        await evaluate(f"{every} && usage.cpu > 0.0", bool)
    assert caught.value.unbound == "usage.cpu"


async def test_a_worker_has_a_limit_on_memory():
    program = Program("pod.labels.a.replace('', pod.labels.a) == ''", bool)
    with pytest.raises(EvaluationError, match=r"memory|alloc"):
        await evaluator.Evaluator().evaluate(program, Bindings({"pod.labels": LONG}), 60)


def test_the_history_keeps_no_labels():
    def fill():
        history = History()
        for number in range(20):
            labels = {f"label-{each}": "v" * 60 for each in range(2000)}
            subject = Subject(Pod("default", "web", "u", labels), "app", (str(number) * 100_000,))
            history.record(Resize("Container", subject, Size(), Size(number)), Decision(), 0)
        return history

    assert bytes_kept(fill) < 2**17
