"""What gRPC and HTTP/2 ask of each side: resets, GOAWAY, limits, back-pressure and bad frames."""

import asyncio
import gc
import gzip
import os
import random
import socket
import zlib

import h2.events
import hpack
import ngh2
import pytest
from hyperframe.frame import GoAwayFrame

from criproxy.relay import blocks, http2, wire
from criproxy.relay.call import Interceptor, Reply
from tests.relay.raw import HEADERS, OK, Half, ask, frame, framed, raw_client, request_headers
from tests.relay.scripted import STREAM, UNARY, UNKNOWN
from tests.waiting import until

every_shape = pytest.mark.parametrize("path", [UNARY, STREAM, UNKNOWN], ids=["unary", "stream", "unknown"])
PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(4, 0, 0)
MIB = 2**20


def status(half):
    [code] = half.values(b"grpc-status")
    return int(code)


async def echo(stream):
    await stream.answer(Half(HEADERS, bytes((await stream.finished()).data), OK))


async def hold(stream):
    pass


async def arrived(raw, count=1):
    await until(lambda: len(raw.streams) >= count)
    return raw.streams[count - 1]


@pytest.mark.parametrize("text", [b"exit status 1: ", b"x" * 100_000], ids=["last space", "long"])
async def test_error_text_that_the_library_alone_would_refuse_passes(raw, caller, text):
    """If the first half fails, a newer ngh2 may have made criproxy.relay.blocks needless."""
    fields = [*HEADERS, (b"grpc-status", b"5"), (b"grpc-message", text)]
    alone = ngh2.Connection(ngh2.Role.CLIENT, ngh2.Configuration(max_inbound_header_list_size=MIB))
    alone.initiate_connection()
    alone.send_request(request_headers(UNARY), end_stream=True)
    alone.data_to_send()
    alone.receive_data(frame(4, 0, 0) + header_frames(hpack.Encoder().encode(fields, False), flags=1))
    assert not any(isinstance(event, ngh2.ResponseReceived) for event in alone.events())

    raw.path, raw.reply = UNARY, Half(fields)
    for _ in range(2):  # the second may come from HPACK's table
        assert await caller.ask(UNARY) == Half(fields)
    assert len(raw.peers) == 1


def header_frames(block, flags=0, piece=2**14):
    pieces = [block[at : at + piece] for at in range(0, len(block), piece)]
    return b"".join(
        frame(9 if index else 1, (0 if index else flags) | (4 if index == len(pieces) - 1 else 0), 1, part)
        for index, part in enumerate(pieces)
    )


def test_header_blocks_are_read_however_they_are_cut_and_padded():
    encoder, chance, reader = hpack.Encoder(), random.Random(1), blocks.BlockReader(0)
    for _ in range(300):  # few values, so that equal bytes come to mean other fields as the table moves
        fields = [(":path", "/a"), *((f"k{chance.randrange(2)}", "v" * 900 * chance.randrange(4)),) * 2]
        block = encoder.encode(fields)
        padded = frame(1, 0x2C, 1, b"\3" + bytes(5) + block + bytes(3))
        sent = chance.choice([header_frames(block, piece=chance.randint(1, 500)), padded]) + frame(0, 1, 1)
        found, passed, step = [], b"", chance.choice([1, 7, 2**16])
        for at in range(0, len(sent), step):
            passed += reader.feed(sent[at : at + step])
            found += reader.blocks.values()
        assert [each.metadata for each in found] == [tuple(fields[1:])]
        assert passed.endswith(frame(0, 1, 1))


@every_shape
@pytest.mark.parametrize(("error", "code"), [(0, 13), (2, 13), (7, 14), (8, 1), (11, 8), (12, 7), (99, 13)])
async def test_a_reset_by_the_runtime_becomes_the_code_that_grpc_gives_it(raw, caller, path, error, code):
    raw.script = hold
    call = await caller.call(path)
    (await arrived(raw)).cancel(error)
    assert status(await call.finished()) == code


