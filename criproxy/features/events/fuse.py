"""Ends every stream after a bug, by a way that runs none of the code that may have caused it."""

import asyncio

from criproxy.relay.call import CallError, Code


def interrupted() -> CallError:
    return CallError(Code.UNAVAILABLE, "criproxy: a bug in its events feature ended this stream")


class Fuse:
    """A stream does all its waiting for news through this, so it can't stay silent once it is blown."""

    def __init__(self) -> None:
        self.blown = False
        self._waits: dict[object, asyncio.Event] = {}

    def blow(self) -> None:
        self.blown = True
        for event in self._waits.values():
            event.set()

    def check(self) -> None:
        if self.blown:
            raise interrupted()

    async def wait(self, event: asyncio.Event) -> None:
        self.check()
        self._waits[key := object()] = event
        try:
            await event.wait()
        finally:
            del self._waits[key]
        self.check()
