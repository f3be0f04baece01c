"""The kubelet's side: turns grpcio's calls into `Call`s for the chain, and the outcomes back."""

import asyncio
import time
from collections.abc import AsyncIterator, Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import grpc

from criproxy.relay import sockets
from criproxy.relay.call import Call, CallError, Code, Metadata, Method, Shape
from criproxy.relay.chain import Chain
from criproxy.relay.memory import LARGE_MESSAGE_BYTES, Trimmer
from criproxy.relay.metadata import sendable
from criproxy.relay.options import SERVER_OPTIONS, TO_GRPC

#: A caller of an unknown method that hasn't finished sending by then is taken to stream its requests.
HALF_CLOSE_SECONDS = 0.5
#: grpcio ends a cancelled stream of requests like a whole one, and tells of the cancellation just after.
#: The end is held back this long, so that the runtime doesn't take a part for the whole.
CANCELLATION_SECONDS = 0.05
#: The longest that grpcio puts on the wire, three years. Far beyond it, its arithmetic overflows.
MAX_TIMEOUT_SECONDS = 27_000 * 3600.0
#: At shutdown, how long callers get to read their last answers and hang up.
HANG_UP_SECONDS = 0.3
#: That time is counted in steps, so that one stall of this process can't use it up.
HANG_UP_LOOKS = 10

Context = grpc.aio.ServicerContext[bytes, bytes]


class Relay(grpc.GenericRpcHandler):
    def __init__(self, chain: Chain, methods: Iterable[Method], open_ended: Collection[str] = ()) -> None:
        """`open_ended` names the unary methods that, like streams, aren't waited for at shutdown."""
        self._chain = chain
        self._handlers = {method.path: self._handler(method, method.name in open_ended) for method in methods}
        self._server = grpc.aio.server(handlers=[self], options=SERVER_OPTIONS)
        self._socket: sockets.BoundSocket | None = None
        self._trimmer = Trimmer()
        self._open_ended: set[asyncio.Task[Any]] = set()
        self._calls_to_finish = 0
        self._stopping = False

    async def start(self, path: Path, take_over: Path | None = None) -> None:
        self._socket = sockets.bind(self._server, path, take_over)
        await self._server.start()
        self._socket.publish()

    async def stop(self, grace_seconds: float) -> None:
        """Take no new calls, end the open-ended ones now, and give the others time to finish."""
        self._stopping = True
        if self._socket is not None:
            self._socket.remove()
        for task in self._open_ended:
            task.cancel()
        # grpcio would sit out the whole grace for a caller that is frozen, or merely never hangs up.
        graceful = asyncio.create_task(self._server.stop(grace_seconds))
        quiet_looks = 0
        while not graceful.done() and quiet_looks < HANG_UP_LOOKS:
            await asyncio.wait([graceful], timeout=HANG_UP_SECONDS / HANG_UP_LOOKS)
            quiet_looks = 0 if self._calls_to_finish or self._open_ended else quiet_looks + 1
        await self._server.stop(None)
        await graceful

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> Any:
        path = handler_call_details.method
        return self._handlers.get(path) or self._handler(Method(path, path, Shape.UNKNOWN), True)

    def _handler(self, method: Method, open_ended: bool) -> Any:
        async def unary(request: bytes, context: Context) -> bytes:
            call = _call(method, request, context)
            if len(request) > LARGE_MESSAGE_BYTES:
                self._trim_after(context, len(request))
            try:
                if open_ended:
                    with self._ended_by_stop():
                        reply = await self._chain.unary(method)(call)
                else:
                    self._calls_to_finish += 1
                    try:
                        reply = await self._chain.unary(method)(call)
                    finally:
                        self._calls_to_finish -= 1
            except CallError as error:
                code, message, headers, trailers = error.code, error.message, error.headers, error.trailers
            else:
                if reply.headers:
                    await context.send_initial_metadata(reply.headers)
                if reply.trailers:
                    context.set_trailing_metadata(reply.trailers)
                if len(reply.body) > LARGE_MESSAGE_BYTES:
                    self._trim_after(context, len(reply.body))
                return reply.body
            if headers:
                await context.send_initial_metadata(headers)
            del call, request  # grpcio keeps the exception of its latest abort, and with it this frame
            await context.abort(TO_GRPC[code], message, trailers)

        async def stream(request: bytes, context: Context) -> None:
            await self._stream(_call(method, request, context), context)

        async def unknown(requests: AsyncIterator[bytes], context: Context) -> None:
            call = _call(method, b"", context)
            ahead = asyncio.Queue[bytes | None](2)
            reader = asyncio.create_task(_read_into(ahead, requests))
            try:
                await asyncio.wait([reader], timeout=HALF_CLOSE_SECONDS)
                if reader.done() and ahead.qsize() == 2:
                    call.request = ahead.get_nowait() or b""
                else:
                    call.requests = _drain(ahead)
                await self._stream(call, context)
            finally:
                reader.cancel()

        if method.shape is Shape.UNARY:
            return grpc.unary_unary_rpc_method_handler(unary)
        if method.shape is Shape.STREAM:
            return grpc.unary_stream_rpc_method_handler(stream)
        return grpc.stream_stream_rpc_method_handler(unknown)

    async def _stream(self, call: Call, context: Context) -> None:
        sink = _CallerSink(context, self._trimmer)
        self._trim_after(context, len(call.request))
        try:
            with self._ended_by_stop():
                trailers = await self._chain.stream(call.method)(call, sink)
        except CallError as error:
            if error.headers:
                await sink.start(error.headers)
            # Not abort(), which waits for a reader that may be frozen.
            context.set_code(TO_GRPC[error.code])
            context.set_details(error.message)
            trailers = error.trailers
        context.set_trailing_metadata(trailers)

    def _trim_after(self, context: Context, size_bytes: int) -> None:
        """However the call ends, and however long its caller takes to read the reply."""
        context.add_done_callback(lambda _: self._trimmer.saw(size_bytes))  # type: ignore[arg-type]

    @contextmanager
    def _ended_by_stop(self) -> Iterator[None]:
        task = asyncio.current_task()
        assert task is not None
        self._open_ended.add(task)
        try:
            if self._stopping:
                raise _shutting_down()
            yield
        except asyncio.CancelledError:
            if self._stopping and task.uncancel() == 0:
                raise _shutting_down() from None
            raise
        finally:
            self._open_ended.discard(task)


