"""The Events service."""

from collections.abc import AsyncIterator

import grpc

from criproxy.admin.client.events import SINCE_HEADER
from criproxy.admin.messages import subject_message, timestamp
from criproxy.admin.v1 import events_pb2 as pb
from criproxy.admin.v1 import events_pb2_grpc
from criproxy.core.errors import UserError
from criproxy.events.feature import EventFeature
from criproxy.events.feed import Entry, Filter
from criproxy.relay.call import CallError
from criproxy.relay.options import TO_GRPC

Context = grpc.aio.ServicerContext[pb.WatchEventsRequest, pb.Event]


class EventsService(events_pb2_grpc.EventsServicer):
    full_name = "criproxy.admin.v1.Events"

    def __init__(self, feature: EventFeature) -> None:
        self._feature = feature

    def add_to(self, server: grpc.aio.Server) -> None:
        events_pb2_grpc.add_EventsServicer_to_server(self, server)

    async def Watch(self, request: pb.WatchEventsRequest, context: Context) -> None:  # type: ignore[override]
        feature = self._feature
        try:
            wanted = Filter(request.namespaces, request.pods, request.types)
            if request.no_follow:
                await _send(context, request.since, feature.history(request.since, wanted))
                return
            with feature.watching() as head:
                since = feature.position(request.since) if request.HasField("since") else head
                await feature.settled()
                await _send(context, since, feature.follow(since, wanted))
        except UserError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except CallError as error:
            await context.abort(TO_GRPC[error.code], error.message)


async def _send(context: Context, since: int, entries: AsyncIterator[Entry]) -> None:
    try:
        await context.send_initial_metadata(((SINCE_HEADER, str(since)),))
        async for entry in entries:
            await context.write(_message(entry))
    except grpc.aio.BaseError:
        return  # a write can fail just before the client's cancellation arrives


def _message(entry: Entry) -> pb.Event:
    return pb.Event(
        sequence=entry.sequence,
        time=timestamp(entry.unix_seconds),
        type=entry.type,
        origin=entry.origin,
        subject=subject_message(entry.subject),
        id=entry.id,
        exit_code=entry.exit_code,
        summary=entry.summary,
    )
