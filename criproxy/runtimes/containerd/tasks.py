"""containerd's own events, which every version has."""

from collections.abc import Callable
from typing import Any

from criproxy.cri.client import RuntimeClient, decode
from criproxy.cri.containerd.v1 import events_pb2 as pb
from criproxy.runtimes.base import TaskEvent

_SUBSCRIBE = "/containerd.services.events.v1.Events/Subscribe"
_STAGES: dict[str, Any] = {
    "/containers/create": "CREATED",
    "/tasks/start": "STARTED",
    "/tasks/exit": "STOPPED",
    "/containers/delete": "DELETED",
}


async def follow(client: RuntimeClient, hear: Callable[[TaskEvent], None]) -> None:
    def read(data: bytes) -> None:
        envelope = decode(pb.Envelope, data)
        if envelope is None or (stage := _STAGES.get(envelope.topic)) is None:
            return
        if stage != "STOPPED":
            if event := decode(pb.ContainerEvent, envelope.event.value):
                hear(TaskEvent(event.container_id, stage))
        # An exec ends under an ID of its own, as each exec probe does.
        elif (ended := decode(pb.TaskExit, envelope.event.value)) and ended.id == ended.container_id:
            at = envelope.timestamp.seconds * 10**9 + envelope.timestamp.nanos
            hear(TaskEvent(ended.id, stage, (ended.exit_status, at) if 0 <= at < 2**63 else None))

    filters = [f'namespace=="k8s.io",topic=="{topic}"' for topic in _STAGES]
    await client.follow(_SUBSCRIBE, pb.SubscribeRequest(filters=filters), read)
