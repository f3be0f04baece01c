"""HTTP/2 connections whose streams carry gRPC's messages. This is the only module that knows ngh2.

A stream's window opens only while none of its messages waits to be read, and a writer waits while its
stream has a backlog. So a reader that stops holds back its own sender, and nobody else.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import ngh2

from criproxy.relay import wire
from criproxy.relay.blocks import CLIENT_PREFACE_BYTES, MAX_METADATA_BYTES, BlockReader, Malformed
from criproxy.relay.call import CallError, Code

#: How much of a stream may arrive before we read it. A larger message passes in steps.
WINDOW_BYTES = 2**20
#: How much of a stream may wait for its reader before the next message has to.
BACKLOG_BYTES = 2**16
#: On one connection. A caller holds back the rest.
MAX_CALLS = 100_000
LAST_STREAM_ID = 2**31 - 1
#: How long a peer gets to read the last bytes of a connection that we close.
LINGER_SECONDS = 1.0
#: Go's gRPC sizes its windows by timing a ping, and sends the next with the first message after the answer.
#: Prompt answers would double the writes of each call. A late one only puts off the windows' growth.
PROBE_SECONDS = 5.0

_LARGEST = 2**31 - 1
_PROBE_ANSWER = bytes.fromhex("000008 06 01 00000000 02041010090e0707")
_CONFIGURATION = ngh2.Configuration(
    auto_window_update=False,
    max_send_header_block_length=2 * MAX_METADATA_BYTES,  # it compares an estimate
    # Whoever can open the socket is root, and the kubelet may cancel any number of calls at once.
    stream_reset_rate_limit=(_LARGEST, _LARGEST),
    glitch_rate_limit=(_LARGEST, _LARGEST),
)
_SETTINGS = {
    ngh2.Setting.ENABLE_PUSH: 0,
    ngh2.Setting.INITIAL_WINDOW_SIZE: WINDOW_BYTES,
    ngh2.Setting.MAX_CONCURRENT_STREAMS: MAX_CALLS,
    ngh2.Setting.MAX_HEADER_LIST_SIZE: MAX_METADATA_BYTES,
}
_RESETS: dict[int, tuple[Code, str]] = {
    ngh2.ErrorCode.REFUSED_STREAM: (Code.UNAVAILABLE, "the HTTP/2 stream was refused"),
    ngh2.ErrorCode.CANCEL: (Code.CANCELLED, "the HTTP/2 stream was cancelled"),
    ngh2.ErrorCode.ENHANCE_YOUR_CALM: (Code.RESOURCE_EXHAUSTED, "the HTTP/2 stream was reset for its load"),
    ngh2.ErrorCode.INADEQUATE_SECURITY: (Code.PERMISSION_DENIED, "the HTTP/2 stream was reset as insecure"),
}
_UNREMARKABLE = frozenset({ngh2.PingReceived, ngh2.WindowUpdated})
_OTHER_RESET = Code.INTERNAL, "the HTTP/2 stream was reset"


class Stream:
    """One call. Once it is closed, what is sent is dropped, and what arrived can still be read."""

    #: The peer's. In a trailers-only reply the two are one block.
    headers: wire.Block | None = None
    trailers: wire.Block | None = None
    #: The peer has sent all that it will.
    has_ended = False
    #: Why it was closed. That matters only to a reader that isn't done.
    closed: tuple[Code, str] | None = None
    on_close: Callable[[], None] | None = None
    #: For a reader with no task, in the place of `news`. It is called between the connection's own steps.
    on_news: Callable[[], None] | None = None
    #: The compression that our own headers announced.
    encoding: str | bytes | None = None
    #: Of what passed, in both directions.
    size_bytes = 0
    _is_ignored = False
    _unacknowledged_bytes = 0

    def __init__(self, connection: "Connection", number: int) -> None:
        self.connection = connection
        self._session = connection.session
        self._number = number
        self._partial = bytearray()
        self._messages: deque[bytes] = deque()
        self._waiters: list[asyncio.Future[None]] = []

    @property
    def has_several(self) -> bool:
        """Unread messages, whole or begun."""
        return len(self._messages) + bool(self._partial) > 1

    async def read_headers(self) -> wire.Block:
        while self.headers is None:
            await self.news()
        return self.headers

    async def read(self) -> bytes | None:
        """The next message, or None after the last."""
        while not (self._messages or self.has_ended):
            await self.news()
        return self.take()

    def take(self) -> bytes | None:
        """The next message, or None if there is none now."""
        if not self._messages:
            if self.has_ended and self._partial:
                raise CallError(Code.INTERNAL, "criproxy: the stream ended in the middle of a message")
            return None
        message = self._messages.popleft()
        if not (self.has_ended or self._messages):
            self._acknowledge()
            self.connection.flush_soon()
        if message[0]:
            assert self.headers is not None
            return wire.inflate(message, self.headers.values.get("grpc-encoding"))
        return message[5:]

    def ignore_rest(self) -> None:
        if not self.has_ended:
            self._is_ignored = True
            self._messages.clear()
            self._partial.clear()
            self._acknowledge()
            self.connection.flush_soon()

    async def room(self) -> None:
        """Wait until another message may be sent, or would be dropped."""
        while self._session.queued_body_size(self._number) > BACKLOG_BYTES and not self.closed:
            self.connection.blocked.add(self)
            await self.news()

    def send_headers(self, fields: wire.Fields, *, end: bool = False) -> None:
        if not self.closed:
            self._session.send_response(self._number, fields, end_stream=end)

    def send(self, message: bytes, *, end: bool = False) -> None:
        self.size_bytes += len(message)
        if not self.closed:
            self._session.send_data(self._number, wire.framed(message, self.encoding), end_stream=end)

    def send_trailers(self, fields: wire.Fields) -> None:
        if not self.closed:
            self._session.send_trailers(self._number, fields)

    def send_end(self) -> None:
        if not self.closed:
            self._session.end_stream(self._number)

    def cancel(self, code: Code = Code.CANCELLED, reason: str = "the call was cancelled") -> None:
        if not self.closed:
            self._session.reset_stream(self._number, ngh2.ErrorCode.CANCEL)
            self._close(code, reason)
            self.connection.flush_soon()

    async def news(self) -> None:
        if self.closed:
            raise CallError(*self.closed)
        self._waiters.append(waiter := self.connection.loop.create_future())
        try:
            await waiter
        finally:
            self._waiters.remove(waiter)

    def _wake(self) -> None:
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)
        if self.on_news:
            self.connection.tell(self)

    def _receive(self, data: bytes, is_last: bool) -> None:
        self._unacknowledged_bytes += len(data)
        self.size_bytes += len(data)
        self.has_ended = is_last
        begun = self._partial
        if self._is_ignored:
            pass
        elif not begun and len(data) == 5 + int.from_bytes(data[1:5]):
            self._messages.append(data)
        else:
            begun += data
            while len(begun) >= (size := 5 + int.from_bytes(begun[1:5])):
                self._messages.append(bytes(memoryview(begun)[:size]))
                del begun[:size]
        if self._messages or is_last:
            self._wake()
        else:
            self._acknowledge()

    def _acknowledge(self) -> None:
        if self._unacknowledged_bytes:
            self.connection.acknowledge(self._number, self._unacknowledged_bytes)
            self._unacknowledged_bytes = 0

    def _close(self, code: Code, reason: str) -> None:
        self.closed = code, reason
        del self.connection.streams[self._number]
        self.connection.blocked.discard(self)
        self._acknowledge()  # the connection's own window counts these bytes too
        self._wake()
        if on_close := self.on_close:
            self.on_close = None
            on_close()


class Connection(asyncio.Protocol):
    """With `on_call` it is a server's, and without it a client's."""

    def __init__(self, on_call: Callable[[Stream], None] | None = None) -> None:
        self.loop = asyncio.get_running_loop()
        self.session = ngh2.Connection(ngh2.Role.SERVER if on_call else ngh2.Role.CLIENT, _CONFIGURATION)
        self.streams: dict[int, Stream] = {}
        #: The streams whose writers wait for room.
        self.blocked: set[Stream] = set()
        #: Set once the peer's settings are known, or never will be.
        self.settled = asyncio.Event()
        #: Clear while the peer doesn't read. Set for good once the connection is closed.
        self.writable = asyncio.Event()
        self.writable.set()
        self.is_closed = False
        self._on_call = on_call
        self._reader = BlockReader(CLIENT_PREFACE_BYTES if on_call else 0)
        self._transport: asyncio.Transport | None = None
        self._will_flush = self._will_tell = False
        #: The streams that have begun, or have news for their `on_news`.
        self._untold: dict[Stream, None] = {}
        self._abort: asyncio.TimerHandle | None = None
        self._probe: asyncio.TimerHandle | None = None
        self.session.initiate_connection(_SETTINGS)
        self.session.set_local_window_size(_LARGEST)

    @property
    def takes_calls(self) -> bool:
        """Not after a GOAWAY, nor at the end of the stream IDs."""
        session = self.session
        return not self.is_closed and session.can_send_request and session.next_stream_id <= LAST_STREAM_ID

    def open(self, fields: wire.Fields) -> Stream:
        """Beyond the peer's limit on streams, libnghttp2 keeps it until another ends."""
        number = self.session.send_request(fields)
        stream = self.streams[number] = Stream(self, number)
        return stream

    def ask_to_leave(self) -> None:
        """A GOAWAY that refuses nothing: the calls that are on their way are still served."""
        if not self.is_closed:
            self.session.send_shutdown_notice()
            self.flush()

    def close(self, reason: str = "the connection was closed", error: int = ngh2.ErrorCode.NO_ERROR) -> None:
        if self.is_closed:
            return
        self._end(reason)
        if self._transport is not None:
            try:
                self.session.terminate_connection(error)
                self._transport.write(self.session.data_to_send())
            except ngh2.NGH2Error:  # it has sent its GOAWAY, or is past sending one
                pass
            self._transport.close()
            self._abort = self.loop.call_later(LINGER_SECONDS, self._transport.abort)

    def acknowledge(self, number: int, size_bytes: int) -> None:
        try:  # noqa: SIM105 - `suppress` would take longer than the call
            self.session.acknowledge_received_data(size_bytes, number)
        except ngh2.ConnectionStateError:  # the connection ended with the bytes that we are working through
            pass

    def tell(self, stream: Stream) -> None:
        self._untold[stream] = None
        if not self._will_tell:
            self._will_tell = True
            self.loop.call_soon(self._tell_all)

    def flush_soon(self) -> None:
        """After the tasks that are ready, whose calls are more urgent, and which may add to it."""
        if not self._will_flush:
            self._will_flush = True
            self.loop.call_soon(self.flush)

    def flush(self) -> None:
        """Sending can close streams, and that can leave more to send."""
        self._will_flush = False
        while self._transport is not None and not self.is_closed:
            try:
                if self.writable.is_set() and (data := self.session.data_to_send()):
                    if self._probe is None and data.startswith(_PROBE_ANSWER):
                        self._probe = self.loop.call_later(PROBE_SECONDS, self._answer_probe)
                        data = data.removeprefix(_PROBE_ANSWER)
                    self._transport.write(data)
            except ngh2.NGH2Error as error:
                return self.close(f"the connection broke: {error}")
            if not (events := self.session.events()):
                break
            self._handle(events)
        if self.blocked:
            backlog = self.session.queued_body_size
            for stream in [each for each in self.blocked if backlog(each._number) <= BACKLOG_BYTES]:
                self.blocked.remove(stream)
                stream._wake()
        if not (self._on_call or self.streams or self.takes_calls):  # nothing will use it again
            self.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(0)  # uvloop then writes at once, and not after other work
        if self.is_closed:
            transport.close()
        self.flush()

    def data_received(self, data: bytes) -> None:
        try:
            self.session.receive_data(self._reader.feed(data))
        except (Malformed, ngh2.NGH2Error) as error:
            return self.close(f"the connection broke: {error}", ngh2.ErrorCode.PROTOCOL_ERROR)
        self._will_tell = True
        try:
            self._handle(self.session.events())
        finally:
            self._reader.blocks.clear()
            self._tell_all()
        self.flush()

    def pause_writing(self) -> None:
        if not self.is_closed:
            self.writable.clear()

    def resume_writing(self) -> None:
        self.writable.set()
        self.flush_soon()

    def connection_lost(self, error: Exception | None) -> None:
        self._transport = None
        if self._abort is not None:
            self._abort.cancel()
        self._end("the connection was lost")

    def _answer_probe(self) -> None:
        self._probe = None
        if self._transport is not None:
            self._transport.write(_PROBE_ANSWER)

    def _tell_all(self) -> None:
        """A bug in one reader must cost neither the others their news, nor the connection."""
        streams, self._untold, self._will_tell = self._untold, {}, False
        for stream in streams:
            try:
                if stream.on_news:
                    stream.on_news()
            except Exception as error:
                self.loop.call_exception_handler({"message": "a call met a bug", "exception": error})

    def _end(self, reason: str) -> None:
        self.is_closed = True
        if self._probe is not None:
            self._probe.cancel()
        self.settled.set()
        self.writable.set()
        for stream in list(self.streams.values()):
            stream._close(Code.UNAVAILABLE, f"criproxy: {reason}")

    def _handle(self, events: list[Any]) -> None:
        for event in events:
            if (kind := type(event)) in _UNREMARKABLE:
                continue
            if kind is ngh2.RequestReceived:
                self.streams[event.stream_id] = Stream(self, event.stream_id)
            stream = self.streams.get(getattr(event, "stream_id", 0))
            if stream is None:
                if kind is ngh2.SettingsReceived:
                    self.settled.set()
                elif kind is ngh2.ConnectionClosed:
                    return self.close()
                elif kind is ngh2.DataReceived:
                    self.acknowledge(event.stream_id, len(event.data))
            elif kind is ngh2.DataReceived:
                stream._receive(event.data, event.end_stream)
            elif kind is ngh2.StreamClosed:
                stream._close(*_RESETS.get(event.error_code, _OTHER_RESET))
            elif kind is ngh2.TrailersReceived:
                stream.trailers = self._reader.blocks[event.stream_id, True]
                stream.has_ended = True
                stream._wake()
            elif kind is ngh2.RequestReceived or kind is ngh2.ResponseReceived:
                stream.headers = self._reader.blocks[event.stream_id, False]
                if event.end_stream:
                    stream.trailers, stream.has_ended = stream.headers, True
                if self._on_call:
                    stream.on_news = partial(self._begin, stream)
                stream._wake()

    def _begin(self, stream: Stream) -> None:
        """After all that came with its headers, so that its request is usually there."""
        stream.on_news = None
        if self._on_call and not stream.closed:
            self._on_call(stream)