@every_shape
async def test_a_deadline_ends_both_sides_though_neither_keeps_it(raw, caller, path):
    raw.script = hold
    for timeout in (b"0n", b"20m", b"200m", b"2S", b"20S"):  # until one lasts as far as the runtime
        assert status(await caller.ask(path, metadata=[(b"grpc-timeout", timeout)])) == 4
        if raw.streams:
            break
    await until(lambda: raw.streams[0].reset == 8)


@pytest.mark.parametrize("seconds", [1e-9, 0.1234567, 99.9999999, 100, 120, 1e5, 1e8, 9.3e9, 3.5e11])
def test_a_timeout_fits_eight_digits_and_is_never_shortened(seconds):
    read = wire.Block([wire.timeout_field(seconds)]).timeout_seconds
    assert seconds / (1 + 1e-12) <= read <= seconds * 1.00002 + 1e-6


@pytest.mark.parametrize(
    ("reply", "code"),
    [
        (Half([(b":status", b"404")]), 12),
        (Half([(b":status", b"503")], b"<html>"), 14),
        (Half([(b":status", b"200"), (b"content-type", b"text/html")], b"<html>"), 2),
        (Half(HEADERS, framed(b"no trailers")), 13),
        (Half(HEADERS, framed(b""), [(b"x", b"no status")]), 2),
        (Half(HEADERS, framed(b"cut")[:-1], OK), 13),
        (Half(HEADERS, framed(b"one") + framed(b"two"), OK), 13),
        (Half(HEADERS + OK), 13),
    ],
)
async def test_a_reply_that_is_no_grpc_is_never_a_success(raw, caller, reply, code):
    raw.path, raw.reply = UNARY, reply
    answer = await caller.ask(UNARY)
    assert (status(answer), answer.data) == (code, b"")


async def test_a_request_that_is_no_grpc_never_reaches_the_runtime(raw, caller):
    for data in (b"", framed(b"cut")[:-1]):
        assert status(await caller.ask(UNARY, data)) == 13
    for timeout in (b"", b"5", b"-1S", b"123456789S", b"1s"):
        assert status(await caller.ask(UNARY, metadata=[(b"grpc-timeout", timeout)])) == 13
    for change, http in (({b"content-type": b"text/plain"}, b"415"), ({b":method": b"GET"}, b"405")):
        call = caller.open(list((dict(request_headers(UNARY)) | change).items()), end=True)
        assert (await call.finished()).values(b":status") == [http]
    assert raw.streams == []


@pytest.mark.parametrize("ending", ["cancelled", "cut", "hung up"])
async def test_a_broken_stream_of_requests_does_not_look_complete(raw, caller, ending):
    raw.script = hold
    call = caller.open(request_headers(UNKNOWN))
    await call.send_data(framed(b"part"))
    served = await arrived(raw)
    await until(lambda: served.got.data)
    if ending == "cut":
        await call.send_data(framed(b"rest")[:-1], end=True)
    else:
        call.cancel() if ending == "cancelled" else caller.writer.close()
    await served.finished()
    assert (served.has_ended, served.reset, served.got.data) == (False, 8, framed(b"part"))


async def test_an_answer_may_come_before_the_requests_end(raw, caller):
    raw.script = lambda stream: stream.answer(Half([*HEADERS, (b"grpc-status", b"12")]))
    call = caller.open(request_headers(UNKNOWN))
    assert status(await call.finished()) == 12
    await call.send_data(framed(bytes(3 * MIB)), end=True)  # it is read and dropped
    await until(lambda: raw.streams[0].reset == 8)


async def test_after_a_goaway_accepted_calls_finish_and_new_ones_get_a_new_connection(raw, caller):
    raw.script = hold
    accepted, refused = await caller.call(UNARY, framed(b"a")), await caller.call(UNARY, framed(b"b"))
    await arrived(raw, 2)
    old, served = raw.peers[0], raw.streams[0]
    old.writer.write(GoAwayFrame(0, last_stream_id=served.number).serialize())
    assert status(await refused.finished()) == 14
    raw.script = echo
    assert (await caller.ask(UNARY, framed(b"c"))).data == framed(b"c")
    await echo(served)
    assert (await accepted.finished()).data == framed(b"a")
    await until(lambda: old.is_lost)
    assert [len(peer.streams) for peer in raw.peers] == [2, 1]


