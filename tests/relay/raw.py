"""Both ends of a call in bare HTTP/2, for what Go's gRPC can say and grpcio can't."""

import asyncio
import contextlib
from dataclasses import dataclass, field

import h2.config
import h2.connection
import h2.events
import h2.exceptions

HEADERS = [(b":status", b"200"), (b"content-type", b"application/grpc")]
OK = [(b"grpc-status", b"0")]


def framed(message, compressed=False):
    return bytes([compressed]) + len(message).to_bytes(4) + message


@dataclass
class Half:
    """What one side sends. Headers alone make a trailers-only reply."""

    headers: list = field(default_factory=list)
    data: bytes = b""
    trailers: list = field(default_factory=list)

    def values(self, key):
        return [value for name, value in self.headers + self.trailers if name == key]


class _Peer:
    def __init__(self, reader, writer, client_side):
        config = h2.config.H2Configuration(
            client_side,
            validate_outbound_headers=False,
            normalize_outbound_headers=False,
            validate_inbound_headers=False,
            normalize_inbound_headers=False,
        )
        self._reader, self._writer = reader, writer
        self._protocol = h2.connection.H2Connection(config)
        self._protocol.initiate_connection()

    def send(self, stream, half):
        self._protocol.send_headers(stream, half.headers, end_stream=not (half.data or half.trailers))
        if half.data:
            self._protocol.send_data(stream, half.data, end_stream=not half.trailers)
        if half.trailers:
            self._protocol.send_headers(stream, half.trailers, end_stream=True)

    async def receive(self, halves):
        """Yields each stream's number and content when it ends. Until then it is in `halves`."""
        while True:
            self._writer.write(self._protocol.data_to_send())
            if not (data := await self._reader.read(2**16)):
                return
            for event in self._protocol.receive_data(data):
                match event:
                    case h2.events.RequestReceived() | h2.events.ResponseReceived():
                        halves[event.stream_id] = Half(list(event.headers))
                    case h2.events.DataReceived():
                        halves[event.stream_id].data += event.data
                    case h2.events.TrailersReceived():
                        halves[event.stream_id].trailers = list(event.headers)
                    case h2.events.StreamEnded():
                        yield event.stream_id, halves.pop(event.stream_id)


class RawRuntime:
    """Answers the method `path` with `reply`, and every other with Unimplemented."""

    def __init__(self):
        self.path = ""
        self.reply = Half(HEADERS, framed(b""), OK)
        self.seen = []
        self.unfinished = {}

    async def serve(self, reader, writer):
        with (
            contextlib.closing(writer),
            contextlib.suppress(ConnectionError, h2.exceptions.StreamClosedError),
        ):
            peer = _Peer(reader, writer, client_side=False)
            async for stream, request in peer.receive(self.unfinished):
                if request.values(b":path") == [self.path.encode()]:
                    self.seen.append(request)
                    peer.send(stream, self.reply)
                else:
                    peer.send(stream, Half([*HEADERS, (b"grpc-status", b"12")]))


async def ask(socket, path, data=b"\0\0\0\0\0", metadata=()):
    headers = [(b":method", b"POST"), (b":scheme", b"http"), (b":path", path.encode())]
    headers += [(b":authority", b"localhost"), HEADERS[1], (b"te", b"trailers"), *metadata]
    reader, writer = await asyncio.open_unix_connection(socket)
    with contextlib.closing(writer):
        peer = _Peer(reader, writer, client_side=True)
        peer.send(1, Half(headers, data))
        async with contextlib.aclosing(peer.receive({})) as replies:
            return (await anext(replies))[1]
