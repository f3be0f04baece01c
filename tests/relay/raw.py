"""Both ends of a call in bare HTTP/2, for what Go's gRPC can say and grpcio can't. They use h2, not ngh2."""

import asyncio
import contextlib
from dataclasses import dataclass, field

import h2.config
import h2.connection
import h2.events
import h2.exceptions
from h2.settings import SettingCodes

HEADERS = [(b":status", b"200"), (b"content-type", b"application/grpc")]
OK = [(b"grpc-status", b"0")]


def framed(message, compressed=False):
    return bytes([compressed]) + len(message).to_bytes(4) + message


def frame(kind, flags, stream, payload=b""):
    return len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload


def request_headers(path, metadata=()):
    headers = [(b":method", b"POST"), (b":scheme", b"http"), (b":path", path.encode())]
    return [*headers, (b":authority", b"localhost"), HEADERS[1], (b"te", b"trailers"), *metadata]


@dataclass
class Half:
    """What one side sends. Headers alone make a trailers-only reply."""

    headers: list = field(default_factory=list)
    data: bytes = b""
    trailers: list = field(default_factory=list)

    def values(self, key):
        return [value for name, value in self.headers + self.trailers if name == key]


class RawStream:
    def __init__(self, peer, number):
        self.peer, self.number = peer, number
        self.got = Half(data=bytearray())
        self.has_ended = False
        #: The peer's error code, or "lost".
        self.reset = None
        self.sent_bytes = 0
        self._withheld = None

    def stall(self):
        """Open the stream's window no further."""
        self._withheld = 0

    def resume(self):
        withheld, self._withheld = self._withheld, None
        self.credit(withheld)

    def credit(self, size):
        if self._withheld is not None:
            self._withheld += size
        elif size and not self.has_ended and self.reset is None:
            with contextlib.suppress(h2.exceptions.StreamClosedError, KeyError):
                self.peer.h2.increment_flow_control_window(size, self.number)
            self.peer.flush()

    def send_headers(self, headers, end=False):
        if self.reset is None:
            self.peer.h2.send_headers(self.number, headers, end_stream=end)
            self.peer.flush()

    async def send_data(self, data, end=False, piece=2**14):
        def window():
            return self.peer.h2.local_flow_control_window(self.number)

        rest = memoryview(data)
        while rest:
            await self.peer.until(lambda: self.reset is not None or window() > 0)
            if self.reset is not None:
                return
            size = min(piece, len(rest), window())
            self.peer.h2.send_data(self.number, bytes(rest[:size]))
            self.peer.flush()
            self.sent_bytes += size
            rest = rest[size:]
        if end and self.reset is None:
            self.peer.h2.end_stream(self.number)
            self.peer.flush()

    async def send_rest(self, half):
        await self.send_data(half.data, end=not half.trailers)
        if half.trailers:
            self.send_headers(half.trailers, end=True)

    async def answer(self, half):
        self.send_headers(half.headers, end=not (half.data or half.trailers))
        if half.data or half.trailers:
            await self.send_rest(half)

    def cancel(self, code=8):
        self.peer.h2.reset_stream(self.number, code)
        self.peer.flush()

    async def finished(self):
        await self.peer.until(lambda: self.has_ended or self.reset is not None)
        return self.got