class _CallerSink:
    def __init__(self, context: Context, trimmer: Trimmer) -> None:
        self._context = context
        self._trimmer = trimmer
        self._started = False

    async def start(self, headers: Metadata) -> None:
        if not self._started:
            self._started = True
            try:
                await self._context.send_initial_metadata(headers)
            except grpc.aio.BaseError:
                raise _caller_left() from None

    async def send(self, message: bytes) -> None:
        if not self._started:
            await self.start(())
        try:
            await self._context.write(message)
        except grpc.aio.BaseError:
            raise _caller_left() from None
        self._trimmer.saw(len(message))


def _caller_left() -> CallError:
    """A write can fail just before the cancellation arrives. That is no feature's bug."""
    return CallError(Code.CANCELLED, "the caller has left")


def _shutting_down() -> CallError:
    return CallError(Code.UNAVAILABLE, "criproxy is shutting down")


def _call(method: Method, request: bytes, context: Context) -> Call:
    seconds_left = context.time_remaining()
    # grpcio sends a user-agent of its own whatever we pass.
    metadata = sendable([pair for pair in context.invocation_metadata() or () if pair[0] != "user-agent"])
    if seconds_left is None:
        return Call(method, request, metadata)
    return Call(method, request, metadata, time.monotonic() + min(seconds_left, MAX_TIMEOUT_SECONDS))


async def _read_into(queue: asyncio.Queue[bytes | None], requests: AsyncIterator[bytes]) -> None:
    async for request in requests:
        await queue.put(request)
    await queue.put(None)


async def _drain(queue: asyncio.Queue[bytes | None]) -> AsyncIterator[bytes]:
    while (request := await queue.get()) is not None:
        yield request
    await asyncio.sleep(CANCELLATION_SECONDS)
