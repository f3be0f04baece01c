"""Has the two update calls judged, forwards those that are accepted, and records what came of them.

The verdict goes into `call.verdicts` as soon as there is one, so that it stands after a bug in what follows.
"""

import asyncio
import math
import time
from contextlib import closing
from weakref import WeakValueDictionary

from criproxy.cri.client import decode
from criproxy.cri.v1 import cri_pb2 as cri
from criproxy.features.base import Context
from criproxy.features.resize import reports
from criproxy.features.resize.cluster import Cluster
from criproxy.features.resize.current import Sizes
from criproxy.features.resize.decide import Decider, Ruling
from criproxy.features.resize.history import Entry, History
from criproxy.features.resize.judge import Judge
from criproxy.features.resize.ledger import Ledger
from criproxy.features.resize.lookups import Lookups
from criproxy.features.resize.notices import PatchJudged
from criproxy.features.resize.plugins.pool import Plugins
from criproxy.features.resize.records import MAX_NAME, AcceptedPatch, PodRecord
from criproxy.features.resize.resolve import Case, Resolver
from criproxy.features.resize.sizes import is_resize
from criproxy.features.resize.stops import Stops
from criproxy.features.resize.tally import Tally
from criproxy.features.resize.verdicts import Decision, Finding, Verdict
from criproxy.plugin import Outcome
from criproxy.relay.call import Call, CallError, Code, Forward, Reply
from criproxy.runtimes.base import is_unimplemented

#: Never Unimplemented, which the kubelet takes for a runtime without an opinion.
_CODES = {Verdict.DECLINED: Code.FAILED_PRECONDITION, Verdict.FAILED: Code.INTERNAL}


