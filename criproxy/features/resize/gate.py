"""Judges the two update calls, forwards those that are accepted, and records what came of them."""

import asyncio
import time
from collections.abc import Callable
from weakref import WeakValueDictionary

from criproxy.cri.client import decode
from criproxy.cri.v1 import cri_pb2 as cri
from criproxy.features.base import Context
from criproxy.features.resize import reports
from criproxy.features.resize.history import Entry, History
from criproxy.features.resize.inputs import Inputs
from criproxy.features.resize.judge import Judge, undecidable
from criproxy.features.resize.ledger import Ledger
from criproxy.features.resize.lookups import Lookups
from criproxy.features.resize.plugins.pool import Plugins
from criproxy.features.resize.records import MAX_NAME, PodRecord
from criproxy.features.resize.resolve import Case, Resolver
from criproxy.features.resize.sizes import is_resize
from criproxy.features.resize.verdicts import Decision, Finding, Verdict
from criproxy.plugin import Outcome
from criproxy.relay.call import Call, CallError, Code, Forward, Reply

#: Never Unimplemented, which the kubelet takes for a runtime without an opinion.
_CODES = {Verdict.DECLINED: Code.FAILED_PRECONDITION, Verdict.FAILED: Code.INTERNAL}


class Gate:
    def __init__(
        self, context: Context, judge: Judge, plugins: Plugins, ledger: Ledger, clock: Callable[[], float]
    ) -> None:
        self.history = History()
        self._context = context
        self._judge = judge
        self._plugins = plugins
        self._ledger = ledger
        self._clock = clock
        self._resolver = Resolver(context, ledger, judge)
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def update(self, call: Call, forward: Forward) -> Reply:
        for_pod = call.method.name == "UpdatePodSandboxResources"
        any_id, update = _read(call.request, for_pod)
        if not 0 < len(any_id) <= MAX_NAME or not is_resize(update):
            return await forward(call)
        # Two updates of one container, judged at once against the same old size, could each pass a step rule.
        async with self._turns.setdefault(any_id, asyncio.Lock()):
            started = time.monotonic()
            case = await (self._resolver.pod if for_pod else self._resolver.container)(any_id, update)
            if case.failure and case.failure.code is Code.NOT_FOUND:
                return await forward(call)
            if not case.step.fields or not case.policies:
                call.verdicts["resize"] = None
            if not case.step.fields:
                if update.cpu_quota:
                    self._end_hold(case)
                return await forward(call)
            if not case.policies:
                return await self._forward(call, forward, case)
            lookups = Lookups(
                self._context.runtime, case.sandbox_id, case.container_id, case.patience_seconds
            )
            inputs = Inputs(case.resize, lookups.fetch, case.why_no_old_size)
            try:
                decision = await self._decide(case, inputs)
                # From here on a bug can cost the message its detail, and no more.
                call.verdicts["resize"] = (
                    CallError(_CODES[no.verdict], f"ResizePolicy {no.policy} declined: {no.reason}")
                    if (no := decision.decline)
                    else None
                )
            finally:
                inputs.close()
            if decision.decline and case.failure and case.failure.code is Code.UNAVAILABLE:
                # What forwarding would say, without the chance that the runtime is back just in time.
                raise CallError(case.failure.code, case.failure.message)
            entry = self.history.record(inputs.resize, decision, self._clock())
            reports.announce(self._context.notices, entry, decision, time.monotonic() - started)
            call.notes["resize"] = entry.verdict.value
            return await self._carry_out(call, forward, case, inputs, decision, entry)

    async def _decide(self, case: Case, inputs: Inputs) -> Decision:
        record = self._ledger.get(case.sandbox_id)
        if record and (exemption := record.exemption(case.step, self._clock())):
            return Decision(exemption=exemption)
        if case.subject is None:
            return undecidable(case.policies, f"whose resize it is can't be told; {case.why_no_old_size}")
        return await self._judge.decide(case.policies, inputs)

    async def _carry_out(
        self, call: Call, forward: Forward, case: Case, inputs: Inputs, decision: Decision, entry: Entry
    ) -> Reply:
        outcome = Outcome("Failed", "the kubelet stopped waiting")
        try:
            if decline := decision.decline:
                outcome = Outcome("Declined", decline.message(inputs.resize))
                await self._remember_decline(case, decline, wait=entry.count == 1)
                raise CallError(_CODES[decline.verdict], outcome.message)
            try:
                reply = await self._forward(call, forward, case)
            except CallError as error:
                entry.runtime_code = error.code.label
                outcome = Outcome("Applied") if _goes_ahead(case, error) else Outcome("Failed", error.message)
                raise
            entry.runtime_code, outcome = Code.OK.label, Outcome("Applied")
            return reply
        finally:
            if outcome.result == "Applied":
                self.history.settle(inputs.resize)
            self._plugins.tell(case.policies, decision, inputs, outcome)

    async def _remember_decline(self, case: Case, decline: Finding, *, wait: bool) -> None:
        if record := self._record(case):
            record.declined(case.step, decline.policy, self._clock())
            self._ledger.keep(case.sandbox_id)
            if wait:
                await self._ledger.durable()

    async def _forward(self, call: Call, forward: Forward, case: Case) -> Reply:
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
                (record.applied if applied else record.failed)(case.step, self._clock())
                self._ledger.keep(case.sandbox_id)

    def _end_hold(self, case: Case) -> None:
        """The kubelet asks for the quota that the container has, so a rescue holds nothing back any more."""
        record = self._ledger.get(case.sandbox_id)
        if record and (container := record.containers.get(case.step.target)) and container.hold:
            container.hold = None
            self._ledger.keep(case.sandbox_id)

    def _record(self, case: Case) -> PodRecord | None:
        if not case.sandbox_id:
            return None
        record = self._ledger.open(case.sandbox_id, case.subject.pod if case.subject else None)
        if case.container_id is not None:
            container = record.container(case.step.target)
            if container.id != case.container_id:
                container.images = ()
            container.id, container.size = case.container_id, case.step.old.over(container.size)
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
    return case.scope == "Pod" and error.code is Code.UNIMPLEMENTED
