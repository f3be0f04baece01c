"""The connection to one of the runtime's sockets: the end of every chain.

It sends no pings, which runtimes answer by ending every stream, and never sends a call twice.
"""

import asyncio
import os
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from weakref import WeakSet

from criproxy.relay import wire
from criproxy.relay.call import TOO_LATE, Call, CallError, Code, Metadata, Reply, Sink
from criproxy.relay.http2 import Connection, Stream

#: For a runtime that accepts a connection and says nothing. gRPC's own clients wait as long.
CONNECT_SECONDS = 20.0

_REQUEST = [(b":method", b"POST"), (b":scheme", b"http"), (b":authority", b"localhost")]


class Upstream:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._connection: Connection | None = None
        #: Also those that take no new calls, and finish the ones they have.
        self._connections = WeakSet[Connection]()
        self._dialling: asyncio.Task[None] | None = None
        #: Why the latest attempt to connect failed.
        self._problem: str | None = None
        self._is_closed = False

    def connected(self) -> bool | None:
        """None while a connection is being made, unless the last attempt failed. Asking starts one."""
        if self._connection is not None and self._connection.takes_calls:
            return True
        self._dial()
        return False if self._problem else None

    async def unary(self, call: Call) -> Reply:
        stream, timer = await self._open(call)
        try:
            while (reply := reply_in(stream, call)) is None:
                await stream.news()
            return reply
        finally:
            if timer is not None:
                timer.cancel()
            stream.cancel()

    async def stream(self, call: Call, sink: Sink) -> Metadata:
        stream, timer = await self._open(call)
        sending = asyncio.create_task(_send_all(call.requests, stream)) if call.requests else None
        try:
            if (headers := _headers(await stream.read_headers(), stream)) is not None:
                await sink.start(headers)
            while (message := await stream.read()) is not None:
                await sink.send(message)
            return _trailers(stream, headers or ())
        except CallError as error:
            raise _late(error, stream, call) from None
        finally:
            for pending in (timer, sending):
                if pending is not None:
                    pending.cancel()
            stream.cancel()

    async def close(self) -> None:
        self._is_closed = True
        for connection in list(self._connections):
            connection.close()
        if self._dialling is not None:
            await asyncio.wait([self._dialling])

    def try_open(self, call: Call, on_news: Callable[[], None] | None = None) -> Stream | None:
        """Send the call, unless it would have to wait or is too late."""
        connection, seconds = self._connection, call.seconds_left()
        if connection is None or not connection.takes_calls or not connection.writable.is_set():
            return None
        path = call.method.path.encode("utf-8", "surrogateescape")
        first = [*_REQUEST, (b":path", path), (b"te", b"trailers")]
        if seconds:
            first.append(wire.timeout_field(seconds))
        elif seconds is not None:
            return None
        fields, encoding = wire.opening(first, call.metadata)
        stream = connection.open(fields)
        stream.encoding, stream.on_news = encoding, on_news
        if call.requests is None:
            stream.send(call.request, end=True)
        connection.flush()
        return stream

    async def _open(self, call: Call) -> tuple[Stream, asyncio.TimerHandle | None]:
        while (stream := self.try_open(call)) is None:
            if call.seconds_left() == 0:
                raise CallError(*TOO_LATE)
            if (connection := self._connection) is None or not connection.takes_calls:
                await self._connect(call)
            else:
                await _until_writable(connection, call)
        if (seconds := call.seconds_left()) is None:
            return stream, None
        return stream, stream.connection.loop.call_later(seconds, stream.cancel, *TOO_LATE)

    async def _connect(self, call: Call) -> None:
        """Calls share an attempt, and one that gives up doesn't end it."""
        done, _ = await asyncio.wait([attempt := self._dial()], timeout=call.seconds_left())
        if not done:
            raise CallError(*TOO_LATE)
        attempt.result()
        if self._problem:
            raise CallError(Code.UNAVAILABLE, f"criproxy can't reach {self.path}: {self._problem}")

    def _dial(self) -> asyncio.Task[None]:
        if self._dialling is None or self._dialling.done():
            self._dialling = asyncio.create_task(self._attempt())
        return self._dialling

    async def _attempt(self) -> None:
        if self._is_closed:
            self._problem = "criproxy is shutting down"
            return
        self._connections.add(connection := Connection())
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                await connection.loop.create_unix_connection(lambda: connection, os.fspath(self.path))
                await connection.settled.wait()  # or its limit on streams might be overrun
            self._problem = None if connection.takes_calls else "it closed the connection"
            self._connection = connection
        except OSError as error:
            self._problem = (error.strerror or "it doesn't answer").lower()
        finally:
            if self._connection is not connection:
                connection.close()


def reply_in(stream: Stream, call: Call) -> Reply | None:
    """A unary call's, or None while more of it is to come. Raises the call's error."""
    try:
        headers = () if stream.headers is None else _headers(stream.headers, stream) or ()
        if stream.has_several:
            raise CallError(Code.INTERNAL, "the runtime sent several replies to one call")
        if not stream.has_ended:
            if stream.closed:
                raise CallError(*stream.closed)
            return None
        body, trailers = stream.take(), _trailers(stream, headers)
        if body is None:
            raise CallError(Code.INTERNAL, "the runtime ended the call without a reply")
        return Reply(body, headers, trailers)
    except CallError as error:
        raise _late(error, stream, call) from None


async def _until_writable(connection: Connection, call: Call) -> None:
    """libnghttp2 keeps even a cancelled call, with its body, for as long as the runtime reads nothing."""
    try:
        async with asyncio.timeout(call.seconds_left()):
            await connection.writable.wait()
    except TimeoutError:
        raise CallError(*TOO_LATE) from None


def _headers(block: wire.Block, stream: Stream) -> Metadata | None:
    """None if the reply is trailers-only."""
    if block is stream.trailers:
        return None
    if block.values[":status"] != "200" or not block.is_grpc:
        code, message, _ = block.status
        raise CallError(code or Code.UNKNOWN, message)
    return block.metadata


def _trailers(stream: Stream, headers: Metadata) -> Metadata:
    if stream.trailers is None:
        raise CallError(Code.INTERNAL, "the runtime ended the call without a status", headers)
    code, message, trailers = stream.trailers.status
    if code is not Code.OK:
        raise CallError(code, message, headers, trailers)
    return trailers


def _late(error: CallError, stream: Stream, call: Call) -> CallError:
    """Go's servers reset a stream at its deadline, and may be quicker than our timer."""
    is_reset = error.code is Code.CANCELLED and stream.trailers is None
    return CallError(*TOO_LATE) if is_reset and call.seconds_left() == 0 else error


async def _send_all(requests: AsyncIterator[bytes], stream: Stream) -> None:
    try:
        async for request in requests:
            await stream.room()
            stream.send(request)
            stream.connection.flush_soon()
        stream.send_end()
        stream.connection.flush_soon()
    except CallError as error:  # the runtime must not take a part for the whole
        stream.cancel(error.code, error.message)
