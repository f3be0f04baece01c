"""Frames for those who watch the pulls. Each is built and encoded once for all of them."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable

from criproxy.features.pulls.messages import list_message
from criproxy.features.pulls.view import PullView

FRAME_SECONDS = 0.2
#: Each pull that a frame lists delays the next by this much, so that watching a long queue stays cheap.
FRAME_SECONDS_PER_PULL = 0.001
#: Of the pulls that ended while a watcher wasn't reading.
MAX_UNREAD = 10_000


def frame_seconds(pulls: int) -> float:
    return FRAME_SECONDS + FRAME_SECONDS_PER_PULL * pulls


class Watchers:
    """Two encoded lists, one after the other, are one list."""

    def __init__(self, live: Callable[[], list[PullView]], *busy: asyncio.Event) -> None:
        """One of `busy` is set whenever `live` has a pull."""
        #: For each watcher, the pulls that have ended since its last frame.
        self.inboxes: dict[object, deque[bytes]] = {}
        self._list_live = live
        self._busy = busy
        self._ended: deque[PullView] = deque(maxlen=MAX_UNREAD)
        self._live = b""
        self._stale_at = 0.0

    def ended(self, view: PullView) -> None:
        if self.inboxes:
            self._ended.append(view)

    async def watch(self) -> AsyncGenerator[bytes]:
        """Frames of the pulls that ended since the last frame, and the live ones. Silent while idle."""
        self._build()
        inbox = self.inboxes[key := object()] = deque(maxlen=MAX_UNREAD)
        try:
            while True:
                frame = b"".join(inbox) + self._live
                inbox.clear()
                yield frame
                await asyncio.sleep(self._stale_at - time.monotonic())
                if not (inbox or self._ended or self._live):
                    await self._until_busy()
                if time.monotonic() >= self._stale_at - FRAME_SECONDS / 2:
                    self._build()
        finally:
            del self.inboxes[key]

    async def _until_busy(self) -> None:
        waits = [asyncio.create_task(event.wait()) for event in self._busy]
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for wait in waits:
                wait.cancel()

    def _build(self) -> None:
        ended = [list_message([view]).SerializeToString() for view in self._ended]
        live = self._list_live()
        self._live = list_message(view for view in live if not view.is_over).SerializeToString()
        self._ended.clear()
        for inbox in self.inboxes.values():
            inbox.extend(ended)
        self._stale_at = time.monotonic() + frame_seconds(len(live))
