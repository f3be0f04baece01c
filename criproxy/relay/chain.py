"""The interceptors in their order. Each method's chain holds only those that want it."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from criproxy.relay.call import Call, CallError, Code, Forward, ForwardStream, Method, Shape, Sink
from criproxy.relay.guard import Guard
from criproxy.relay.http2 import Stream
from criproxy.relay.upstream import Upstream

# A caller's deadline reaches us rounded, so its cancellation can arrive a moment early.
_DEADLINE_SLACK_SECONDS = 0.02


class Chain:
    def __init__(
        self,
        route: Callable[[Method], Upstream],
        on_begin: Callable[[Call, float], object],
        on_end: Callable[[Call, Code], object],
    ) -> None:
        """`on_begin` is also given the time of arrival. Both run once the call's bytes have been sent on."""
        self._on_begin = on_begin
        self.on_end = on_end
        self._route = route
        self._guards: dict[str, Guard] = {}
        self._unary: dict[str, Forward] = {}
        #: Where each method goes that no interceptor wants, and None for the others.
        self._shortcuts: dict[str, Upstream | None] = {}

    def put(self, guard: Guard) -> None:
        """At the runtime's end, or in the place of the one with the same name."""
        self._guards[guard.name] = guard
        self.rewire()

    def rewire(self) -> None:
        """Ask the interceptors again which methods they want. Calls under way keep their chain."""
        self._unary.clear()
        self._shortcuts.clear()

    def pass_by(self, call: Call, on_news: Callable[[], None]) -> Stream | None:
        """Send a unary call that needn't wait for anything, and return its stream. Then call `on_end`."""
        method, arrived = call.method, time.monotonic()
        if method.shape is not Shape.UNARY:
            return None
        if method.path not in self._shortcuts:
            self._shortcuts[method.path] = None if self._wanting(method) else self._route(method)
        if (upstream := self._shortcuts.get(method.path)) is None:
            return None
        try:
            stream = upstream.try_open(call, on_news)
        except Exception as error:
            self._on_begin(call, arrived)
            self.on_end(call, _code_of(error, call))
            raise
        if stream:
            self._on_begin(call, arrived)
        return stream

    def unary(self, method: Method) -> Forward:
        assert method.shape is Shape.UNARY
        if (forward := self._unary.get(method.path)) is None:
            forward = self._route(method).unary
            for guard in self._wanting(method):
                forward = partial(guard.handle, forward)
            self._unary[method.path] = forward = partial(self._observe, forward)
        return forward

    def stream(self, method: Method) -> ForwardStream:
        forward: ForwardStream = self._route(method).stream
        for guard in self._wanting(method):
            forward = partial(guard.handle, forward)
        return partial(self._observe, forward)

    async def _observe(self, forward: Callable[..., Awaitable[Any]], call: Call, *sink: Sink) -> Any:
        soon, code = asyncio.get_running_loop().call_soon, Code.OK
        soon(self._on_begin, call, time.monotonic())
        try:
            return await forward(call, *sink)
        except BaseException as error:
            code = _code_of(error, call)
            raise
        finally:
            soon(self.on_end, call, code)

    def _wanting(self, method: Method) -> list[Guard]:
        """Innermost first."""
        return [guard for guard in reversed(self._guards.values()) if guard.wants(method)]


def _code_of(error: BaseException, call: Call) -> Code:
    if isinstance(error, CallError):
        return error.code
    return code_of_leaving(call) if isinstance(error, asyncio.CancelledError) else Code.UNKNOWN


def code_of_leaving(call: Call) -> Code:
    left = call.seconds_left()
    return Code.DEADLINE_EXCEEDED if left is not None and left < _DEADLINE_SLACK_SECONDS else Code.CANCELLED