class Gate:
    def __init__(
        self,
        context: Context,
        judge: Judge,
        plugins: Plugins,
        ledger: Ledger,
        cluster: Cluster,
        sizes: Sizes,
        stops: Stops,
    ) -> None:
        self.history = History()
        self._context = context
        self._plugins = plugins
        self._ledger = ledger
        self._clock = ledger.now
        self._tally = Tally(ledger.now)
        self._resolver = Resolver(context, ledger, judge, cluster, sizes)
        self._decider = Decider(context, judge, ledger, cluster, sizes, stops)
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def update(self, call: Call, forward: Forward) -> Reply:
        for_pod = call.method.name == "UpdatePodSandboxResources"
        any_id, update = _read(call.request, for_pod)
        if not 0 < len(any_id) <= MAX_NAME or not is_resize(update):
            return await forward(call)
        arrived_at = self._clock()
        # Two updates of one container, judged at once against the same old size, could each pass a step rule.
        async with self._turns.setdefault(any_id, asyncio.Lock()):
            started = time.monotonic()
            give_up_at = math.inf if call.deadline is None else (started + call.deadline) / 2
            resolve = self._resolver.pod if for_pod else self._resolver.container
            case = await resolve(any_id, update, give_up_at)
            case.arrived_at, case.deadline = arrived_at, call.deadline
            if case.failure and case.failure.code is Code.NOT_FOUND:
                return await forward(call)
            if not case.step.fields:
                call.verdicts["resize"] = None
                if update.cpu_quota:
                    self._end_hold(case)
                return await forward(call)
            if not case.policies and not case.pod_policies:
                call.verdicts["resize"] = None
                return await self._forward(call, forward, case)
            with closing(Lookups(self._context.runtime, case.sandbox_id, case.patience_seconds)) as lookups:
                ruling = await self._decider.decide(case, lookups)
                call.verdicts["resize"] = None
                if decline := ruling.deciding.decision.decline:
                    brief = f"ResizePolicy {decline.policy} declined the resize: {decline.reason}"
                    call.verdicts["resize"] = CallError(_CODES[decline.verdict], brief)
            if decline and case.failure and case.failure.code is Code.UNAVAILABLE:
                # What forwarding would say, without the chance that the runtime is back just in time.
                raise CallError(case.failure.code, case.failure.message)
            self._count(case, ruling)
            return await self._carry_out(call, forward, case, ruling, self._report(call, ruling, started))

    def _count(self, case: Case, ruling: Ruling) -> None:
        """Once for each patch and verdict."""
        if not (findings := tuple(each for judged in ruling.asked for each in judged.decision.findings)):
            return
        whole = Decision(findings, decline=ruling.deciding.decision.decline)
        verdict = "Bypassed" if ruling.overruled else whole.verdict.value
        if not self._tally.is_news(case.sandbox_id, case.step, ruling.patch, verdict, case.arrived_at):
            return
        policy = whole.chief.policy if whole.chief and verdict != Verdict.ACCEPTED else ""
        self._context.notices.publish(PatchJudged(policy=policy, verdict=verdict))
        if ruling.overruled:
            reports.announce_bypass(self._context.notices, ruling.deciding.inputs.resize, ruling.overruled)
            if ruling.patch and (record := self._record(case)):
                record.overruled(policy, ruling.patch)

    def _report(self, call: Call, ruling: Ruling, started: float) -> Entry | None:
        """A decline is listed under the call that it is for, so that one patch makes one entry."""
        judged = ruling.deciding
        if not judged.policies:
            return None
        entry = self.history.record(judged.inputs.resize, judged.decision, time.time(), ruling.why_by_call)
        reports.announce(self._context.notices, entry, judged.decision, time.monotonic() - started)
        call.notes["resize"] = entry.verdict.value
        return entry

    async def _carry_out(
        self, call: Call, forward: Forward, case: Case, ruling: Ruling, entry: Entry | None
    ) -> Reply:
        outcome, code, own = Outcome("Failed", "the kubelet stopped waiting"), "", ruling.own
        try:
            if decline := ruling.deciding.decision.decline:
                outcome = Outcome("Declined", decline.message(ruling.deciding.inputs.resize))
                await self._remember_decline(case, ruling, decline, wait=bool(entry and entry.count == 1))
                if ruling.patch and ruling.patch.makes_room(case.step):
                    # A container that crashes comes back at the declined size. Until then its own call is
                    # declined, and the pod counts as unchanged, as under a kubelet that ignores our answer.
                    return await forward(call)
                raise CallError(_CODES[decline.verdict], outcome.message)
            if ruling.patch and (record := self._record(case)):
                record.patch = AcceptedPatch.of(ruling.patch, self._clock())
            try:
                reply = await self._forward(call, forward, case, judged_by_call=bool(ruling.why_by_call))
            except CallError as error:
                code = error.code.label
                outcome = Outcome("Applied") if _goes_ahead(case, error) else Outcome("Failed", error.message)
                raise
            code, outcome = Code.OK.label, Outcome("Applied")
            if not ruling.why_by_call or any(
                "sinceLastResize" in each.spec.variables for each in own.policies
            ):
                await self._ledger.durable()
            return reply
        finally:
            if entry and code:
                entry.runtime_code = code
            if outcome.result == "Applied":
                self.history.settle(own.inputs.resize)
                for earlier in ruling.grown_already():
                    self._plugins.tell(earlier.policies, earlier.decision, earlier.inputs, outcome)
            self._plugins.tell(own.policies, own.decision, own.inputs, outcome)

    async def _remember_decline(self, case: Case, ruling: Ruling, decline: Finding, *, wait: bool) -> None:
        if record := self._record(case):
            record.timing.refused(case.step, case.arrived_at)
            record.declined(case.step, decline.policy, self._clock(), ruling.patch)
            self._ledger.keep(case.sandbox_id)
            if wait:
                await self._ledger.durable()

    async def _forward(
        self, call: Call, forward: Forward, case: Case, *, judged_by_call: bool = False
    ) -> Reply:
        applied = False
        try:
            reply = await forward(call)
            applied = True
            return reply
        except CallError as error:
            applied = _goes_ahead(case, error)
            raise
        finally:
            if (applied or self._ledger.get(case.sandbox_id)) and (record := self._record(case)):
                if applied:
                    record.applied(case.step, case.arrived_at, self._clock(), judged_by_call=judged_by_call)
                else:
                    record.timing.refused(case.step, case.arrived_at)
                    record.failed(case.step, self._clock())
                self._ledger.keep(case.sandbox_id)

    def _end_hold(self, case: Case) -> None:
        """The kubelet asks for the quota that the container has, so a rescue holds nothing back any more."""
        record = self._ledger.get(case.sandbox_id)
        if record and (container := record.containers.get(case.step.target)) and container.hold:
            container.hold = container.hold if container.hold.by_pod else None
            self._ledger.keep(case.sandbox_id)

    def _record(self, case: Case) -> PodRecord | None:
        if not case.sandbox_id:
            return None
        record = self._ledger.open(case.sandbox_id, case.subject.pod if case.subject else None)
        if case.container_id is not None:
            record.saw(case.step.target, case.container_id, case.step.old)
        return record


def _read(data: bytes, for_pod: bool) -> tuple[str, cri.LinuxContainerResources]:
    """The ID is empty if the request can't be decoded."""
    if for_pod:
        pod = decode(cri.UpdatePodSandboxResourcesRequest, data) or cri.UpdatePodSandboxResourcesRequest()
        return pod.pod_sandbox_id, pod.resources
    one = decode(cri.UpdateContainerResourcesRequest, data) or cri.UpdateContainerResourcesRequest()
    return one.container_id, one.linux


def _goes_ahead(case: Case, error: CallError) -> bool:
    """The kubelet writes a pod's cgroup itself, so it needs no runtime that implements the call."""
    return case.scope == "Pod" and is_unimplemented(error.code, error.message)
