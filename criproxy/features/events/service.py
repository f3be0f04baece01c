"""The Events service."""

from collections.abc import AsyncIterator
from contextlib import ExitStack
from functools import lru_cache

from google.protobuf.timestamp_pb2 import Timestamp

from criproxy.admin.messages import subject_message, timestamp
from criproxy.admin.service import FeatureService, Headers
from criproxy.admin.v1 import events_pb2 as pb
from criproxy.features.events.client import SINCE_HEADER
from criproxy.features.events.entries import Entry
from criproxy.features.events.feature import EventFeature
from criproxy.features.events.feed import Filter


class EventsService(FeatureService[EventFeature]):
    descriptor = pb.DESCRIPTOR.services_by_name["Events"]

    async def Watch(self, request: pb.WatchEventsRequest) -> AsyncIterator[Headers | pb.Event]:
        feature, wanted = self._feature, Filter(request.namespaces, request.pods, request.types)
        with ExitStack() as stack:
            if request.no_follow:
                since, entries = request.since, feature.history(request.since, wanted)
            else:
                stack.enter_context(feature.watching())
                since = await feature.position(request.since if request.HasField("since") else None)
                entries = feature.follow(since, wanted)
            yield Headers(((SINCE_HEADER, str(since)),))
            async for entry in entries:
                yield _message(entry)


@lru_cache(256)  # every watcher is sent the same entries, at about the same time
def _message(entry: Entry) -> pb.Event:
    seconds, nanos = divmod(entry.finished_ns, 10**9)
    return pb.Event(
        sequence=entry.sequence,
        time=timestamp(entry.unix_seconds),
        type=entry.type,
        origin=entry.origin,
        subject=subject_message(entry.subject),
        id=entry.id,
        exit_code=entry.exit_code,
        summary=entry.summary,
        reason=entry.reason,
        finished_at=Timestamp(seconds=seconds, nanos=nanos) if entry.finished_ns > 0 else None,
        attempt=entry.attempt,
        restated=entry.restated,
    )