async def test_at_the_end_of_the_stream_ids_calls_move_to_a_new_connection(raw, caller, monkeypatch):
    monkeypatch.setattr(http2, "LAST_STREAM_ID", 5)
    raw.script = hold
    long = await caller.call(STREAM)
    served = await arrived(raw)
    raw.script = echo
    requests = [framed(b"%d" % number) for number in range(30)]
    answers = await asyncio.gather(*(caller.ask(UNARY, request) for request in requests))
    assert [answer.data for answer in answers] == requests
    await echo(served)
    assert status(await long.finished()) == 0
    assert max(stream.number for stream in raw.streams) == 5
    await until(lambda: sum(not peer.is_lost for peer in raw.peers) <= 1)


@pytest.mark.parametrize("raw", [{"max_calls": 2}], indirect=True)
async def test_calls_beyond_the_runtimes_limit_wait_and_can_be_given_up(raw, caller):
    """h2 would end the connection over a stream too many."""
    raw.script = hold
    calls = [await caller.call(UNARY, framed(b"%d" % number)) for number in range(6)]
    await arrived(raw, 2)
    calls.pop(2).cancel()
    assert status(await caller.ask(UNARY, metadata=[(b"grpc-timeout", b"50m")])) == 4
    raw.script = echo
    for served in raw.streams[:]:
        await echo(served)
    expected = [framed(b"%d" % number) for number in (0, 1, 3, 4, 5)]
    assert [(await call.finished()).data for call in calls] == expected
    assert ([stream.got.data for stream in raw.streams], len(raw.peers)) == (expected, 1)


def streams_alive():
    """This test's, since an exception that pytest keeps can hold another's."""
    gc.collect()
    loop = asyncio.get_running_loop()
    return sum(type(each) is http2.Stream and each.connection.loop is loop for each in gc.get_objects())


async def test_thousands_of_cancellations_cost_nobody_the_connection_and_leave_nothing(raw, caller):
    raw.script = hold
    for _ in range(3000):
        (await caller.call(UNARY)).cancel()
    last = await caller.call(UNARY)
    await until(streams_alive)
    last.cancel()
    raw.script = echo
    assert status(await caller.ask(UNARY)) == 0
    await until(lambda: not streams_alive())


async def test_a_caller_that_vanishes_just_as_its_answers_come_harms_nobody(folder, raw, raw_proxy, caller):
    raw.script = hold
    async with raw_client(folder / "proxy.sock") as leaving:
        for _ in range(5):
            await leaving.call(UNARY)
        await (await arrived(raw, 5)).finished()
        leaving.writer.transport.pause_reading()
        with socket.socket(fileno=os.dup(leaving.writer.get_extra_info("socket").fileno())) as same:
            same.shutdown(socket.SHUT_RD)  # so that a write is the first to notice
        for served in raw.streams:
            await echo(served)
        raw.script = echo
        assert status(await caller.ask(UNARY)) == 0


async def settled(measure, other_call):
    """The value of `measure` once many other calls have passed without its changing."""
    while True:
        before = measure()
        for _ in range(20):
            assert status(await other_call()) == 0
        if measure() == before > 0:
            return before