class Peer:
    """A server if it has `on_call`, which gets a task for each stream."""

    def __init__(self, reader, writer, on_call=None, max_calls=10**6, window=2**16 - 1):
        checks = ("validate_outbound", "normalize_outbound", "validate_inbound", "normalize_inbound")
        config = h2.config.H2Configuration(not on_call, **{f"{check}_headers": False for check in checks})
        self.h2 = h2.connection.H2Connection(config)
        self.h2.local_settings = h2.settings.Settings(
            not on_call,
            {SettingCodes.MAX_CONCURRENT_STREAMS: max_calls, SettingCodes.MAX_HEADER_LIST_SIZE: 2**25},
        )
        self.h2.decoder.max_header_list_size = 2**25
        encode = self.h2.encoder.encode  # its Huffman coding takes quadratic time
        self.h2.encoder.encode = lambda fields: encode(fields, all(len(value) < 999 for _, value in fields))
        self.h2.initiate_connection()
        self.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: window})
        self.h2.increment_flow_control_window(2**30)
        self.reader, self.writer, self._on_call = reader, writer, on_call
        self.streams, self.events = {}, []
        self.is_lost = False
        self._changed = asyncio.Event()
        self.flush()

    def flush(self):
        if (data := self.h2.data_to_send()) and not self.writer.is_closing():
            self.writer.write(data)

    async def until(self, condition):
        while not condition():
            await self._changed.wait()

    def open(self, headers, end=False):
        number = self.h2.get_next_available_stream_id()
        self.streams[number] = stream = RawStream(self, number)
        stream.send_headers(headers, end)
        return stream

    async def call(self, path, data=b"\0\0\0\0\0", metadata=()):
        stream = self.open(request_headers(path, metadata))
        await stream.send_data(data, end=True)
        return stream

    async def ask(self, *arguments, **options):
        return await (await self.call(*arguments, **options)).finished()

    async def run(self):
        async with asyncio.TaskGroup() as tasks:
            with contextlib.closing(self.writer), contextlib.suppress(ConnectionError):
                while data := await self.reader.read(2**16):
                    for event in self.h2.receive_data(data):
                        self._handle(event, tasks)
                    self.flush()
                    self._announce()
            self.is_lost = True
            for stream in self.streams.values():
                stream.reset = "lost" if stream.reset is None else stream.reset
            self._announce()

    def _announce(self):
        self._changed.set()
        self._changed = asyncio.Event()

    def _handle(self, event, tasks):
        stream = self.streams.get(getattr(event, "stream_id", None))
        match event:
            case h2.events.RequestReceived():
                self.streams[event.stream_id] = stream = RawStream(self, event.stream_id)
                stream.got.headers = list(event.headers)
                tasks.create_task(self._on_call(stream))
            case h2.events.ResponseReceived():
                stream.got.headers = list(event.headers)
            case h2.events.DataReceived():
                stream.got.data += event.data
                stream.credit(event.flow_controlled_length)
            case h2.events.TrailersReceived():
                stream.got.trailers = list(event.headers)
            case h2.events.StreamEnded():
                stream.has_ended = True
            case h2.events.StreamReset() if stream:
                stream.reset = int(event.error_code)
            case _:
                self.events.append(event)


class RawRuntime:
    """Answers the method `path` with `reply`, and others with Unimplemented; or runs `script(stream)`."""

    def __init__(self, **options):
        self.path = ""
        self.reply = Half(HEADERS, framed(b""), OK)
        self.script = self._answer
        self.seen = []
        self.peers = []
        self.streams = []
        self.options = options

    async def _answer(self, stream):
        request = await stream.finished()
        if request.values(b":path") != [self.path.encode()]:
            await stream.answer(Half([*HEADERS, (b"grpc-status", b"12")]))
        elif stream.has_ended:
            self.seen.append(request)
            await stream.answer(self.reply)

    async def _on_call(self, stream):
        self.streams.append(stream)
        await self.script(stream)

    @contextlib.asynccontextmanager
    async def serving(self, socket):
        tasks = []

        def serve(reader, writer):
            self.peers.append(peer := Peer(reader, writer, self._on_call, **self.options))
            tasks.append(asyncio.create_task(peer.run()))

        async with await asyncio.start_unix_server(serve, socket):
            try:
                yield self
            finally:
                await _end(tasks)


@contextlib.asynccontextmanager
async def raw_client(socket, **options):
    peer = Peer(*await asyncio.open_unix_connection(socket), **options)
    task = asyncio.create_task(peer.run())
    try:
        yield peer
    finally:
        await _end([task])
        peer.writer.close()


async def _end(tasks):
    for task in tasks:
        task.cancel()
    for task in tasks:
        with contextlib.suppress(asyncio.CancelledError):
            await task


async def ask(socket, *arguments, **options):
    async with raw_client(socket) as peer:
        return await peer.ask(*arguments, **options)
