"""Container events in the manner of each runtime, and containerd's own event service."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable
from typing import Literal

from criproxy.cri.containerd.v1 import events_pb2
from criproxy.cri.v1 import cri_pb2 as pb
from criproxy.relay.call import CallError, Code
from criproxy.testing.simulator.filters import matches
from criproxy.testing.simulator.routes import Routes, Stream, containerd, cri
from criproxy.testing.simulator.server import NAMESPACE

EventMode = Literal["broadcast", "steal", "none", "ends"]

MAX_BACKLOG = 1000
MAX_UNREAD = 100_000


class _Subscriber:
    def __init__(self, wants: Callable[[str], bool] = lambda topic: True) -> None:
        self.wants = wants
        self._unread: asyncio.Queue[bytes] = asyncio.Queue(MAX_UNREAD)
        self._overrun = False

    def offer(self, event: bytes) -> None:
        self._overrun |= self._unread.full()
        if not self._overrun:
            self._unread.put_nowait(event)

    async def take(self) -> bytes:
        if self._overrun and self._unread.empty():
            raise CallError(Code.RESOURCE_EXHAUSTED, f"the subscriber fell {MAX_UNREAD} events behind")
        return await self._unread.get()


class ContainerEvents:
    """GetContainerEvents. What happens while nobody listens goes to the next subscriber."""

    def __init__(self, mode: EventMode) -> None:
        self.subscribers: deque[_Subscriber] = deque()
        self._mode = mode
        self._backlog: deque[bytes] = deque(maxlen=MAX_BACKLOG)

    def routes(self) -> Routes:
        return {} if self._mode == "none" else cri(GetContainerEvents=Stream(pb.Empty, self._subscribe))

    def publish(self, event: pb.ContainerEventResponse) -> None:
        body = event.SerializeToString()
        if not self.subscribers:
            self._backlog.append(body)
        elif self._mode == "steal":
            self.subscribers[0].offer(body)
            self.subscribers.rotate(-1)
        else:
            for subscriber in self.subscribers:
                subscriber.offer(body)

    def forget_backlog(self) -> None:
        self._backlog.clear()

    async def _subscribe(self, request: pb.Empty) -> AsyncGenerator[bytes]:
        if self._mode == "ends":
            return
        subscriber = _Subscriber()
        while self._backlog:
            subscriber.offer(self._backlog.popleft())
        self.subscribers.append(subscriber)
        try:
            while True:
                yield await subscriber.take()
        finally:
            self.subscribers.remove(subscriber)


class TaskEvents:
    """containerd's Events/Subscribe. It keeps no backlog."""

    def __init__(self) -> None:
        self._subscribers: list[_Subscriber] = []

    def routes(self) -> Routes:
        return containerd("Events", Subscribe=Stream(events_pb2.SubscribeRequest, self._subscribe))

    def created(self, container_id: str) -> None:
        self._publish("/containers/create", container_id)

    def started(self, container_id: str) -> None:
        self._publish("/tasks/create", container_id)
        self._publish("/tasks/start", container_id)

    def exited(self, container_id: str, exit_code: int) -> None:
        details = events_pb2.TaskExit(id=container_id, exit_status=exit_code).SerializeToString()
        self._publish("/tasks/exit", container_id, details)
        self._publish("/tasks/delete", container_id)

    def deleted(self, container_id: str) -> None:
        self._publish("/containers/delete", container_id)

    def _publish(self, topic: str, container_id: str, details: bytes = b"") -> None:
        _, subject, verb = topic.split("/")
        envelope = events_pb2.Envelope(namespace=NAMESPACE, topic=topic)
        envelope.timestamp.GetCurrentTime()
        envelope.event.type_url = f"containerd.events.{subject.removesuffix('s').title()}{verb.title()}"
        envelope.event.value = events_pb2.ContainerEvent(container_id=container_id).SerializeToString()
        envelope.event.value += details
        for subscriber in self._subscribers:
            if subscriber.wants(topic):
                subscriber.offer(envelope.SerializeToString())

    async def _subscribe(self, request: events_pb2.SubscribeRequest) -> AsyncGenerator[bytes]:
        subscriber = _Subscriber(
            lambda topic: matches(request.filters, {"namespace": NAMESPACE, "topic": topic})
        )
        for text in request.filters:
            matches([text], {})  # a bad filter fails this call, and not one that publishes
        self._subscribers.append(subscriber)
        try:
            while True:
                yield await subscriber.take()
        finally:
            self._subscribers.remove(subscriber)
