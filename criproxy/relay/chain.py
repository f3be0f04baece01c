"""The interceptors in their order, each behind a guard that keeps its bugs from the call.

After a bug the caller gets what the runtime answered. If it hasn't, the interceptor says whether the call
is forwarded or fails. One that may have reached the runtime is sent again only if it is named as repeatable.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from criproxy.relay.call import (
    Call,
    CallError,
    Code,
    Forward,
    ForwardStream,
    Interceptor,
    Metadata,
    Method,
    Reply,
    Shape,
    Sink,
)
from criproxy.relay.upstream import Upstream

#: Takes the interceptor's name, the method's name and the exception.
OnCrash = Callable[[str, str, BaseException], None]


class Chain:
    def __init__(self, route: Callable[[Method], Upstream], on_crash: OnCrash) -> None:
        self._route = route
        self._on_crash = on_crash
        self._interceptors: Sequence[Interceptor] = ()
        self._unary: dict[str, Forward] = {}

    def wire(self, interceptors: Sequence[Interceptor]) -> None:
        self._interceptors = interceptors
        self.rewire()

    def rewire(self) -> None:
        """Ask the interceptors again which methods they want. Calls under way keep their chain."""
        self._unary.clear()

    def unary(self, method: Method) -> Forward:
        assert method.shape is Shape.UNARY
        forward = self._unary.get(method.path)
        if forward is None:
            forward = self._route(method).unary
            wanting = self._wanting(method)
            for interceptor in wanting:
                forward = partial(self._guard_unary, interceptor, forward)
            if not any(isinstance(interceptor, _Broken) for interceptor in wanting):
                self._unary[method.path] = forward
        return forward

    def stream(self, method: Method) -> ForwardStream:
        forward: ForwardStream = self._route(method).stream
        for interceptor in self._wanting(method):
            forward = partial(self._guard_stream, interceptor, forward)
        return forward

    def _wanting(self, method: Method) -> list[Interceptor]:
        """Innermost first."""
        wanting = []
        for interceptor in reversed(self._interceptors):
            try:
                if interceptor.wants(method):
                    wanting.append(interceptor)
            except Exception as error:
                wanting.append(_Broken(interceptor, error))
        return wanting

    async def _guard_unary(self, interceptor: Interceptor, forward: Forward, call: Call) -> Reply:
        forwarded = False
        outcome: Reply | CallError | None = None

        async def watched(call: Call) -> Reply:
            nonlocal forwarded, outcome
            forwarded, outcome = True, None
            try:
                outcome = reply = await forward(call)
            except CallError as error:
                outcome = error
                raise
            return reply

        try:
            return await interceptor.unary(call, watched)
        except CallError:
            outcome = None  # the error's traceback holds this frame, and a cycle would keep the request
            call.verdicts.pop(interceptor.name, None)
            raise
        except (Exception, asyncio.CancelledError) as error:
            self._crashed(interceptor, call, error)
        if isinstance(outcome, CallError):
            raise outcome
        if outcome is not None:
            return outcome
        if forwarded and call.method.name not in interceptor.repeatable:
            raise _lost(interceptor)
        self._fail_if_told(interceptor, call)
        return await forward(call)

    async def _guard_stream(
        self, interceptor: Interceptor, forward: ForwardStream, call: Call, sink: Sink
    ) -> Metadata:
        forwarded = False
        outcome: Metadata | CallError | None = None
        counted = _CountingSink(sink)

        async def watched(call: Call, sink: Sink) -> Metadata:
            nonlocal forwarded, outcome
            forwarded, outcome = True, None
            if sink is not counted:
                sink = _GuardedSink(sink, partial(self._sink_crashed, interceptor, call))
            try:
                outcome = trailers = await forward(call, sink)
            except CallError as error:
                outcome = error
                raise
            return trailers

        try:
            return await interceptor.stream(call, counted, watched)
        except CallError:
            outcome = None
            raise
        except (Exception, asyncio.CancelledError) as error:
            self._crashed(interceptor, call, error)
        if isinstance(outcome, CallError):
            raise outcome
        if outcome is not None:
            return outcome
        if forwarded or counted.sent:  # starting over would double or skip messages
            raise _lost(interceptor)
        self._fail_if_told(interceptor, call)
        return await forward(call, sink)

    def _sink_crashed(self, interceptor: Interceptor, call: Call, error: Exception) -> CallError:
        self._on_crash(interceptor.name, call.method.name, error)
        return _lost(interceptor)

    def _fail_if_told(self, interceptor: Interceptor, call: Call) -> None:
        if interceptor.name not in call.verdicts:
            try:
                call.verdicts[interceptor.name] = interceptor.after_bug(call)
            except Exception as error:
                self._on_crash(interceptor.name, call.method.name, error)
        if verdict := call.verdicts.pop(interceptor.name, None):
            raise CallError(verdict.code, verdict.message, verdict.headers, verdict.trailers)

    def _crashed(self, interceptor: Interceptor, call: Call, error: BaseException) -> None:
        task = asyncio.current_task()
        cancelled = task is not None and task.cancelling()
        # A cancellation that nobody asked of this task leaked from one of the interceptor's own.
        if not (cancelled and isinstance(error, asyncio.CancelledError)):
            self._on_crash(interceptor.name, call.method.name, error)
        if cancelled:
            raise asyncio.CancelledError


class _Broken(Interceptor):
    """Stands in, for one call, for an interceptor that couldn't say whether it wants it."""

    def __init__(self, interceptor: Interceptor, error: Exception) -> None:
        self.name = interceptor.name
        self._interceptor = interceptor
        self._error = error

    def after_bug(self, call: Call) -> CallError | None:
        return self._interceptor.after_bug(call)

    async def unary(self, call: Call, forward: Forward) -> Reply:
        raise self._error

    async def stream(self, call: Call, sink: Sink, forward: ForwardStream) -> Metadata:
        raise self._error


class _CountingSink:
    def __init__(self, sink: Sink) -> None:
        self.start = sink.start
        self._sink = sink
        self.sent = 0

    async def send(self, message: bytes) -> None:
        self.sent += 1
        await self._sink.send(message)


class _GuardedSink:
    """An interceptor's own sink is called by the later ones, which mustn't take its bug for theirs."""

    def __init__(self, sink: Sink, on_bug: Callable[[Exception], CallError]) -> None:
        self._sink = sink
        self._on_bug = on_bug

    async def start(self, headers: Metadata) -> None:
        await self._guard(lambda: self._sink.start(headers))

    async def send(self, message: bytes) -> None:
        await self._guard(lambda: self._sink.send(message))

    async def _guard(self, step: Callable[[], Awaitable[None]]) -> None:
        try:
            await step()
        except CallError:
            raise
        except Exception as error:
            raise self._on_bug(error) from None


def _lost(interceptor: Interceptor) -> CallError:
    return CallError(
        Code.UNAVAILABLE, f"criproxy: a bug in its {interceptor.name} feature interrupted this call"
    )