@pytest.mark.parametrize("frozen", ["stream", "socket"])
async def test_a_slow_reader_holds_back_its_sender_and_nobody_else(folder, raw, raw_proxy, frozen):
    flood = b"".join(framed(bytes([number]) * 50_000) for number in range(250))

    async def script(stream):
        is_flood = stream.got.values(b":path") == [STREAM.encode()]
        await (stream.answer(Half(HEADERS, flood, OK)) if is_flood else echo(stream))

    raw.script = script
    listen = folder / "proxy.sock"
    async with raw_client(listen, window=2**30 if frozen == "socket" else 2**16) as reader:
        call = await reader.call(STREAM)
        call.stall() if frozen == "stream" else reader.writer.transport.pause_reading()
        served = await arrived(raw)
        other_call = (lambda: reader.ask(UNARY)) if frozen == "stream" else (lambda: ask(listen, UNARY))
        assert await settled(lambda: served.sent_bytes, other_call) < 3 * MIB
        call.resume() if frozen == "stream" else reader.writer.transport.resume_reading()
        assert await call.finished() == Half(HEADERS, flood, OK)
    assert len(raw.peers) == 1


async def test_a_runtime_that_reads_slowly_holds_back_the_caller(raw, caller):
    raw.script = hold
    call, flood = caller.open(request_headers(UNKNOWN)), framed(bytes(50_000)) * 250
    served = await arrived(raw)
    served.stall()
    raw.script = echo
    sending = asyncio.create_task(call.send_data(flood, end=True))
    assert await settled(lambda: call.sent_bytes, lambda: caller.ask(UNARY)) < 3 * MIB
    served.resume()
    await sending
    assert (await served.finished()).data == flood


async def test_what_a_cancelled_stream_left_unread_is_credited_to_the_connection(
    raw, folder, raw_proxy, monkeypatch
):
    monkeypatch.setattr(http2, "_LARGEST", 3 * MIB)  # the connection's window
    raw.script = lambda stream: stream.answer(Half(HEADERS, framed(bytes(50_000)) * 100, OK))
    async with raw_client(folder / "proxy.sock") as caller:
        for count in range(1, 9):
            call = await caller.call(STREAM)
            call.stall()
            served = await arrived(raw, count)
            await until(lambda served=served: served.sent_bytes >= MIB)
            call.cancel()


@pytest.mark.parametrize("side", ["caller", "runtime"])
async def test_only_the_ping_that_sizes_windows_is_answered_late(raw, caller, side, monkeypatch):
    def answers():
        return [each.ping_data for each in peer.events if isinstance(each, h2.events.PingAckReceived)]

    def later(self):
        timers.append(self)

    timers, answer, probe = [], http2.Connection._answer_probe, bytes([2, 4, 16, 16, 9, 14, 7, 7])
    monkeypatch.setattr(http2, "PROBE_SECONDS", 0)
    monkeypatch.setattr(http2.Connection, "_answer_probe", later)
    raw.script = echo
    await caller.ask(UNARY)
    peer = caller if side == "caller" else raw.peers[0]
    for turn in range(2):
        peer.h2.ping(probe)
        peer.h2.ping(b"is alive")
        peer.flush()
        await until(lambda: timers and answers()[-1:] == [b"is alive"])
        assert (await caller.ask(UNARY, framed(bytes(MIB)))).data == framed(bytes(MIB))
        assert answers().count(probe) == turn
        answer(timers.pop())
        await until(lambda: answers()[-1] == probe)
    assert answers() == [b"is alive", probe] * 2


BAD_FRAMES = {
    "data on stream 0": frame(0, 0, 0, b"x"),
    "headers on stream 0": frame(1, 4, 0, b"\x84"),
    "too long": b"\xff\xff\xff\0\0\0\0\0\1",
    "short ping": frame(6, 0, 0, b"x"),
    "short settings": frame(4, 0, 0, b"x"),
    "unknown index": frame(1, 4, 1, b"\xff\x7f"),
    "cut literal": frame(1, 4, 1, b"\x00\x05a"),
    "bad huffman": frame(1, 4, 1, b"\x00\x81\xff\x00"),
    "large table": frame(1, 4, 1, b"\x3f\xff\xff\x7f"),
    "padding": frame(1, 0xC, 1, b"\x09"),
    "no padding": frame(1, 0xC, 1),
    "interrupted": frame(1, 0, 1, b"\x84") + frame(6, 0, 0, bytes(8)),
    "stray continuation": frame(9, 4, 1, b"\x84"),
    "endless headers": frame(1, 0, 1) + frame(9, 0, 1, bytes(2**14)) * 1025,
    "window overflow": frame(8, 0, 0, b"\x7f\xff\xff\xff"),
}


