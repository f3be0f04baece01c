"""The Faults service."""

import asyncio
import math
import time

from criproxy import features
from criproxy.admin.service import Service
from criproxy.admin.v1 import faults_pb2 as pb
from criproxy.core.errors import UserError
from criproxy.core.text import safe
from criproxy.features.faults.feature import FaultFeature
from criproxy.features.faults.injector import Injector
from criproxy.features.faults.policy import MAX_MESSAGE, Fault, FaultError, parse_code
from criproxy.features.faults.rule import UNTOUCHED, Outcome, Rule, State, describe, failure
from criproxy.policy.load import Source

DEFAULT_WAIT_SECONDS = 30.0


class FaultsService(Service):
    descriptor = pb.DESCRIPTOR.services_by_name["Faults"]

    def __init__(self, feature: FaultFeature) -> None:
        self._feature = feature

    async def ApplyFaults(self, request: pb.ApplyFaultsRequest) -> pb.FaultList:
        _ = self._feature.injector  # may refuse; and again below, as a shutdown may have begun
        faults = await asyncio.to_thread(_read, safe(request.filename, 256) or "text", request.text)
        injector = self._feature.injector
        return pb.FaultList(faults=[_message(injector, rule) for rule in injector.apply(faults)])

    async def ListFaults(self, request: pb.ListFaultsRequest) -> pb.FaultList:
        return _listing(self._feature.injector) if self._feature.enabled else pb.FaultList()

    async def GetFault(self, request: pb.GetFaultRequest) -> pb.Fault:
        injector = self._feature.injector
        return _message(injector, injector.registry.get(request.name))

    async def WaitFault(self, request: pb.WaitFaultRequest) -> pb.Fault:
        injector = self._feature.injector
        seconds = request.timeout_seconds if request.HasField("timeout_seconds") else DEFAULT_WAIT_SECONDS
        if not 0 <= seconds < math.inf:
            raise UserError(f"a timeout is 0 or more seconds, and finite; not {seconds}")
        rule = injector.registry.get(request.name)
        await injector.wait(rule, request.hits if request.HasField("hits") else 1, seconds)
        return _message(injector, rule)

    async def ReleaseFault(self, request: pb.ReleaseFaultRequest) -> pb.ReleaseFaultResponse:
        injector = self._feature.injector
        rule = injector.registry.get(request.name)
        count = request.count if request.HasField("count") else None
        return pb.ReleaseFaultResponse(released=injector.release(rule, count, _asked_for(request, rule)))

    async def DeleteFault(self, request: pb.DeleteFaultRequest) -> pb.Fault:
        injector = self._feature.injector
        before = _message(injector, injector.registry.get(request.name))
        injector.delete(request.name)
        return before

    async def ResetFaults(self, request: pb.ResetFaultsRequest) -> pb.FaultList:
        injector = self._feature.injector
        before = _listing(injector)
        injector.clear("deleted by a reset")
        return before


def _read(filename: str, text: str) -> tuple[Fault, ...]:
    policies = features.loader().parse([Source(filename, text.encode())])
    for document in policies:
        if not isinstance(document, Fault):
            raise UserError(
                f"{policies.origin_of(document)}: only a Fault can be applied; "
                f"a {document.kind} belongs in the policies folder"
            )
    if not policies.of(Fault):
        raise UserError(f"{filename} holds no Fault")
    return policies.of(Fault)


def _asked_for(request: pb.ReleaseFaultRequest, rule: Rule) -> Outcome | None:
    if not (request.HasField("code") or request.HasField("message")):
        return None
    if request.code.upper() in ("OK", "0"):
        if request.HasField("message"):
            raise UserError("a message is for an error; leave it out, or choose another code than OK")
        return UNTOUCHED
    if len(request.message) > MAX_MESSAGE:
        raise UserError(f"the message is too long; keep it to {MAX_MESSAGE} characters")
    own = rule.spec.error or FaultError()
    try:
        code = parse_code(request.code if request.HasField("code") else own.code)
    except UserError as error:
        raise UserError(f"{safe(request.code, 80)!r}: {error}") from None
    return failure(rule.name, code, request.message if request.HasField("message") else own.message)


def _listing(injector: Injector) -> pb.FaultList:
    return pb.FaultList(faults=[_message(injector, rule) for rule in injector.registry])


def _message(injector: Injector, rule: Rule) -> pb.Fault:
    fault = pb.Fault(
        name=rule.name,
        state=rule.state.value,
        source=safe(rule.source),
        methods=map(safe, rule.spec.match.methods),
        effect=describe(rule.spec),
        matched=rule.matched,
        hits=rule.hits,
        times=rule.spec.times,
        held=injector.room.held(rule),
        delayed=injector.room.delayed(rule),
        seed=rule.seed,
    )
    if rule.expires_at is not None and rule.state is not State.EXPIRED:
        fault.expires_in_seconds = round(max(rule.expires_at - time.monotonic(), 0), 3)
    return fault
