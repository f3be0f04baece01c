"""The subscribers of the fan-out benchmark, in a process of their own and with a connection each.

A grpcio client in Python costs about as much for each message as the daemon does. On a small machine a
hundred of them take the CPU that is being measured, which a kubelet in Go would not. So there is also a lean
kind, which speaks just enough HTTP/2 to read one stream.
"""

import asyncio
import gc
import json
import struct
import sys
import time
from array import array
from collections.abc import Callable

import grpc
import uvloop

from benchmarks.events_rig import percentile
from criproxy.cri.methods import METHODS
from criproxy.cri.v1 import cri_pb2 as cri
from criproxy.relay.options import CHANNEL_OPTIONS

PATH = METHODS["GetContainerEvents"].path
_DATA, _HEADERS, _SETTINGS, _PING, _WINDOW_UPDATE = 0, 1, 4, 6, 8
_END_STREAM = _ACK = 1
_END_HEADERS = _INITIAL_WINDOW_SIZE = 4
_WINDOW_BYTES = 2**31 - 2**16  # more than a run sends, so it is never topped up


def _frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    return len(payload).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + payload


class LeanReader(asyncio.Protocol):
    def __init__(self, on_message: Callable[[bytes], None]) -> None:
        self.live = asyncio.Event()
        self._on_message = on_message
        self._frames = self._messages = b""

    def connection_made(self, transport: asyncio.Transport) -> None:
        self._send = transport.write
        headers = {":method": "POST", ":scheme": "http", ":path": PATH, ":authority": "localhost"}
        headers |= {"content-type": "application/grpc", "te": "trailers"}
        block = "".join(f"\0{len(name):c}{name}{len(value):c}{value}" for name, value in headers.items())
        self._send(
            b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
            + _frame(_SETTINGS, 0, 0, struct.pack(">HI", _INITIAL_WINDOW_SIZE, _WINDOW_BYTES))
            + _frame(_WINDOW_UPDATE, 0, 0, _WINDOW_BYTES.to_bytes(4))
            + _frame(_HEADERS, _END_HEADERS, 1, block.encode())
            + _frame(_DATA, _END_STREAM, 1, bytes(5))
        )

    def data_received(self, data: bytes) -> None:
        frames, at = self._frames + data, 0
        while (end := at + 9 + int.from_bytes(frames[at : at + 3])) <= len(frames):
            kind, flags, payload = frames[at + 3], frames[at + 4], frames[at + 9 : end]
            if kind == _DATA:
                self._take(payload)
            elif kind == _HEADERS:
                self.live.set()
            elif kind in (_SETTINGS, _PING) and not flags & _ACK:
                self._send(_frame(kind, _ACK, 0, payload if kind == _PING else b""))
            at = end
        self._frames = frames[at:]

    def _take(self, payload: bytes) -> None:
        messages = self._messages + payload
        while (end := 5 + int.from_bytes(messages[1:5])) <= len(messages):
            self._on_message(messages[5:end])
            messages = messages[end:]
        self._messages = messages


class Tally:
    def __init__(self, expected: int) -> None:
        self.delays_ms = array("d")
        self.disordered = 0
        self.complete = asyncio.Event()
        self._expected = expected

    def counter(self) -> Callable[[bytes], None]:
        """For one subscriber. The runtime's stamps only grow, so a repeat counts as disorder too."""
        last_ns = 0

        def count(body: bytes) -> None:
            nonlocal last_ns
            stamp_ns = cri.ContainerEventResponse.FromString(body).created_at
            self.delays_ms.append((time.time_ns() - stamp_ns) / 1e6)
            self.disordered += stamp_ns <= last_ns
            last_ns = stamp_ns
            if len(self.delays_ms) == self._expected:
                self.complete.set()

        return count


async def main(path: str, kind: str, subscribers: int, events: int, seconds: float) -> None:
    tally, keep = Tally(subscribers * events), []

    async def grpcio_call() -> grpc.aio.UnaryStreamCall:
        keep.append(channel := grpc.aio.insecure_channel(f"unix://{path}", CHANNEL_OPTIONS))
        keep.append(call := channel.unary_stream(PATH)(b""))
        await call.initial_metadata()
        return call

    async def read(call: grpc.aio.UnaryStreamCall, count: Callable[[bytes], None]) -> None:
        async for body in call:
            count(body)

    await grpcio_call()  # the frozen one
    for _ in range(subscribers):
        if kind == "grpcio":
            keep.append(asyncio.create_task(read(await grpcio_call(), tally.counter())))
        else:
            connect = asyncio.get_running_loop().create_unix_connection
            _, reader = await connect(lambda: LeanReader(tally.counter()), path)
            await reader.live.wait()
    gc.freeze()
    print("live", flush=True)
    await asyncio.wait([asyncio.create_task(tally.complete.wait())], timeout=seconds)
    delays = [percentile(tally.delays_ms, share) for share in (0.5, 0.99, 1)]
    print(json.dumps([len(tally.delays_ms), tally.disordered, delays]), flush=True)


if __name__ == "__main__":
    uvloop.run(main(*json.loads(sys.argv[1])))