async def test_a_callers_malformed_frame_ends_its_own_connection_and_no_other(folder, raw, caller):
    raw.script = hold
    bystander = await caller.call(UNARY)
    served = await arrived(raw)
    for sent in (b"GET / HTTP/1.1\r\n\r\n", *(PREFACE + bad for bad in BAD_FRAMES.values())):
        reader, writer = await asyncio.open_unix_connection(folder / "proxy.sock")
        writer.write(sent)
        await asyncio.gather(reader.read(), return_exceptions=True)  # to its end
        writer.close()
    await echo(served)
    assert status(await bystander.finished()) == 0


@pytest.mark.parametrize("bad", BAD_FRAMES.values(), ids=BAD_FRAMES)
async def test_the_runtimes_malformed_frame_fails_its_calls_and_the_next_one_works(raw, caller, bad):
    raw.script = hold
    call = await caller.call(UNARY)
    await (await arrived(raw)).finished()
    raw.peers[0].writer.write(bad)
    assert status(await call.finished()) == 14
    raw.script = echo
    assert status(await caller.ask(UNARY)) == 0


async def test_damaged_conversations_raise_nothing(folder, raw, caller):
    chance, raw.script = random.Random(7), echo
    block = hpack.Encoder().encode(request_headers(UNARY, [(b"grpc-timeout", b"9S")]))
    frames = [frame(1, 4, 1, block), frame(0, 0, 1, framed(b"ping")), frame(0, 1, 1), frame(1, 5, 1)]
    frames += [
        frame(1, 5, 3, block),
        frame(3, 0, 1, bytes(4)),
        frame(7, 0, 0, bytes(8)),
        frame(1, 4, 5, b"\x88"),
    ]
    for _ in range(400):
        sent = bytearray(b"".join([frames[0], *chance.choices(frames, k=4)]))
        for _ in range(chance.randrange(3)):
            sent[chance.randrange(len(sent))] = chance.randrange(256)
        _, writer = await asyncio.open_unix_connection(folder / "proxy.sock")
        writer.write(PREFACE + sent)
        assert status(await caller.ask(UNARY)) == 0
        writer.close()


class Shout(Interceptor):
    name = "shout"

    def __init__(self):
        self.read = []

    def wants(self, method):
        return True

    async def unary(self, call, forward):
        reply = await forward(call)
        self.read += call.request, reply.body
        return Reply(reply.body.upper(), reply.headers, reply.trailers)


@pytest.mark.parametrize(("name", "compress"), [(b"gzip", gzip.compress), (b"deflate", zlib.compress)])
async def test_a_feature_reads_a_compressed_message_and_may_change_it(raw, raw_proxy, caller, name, compress):
    raw_proxy.wire([shout := Shout()])
    request, encoding = framed(compress(b"ping"), True), [(b"grpc-encoding", name)]
    raw.path, raw.reply = UNARY, Half(HEADERS + encoding, framed(compress(b"pong"), True), OK)
    assert (await caller.ask(UNARY, request, encoding)).data == framed(b"PONG")
    assert (shout.read, raw.seen[0].data) == ([b"ping", b"pong"], request)


async def test_a_compressed_message_that_cannot_be_read_passes_unread(raw, raw_proxy, caller, monkeypatch):
    monkeypatch.setattr(wire, "MAX_INFLATED_BYTES", 1000)
    raw_proxy.wire([shout := Shout()])
    raw.path = UNARY
    for name, body in ((b"zstd", b"abc"), (b"gzip", b"abc"), (b"gzip", gzip.compress(bytes(2000)))):
        assert status(await caller.ask(UNARY, framed(body, True), [(b"grpc-encoding", name)])) == 0
        assert raw.seen[-1].data == shout.read[-2] == framed(body, True)
