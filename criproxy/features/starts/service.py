"""The Starts service."""

from criproxy.admin.messages import timestamp
from criproxy.admin.service import FeatureService, Refusal
from criproxy.admin.v1 import starts_pb2 as pb
from criproxy.core.errors import UserError
from criproxy.core.patterns import pod_filter
from criproxy.core.text import safe
from criproxy.features.starts.explanation import Explanation
from criproxy.features.starts.feature import StartFeature
from criproxy.relay.call import Code

DEFAULT_LIMIT = 20
MAX_LIMIT = 200
MAX_NAMED = 5


class StartsService(FeatureService[StartFeature]):
    descriptor = pb.DESCRIPTOR.services_by_name["Starts"]

    async def ExplainStart(self, request: pb.ExplainStartRequest) -> pb.Start:
        if not request.pod:
            raise UserError("name a pod, as NAME or NAMESPACE/NAME")
        found = await self._feature.latest(pod_filter(request.pod, request.namespace), MAX_NAMED + 1)
        pod = repr(safe(request.pod, 320))
        if not found:
            why = self._feature.store_problem or "criproxy keeps for a week those that it saw on this node"
            raise Refusal(Code.NOT_FOUND, f"no start of {pod} is kept; {why}")
        if len(found) > 1:
            names = ", ".join(str(each.start.pod) for each in found[:MAX_NAMED])
            more = " and more" if len(found) > MAX_NAMED else ""
            raise UserError(f"{pod} fits several pods: {names}{more}; name one as NAMESPACE/NAME")
        return _message(found[0])

    async def ListStarts(self, request: pb.ListStartsRequest) -> pb.ListStartsResponse:
        if request.limit > MAX_LIMIT:
            raise UserError(f"the limit is at most {MAX_LIMIT}, not {request.limit}")
        is_wanted = pod_filter(request.pods, request.namespace)
        found = await self._feature.slowest(is_wanted, request.limit or DEFAULT_LIMIT)
        return pb.ListStartsResponse(starts=map(_message, found))


def _message(explanation: Explanation) -> pb.Start:
    start = explanation.start
    return pb.Start(
        namespace=start.namespace,
        pod=start.name,
        pod_uid=safe(start.uid),
        began_at=timestamp(start.began),
        since=start.since,
        until=start.until or "now",
        total_seconds=explanation.total_seconds,
        phases=[
            pb.StartPhase(name=phase, seconds=seconds, detail=explanation.detail(phase))
            for phase, seconds in explanation.phases().items()
        ],
        timeline=[
            pb.StartSegment(
                name=each.cause.phase,
                offset_seconds=each.began_ms / 1000,
                seconds=each.ms / 1000,
                detail=explanation.details[each.cause],
            )
            for each in explanation.segments
        ],
        summary=explanation.summary(),
    )
