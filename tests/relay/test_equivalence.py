"""Random calls, played all at once, end the same way through the relay as with no relay."""

import asyncio
import gzip
import random
from dataclasses import dataclass
from urllib.parse import quote

import pytest

from tests.relay.raw import HEADERS, Half, framed, raw_client, request_headers
from tests.relay.scripted import STREAM, UNARY, UNKNOWN

CALLS = 60
#: What a gRPC client makes of a reset.
RESET_CODES = {0: b"13", 1: b"13", 2: b"13", 7: b"14", 8: b"1", 11: b"8", 12: b"7"}
ODD = [
    (b"user-agent", b"grpc-go/1.72.1"),
    (b"x-trace", b"a"),
    (b"x-trace", b" spaces "),
    (b"x-empty", b""),
    (b"x-text", "café\t100%".encode()),
    (b"x-raw", b"\x01\xff\x7f"),
    (b"x!odd$key", b"1"),
    (b"x-padded-bin", b"AP8="),
    (b"x-joined-bin", b"AP8,AP8"),
    (b"x-broken-bin", b"*"),
    (b"grpc-accept-encoding", b"gzip,zstd"),
    (b"x-long", b"y" * 20_000),
]
TEXTS = [b"plain", quote("naïve 100%\n").encode(), b"output: ", b"%ff%", b"\xe9", b"e" * 70_000]


@dataclass
class Side:
    metadata: list
    messages: list
    piece_bytes: int
    #: How long it reads nothing at first.
    stall_seconds: float

    async def send(self, stream):
        for message in self.messages:
            await stream.send_data(message, piece=self.piece_bytes if len(message) < 2000 else 2**14)

    def stall(self, stream):
        stream.stall()
        asyncio.get_running_loop().call_later(self.stall_seconds, stream.resume)


@dataclass
class Play:
    path: str
    caller: Side
    runtime: Side
    #: `status`, `trailers-only`, `reset` by the runtime, or `cancel` by the caller.
    ending: str
    status: list
    error: int
    half_closes: bool


def random_side(chance, count):
    encoding = chance.choice([None, None, None, b"gzip", b"zstd"])
    metadata = [
        *chance.sample(ODD, chance.randrange(4)),
        *([(b"grpc-encoding", encoding)] if encoding else []),
    ]
    messages = []
    for _ in range(count):
        size = chance.choices([0, 1, 300, 2**14 - 5, 2**16 - 6, 200_000, 1_200_000], [9, 9, 30, 5, 5, 3, 1])[
            0
        ]
        body, is_compressed = chance.randbytes(size), bool(encoding) and chance.random() < 0.7
        messages.append(framed(gzip.compress(body, 1) if is_compressed else body, is_compressed))
    return Side(metadata, messages, chance.choice([3, 100, 2**14]), chance.choice([0, 0, 0.01, 0.1]))


def random_play(chance):
    path = chance.choice([UNARY, STREAM, UNKNOWN])
    ending = chance.choices(["status", "trailers-only", "reset", "cancel"], [5, 1, 1, 1])[0]
    is_success = ending == "status" if path == UNARY else True
    code = 0 if is_success and chance.random() < 0.6 else chance.choice([*range(1, 18), 99, 2**31 - 1])
    status = [(b"grpc-status", b"%d" % code)]
    if chance.random() < (0.8 if code else 0.1):
        status.append((b"grpc-message", chance.choice(TEXTS)))
    status += chance.sample(ODD, chance.randrange(3))
    replies = chance.randrange(6) if path != UNARY else int(ending == "status" and code == 0)
    requests = chance.randrange(4) if path == UNKNOWN else 1
    half_closes = path != UNKNOWN or ending == "status" or chance.random() < 0.5
    sides = random_side(chance, requests), random_side(chance, replies)
    return Play(path, *sides, ending, status, chance.choice([*RESET_CODES]), half_closes)


async def serve(play, stream):
    """What the runtime saw."""
    play.runtime.stall(stream)
    size = sum(map(len, play.caller.messages))
    await stream.peer.until(lambda: stream.has_ended if play.half_closes else len(stream.got.data) == size)
    if play.ending == "trailers-only":
        stream.send_headers(HEADERS + play.status, end=True)
    else:
        stream.send_headers(HEADERS + play.runtime.metadata)
        await play.runtime.send(stream)
    if play.ending == "status":
        stream.send_headers(play.status, end=True)
    elif play.ending == "reset":
        stream.cancel(play.error)
    elif play.ending == "cancel":
        await stream.peer.until(lambda: stream.reset is not None)
    return in_order(stream.got), stream.has_ended, play.ending == "cancel" and stream.reset


async def call(play, number, peer, has_arrived):
    """What the caller saw, as a gRPC client would tell it."""
    stream = peer.open(request_headers(play.path, [(b"play", b"%d" % number), *play.caller.metadata]))
    play.caller.stall(stream)
    await play.caller.send(stream)
    await stream.send_data(b"", end=play.half_closes)
    if play.ending == "cancel":
        served, size = await has_arrived, sum(map(len, play.runtime.messages))
        if play.path == UNARY:
            await served.finished()
        else:
            await peer.until(lambda: stream.got.headers and len(stream.got.data) == size)
        stream.cancel()
        return stream.got.data
    got = await stream.finished()
    if play.ending == "reset":
        return got.data, got.values(b"grpc-status") or [RESET_CODES[stream.reset]]
    return in_order(got)


def in_order(half):
    """Only the order among the values of one key means anything."""
    headers, trailers = (
        sorted(fields, key=lambda field: field[0]) for fields in (half.headers, half.trailers)
    )
    return Half(headers, bytes(half.data), trailers)


async def outcomes(plays, raw, socket):
    arrivals, served = [[asyncio.Future() for _ in plays] for _ in range(2)]

    async def script(stream):
        number = int(*stream.got.values(b"play"))
        arrivals[number].set_result(stream)
        served[number].set_result(await serve(plays[number], stream))

    raw.script = script
    async with raw_client(socket) as one, raw_client(socket, window=2**22) as other:
        calls = [call(play, n, (one, other)[n % 2], arrivals[n]) for n, play in enumerate(plays)]
        return list(zip(await asyncio.gather(*calls), await asyncio.gather(*served), strict=True))


@pytest.mark.parametrize("seed", range(6))
async def test_the_relay_changes_no_outcome(folder, raw, raw_proxy, seed):
    chance = random.Random(seed)
    plays = [random_play(chance) for _ in range(CALLS)]
    raw.options["window"] = chance.choice([2**16, 2**22])
    direct = await outcomes(plays, raw, folder / "raw.sock")
    raw.options["max_calls"] = chance.choice([3, 1000])
    relayed = await outcomes(plays, raw, folder / "proxy.sock")
    assert [number for number in range(CALLS) if direct[number] != relayed[number]] == []
    assert len(raw.peers) == 3, "the relay needed only one connection"
