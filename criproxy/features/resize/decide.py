"""Reaches the verdict on a call: with its whole patch where that is known, and else alone."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from criproxy.core.recent import Recent
from criproxy.core.subject import Pod, Subject
from criproxy.cri.client import LookupFailed
from criproxy.features.base import Context
from criproxy.features.resize import images
from criproxy.features.resize.cluster import Cluster
from criproxy.features.resize.current import Sizes
from criproxy.features.resize.forecast import Forecaster, NoPatch
from criproxy.features.resize.history import MAX_REMARKS
from criproxy.features.resize.inputs import Inputs, target_values
from criproxy.features.resize.judge import TURN_SECONDS, Judge, undecidable
from criproxy.features.resize.ledger import Ledger
from criproxy.features.resize.lookups import Lookups
from criproxy.features.resize.patch import Patch
from criproxy.features.resize.policy import ResizePolicy
from criproxy.features.resize.records import AcceptedPatch, PodRecord
from criproxy.features.resize.resolve import Case
from criproxy.features.resize.rollback import POD, Step
from criproxy.features.resize.sizes import Target
from criproxy.features.resize.stops import Stops
from criproxy.features.resize.verdicts import Decision, Finding, Resize, Verdict

MAX_CALLS_AHEAD = 1024


@dataclass(frozen=True, slots=True)
class Judged:
    """One call, real or foreseen, and what its policies said."""

    policies: Sequence[ResizePolicy]
    inputs: Inputs
    decision: Decision


@dataclass(frozen=True, slots=True)
class Ruling:
    own: Judged
    #: The call that is declined, which may be a later one of the patch. If none is, `own`.
    deciding: Judged
    #: The patch, if it was judged just now.
    patch: Patch | None = None
    #: Why the call was judged alone. Empty if it wasn't.
    why_by_call: str = ""
    #: All the calls that a policy was asked about just now.
    asked: Sequence[Judged] = ()
    #: The decline that doesn't hold, because a container restarts at its new size anyway.
    overruled: Finding | None = None

    def grown_already(self) -> list[Judged]:
        """The pod's growth that would have come before this container's call, but for an earlier decline."""
        own = self.own.inputs.resize
        call = Step(POD, own.old, own.new)
        return [
            each
            for each in self.asked
            if own.scope == "Container" and (resize := each.inputs.resize).scope == "Pod"
            if (step := Step(POD, resize.old, resize.new)).raised_limits
            and step.is_memory_pass == call.is_memory_pass
        ]

    def overrule(self) -> "Ruling":
        decline = self.deciding.decision.decline
        assert decline is not None
        why = f"a container's restart goes around ResizePolicy {decline.policy}"
        passed = replace(self.deciding, decision=Decision(exemption=why))
        own = passed if self.own is self.deciding else self.own
        return replace(self, own=own, deciding=passed, overruled=decline)


class Decider:
    def __init__(
        self,
        context: Context,
        judge: Judge,
        ledger: Ledger,
        cluster: Cluster,
        sizes: Sizes,
        stops: Stops,
    ) -> None:
        self._context = context
        self._judge = judge
        self._ledger = ledger
        self._cluster = cluster
        self._clock = ledger.now
        self._stops = stops
        self._forecaster = Forecaster(context, ledger, cluster, sizes, stops)
        #: What was said of the calls of accepted patches, to be reported when each comes.
        self._remarks = Recent[tuple[str, str], list[Finding]](MAX_CALLS_AHEAD)

    async def decide(self, case: Case, lookups: Lookups) -> Ruling:
        record = self._ledger.get(case.sandbox_id) or PodRecord()
        pod, why = case.subject.pod if case.subject else None, "it always passes"
        if exemption := record.exemption(case.step, self._clock()):
            own = Judged(
                case.policies, self._inputs(case, lookups, record, why), Decision(exemption=exemption)
            )
            return Ruling(own, own, why_by_call=why)
        if pod and (accepted := self._accepted(case, record, pod)):
            return self._later_call(case, lookups, record, accepted)
        try:
            if pod is None:
                raise NoPatch("its pod is unknown")
            patches = await self._forecaster.patches(case, pod)
        except NoPatch as error:
            why = str(error)
        else:
            for patch in patches:
                ruling = await self._whole(case, lookups, record, pod, patch)
                if ruling.deciding.decision.decline and patch.is_unstoppable:
                    ruling = ruling.overrule()
                if ruling.deciding.decision.decline or ruling.why_by_call:
                    return ruling
            for name in patch.restarts:  # the verdict covers the rest of the patch
                self._stops.forget(patch.containers[name].id)
            return ruling
        inputs = self._inputs(case, lookups, record, why)
        if case.subject is None:
            decision = undecidable(case.policies, f"whose resize it is can't be told; {case.why_no_old_size}")
        else:
            decision = await self._judge.decide(case.policies, inputs)
        own = Judged(case.policies, inputs, decision)
        ruling = Ruling(own, own, why_by_call=why, asked=[own])
        restarts = (
            case.scope == "Pod" and case.policies and await self._forecaster.is_for_a_restart(case, record)
        )
        return ruling.overrule() if restarts and decision.decline else ruling

    def _accepted(self, case: Case, record: PodRecord, pod: Pod) -> AcceptedPatch | None:
        """A patch that is replaced before anything has changed gets a fresh verdict."""
        accepted = record.patch
        if accepted is None or not accepted.covers(case.step, self._clock()):
            return None
        return (
            accepted
            if accepted.has_begun or not self._forecaster.has_moved_on(pod, accepted.targets)
            else None
        )

    def _later_call(self, case: Case, lookups: Lookups, record: PodRecord, accepted: AcceptedPatch) -> Ruling:
        said = {each.policy: each for each in self._remarks.get(_key(case, accepted.first_of(case.step)), ())}
        findings = (said.get(each.name) or Finding(each.name, Verdict.ACCEPTED) for each in case.policies)
        inputs = self._inputs(case, lookups, record, "", accepted.targets.get(case.step.target))
        own = Judged(case.policies, inputs, Decision(tuple(findings)))
        return Ruling(own, own)

    async def _whole(self, case: Case, lookups: Lookups, record: PodRecord, pod: Pod, patch: Patch) -> Ruling:
        """The call at hand is judged first. The first decline ends it."""
        at_hand, own, earlier = patch.find(case.step), None, list[Resize]()
        values = self._cluster.values(pod)
        values["sinceLastResize"] = record.timing.seconds_since(case.step, case.arrived_at, is_new_patch=True)
        # Slow policies add up over a patch. Past the kubelet's deadline, no retry would ever get further.
        halfway = case.deadline and (time.monotonic() + case.deadline) / 2
        remarks, asked, turn_ends = {}, list[Judged](), time.monotonic() + TURN_SECONDS
        for step in sorted(patch.steps, key=lambda step: step != at_hand):
            if own and record.rollback.leads_back(step):
                continue
            container_id = None if step.target == POD else patch.containers[step.target].id
            resize = await self._resize(record, pod, step, container_id)
            policies = self._judge.matching(resize.scope, resize.subject)
            known = values | target_values(patch.targets[step.target])
            inputs = Inputs(resize, lookups.of(container_id), known, self._why_unknown(case, ""))
            inputs.earlier = tuple(earlier)
            earlier.append(resize)
            try:
                async with asyncio.timeout(halfway - time.monotonic() if own and halfway else None):
                    if time.monotonic() > turn_ends:  # a pod may have hundreds of containers
                        await asyncio.sleep(TURN_SECONDS)
                        turn_ends = time.monotonic() + TURN_SECONDS
                    judged = Judged(policies, inputs, await self._judge.decide(policies, inputs))
            except TimeoutError:
                assert own is not None
                return Ruling(
                    own, own, why_by_call="the policies were too slow for the whole patch", asked=[own]
                )
            own = own or judged
            asked.append(judged)
            if judged.decision.decline:
                return Ruling(own, judged, patch, asked=asked)
            remarks[_key(case, next(iter(step.fields)))] = judged.decision.remarks[:MAX_REMARKS]
        assert own is not None
        self._remarks.update(remarks)
        return Ruling(own, own, patch, asked=asked)

    async def _resize(self, record: PodRecord, pod: Pod, step: Step, container_id: str | None) -> Resize:
        if container_id is None:
            return Resize("Pod", Subject(pod), step.old, step.new)
        seen = record.containers.get(step.target)
        seen = seen if seen and seen.id == container_id else None
        names = images.as_in_pod(step.target, seen, self._context.pods.spec(pod))
        with suppress(LookupFailed):
            names = await images.completed(self._context, names, container_id)
        return Resize("Container", Subject(pod, step.target, names), step.old, step.new)

    def _inputs(
        self, case: Case, lookups: Lookups, record: PodRecord, why_by_call: str, target: Target | None = None
    ) -> Inputs:
        values = self._cluster.values(case.resize.subject.pod) | target_values(target)
        if case.sandbox_id:
            values["sinceLastResize"] = record.timing.seconds_since(case.step, case.arrived_at)
        why_unknown = self._why_unknown(case, why_by_call)
        return Inputs(case.resize, lookups.of(case.container_id), values, why_unknown, case.image_trouble)

    def _why_unknown(self, case: Case, why_by_call: str) -> dict[str, str]:
        return {
            **dict.fromkeys(("old", "new", "sinceLastResize"), case.why_no_old_size),
            **dict.fromkeys(("pod", "node"), self._cluster.why_unknown),
            "target": why_by_call,
        }


def _key(case: Case, field_key: str) -> tuple[str, str]:
    """A container's CPU request and limit travel in one call."""
    target, _, field = field_key.rpartition("/")
    return case.sandbox_id, field_key if target == POD else f"{target}/{field.partition('_')[0]}"
