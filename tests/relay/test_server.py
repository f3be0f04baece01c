"""What goes in comes out, for known unary methods, known streams and unknown methods alike."""

import asyncio
import random

import grpc
import pytest

from criproxy.core.endpoints import is_live
from criproxy.relay import server
from criproxy.relay.call import CallError, Code, Interceptor
from tests.relay.scripted import EVENTS, PULL, STREAM, UNARY, UNKNOWN, ScriptedRuntime, connect, relay_before
from tests.waiting import until

every_shape = pytest.mark.parametrize("path", [UNARY, STREAM, UNKNOWN], ids=["unary", "stream", "unknown"])
METADATA = (("x-raw-bin", b"\x00\xff"), ("x-trace", "b"), ("x-trace", "a"))
DETAILS = (("grpc-status-details-bin", b"\x08\x05\xfe"), ("x-why", "because"))


@pytest.fixture
async def proxy(proxy, route):
    await proxy.take(route)
    return proxy


async def failure(awaitable):
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        await awaitable
    return caught.value


@every_shape
@pytest.mark.parametrize("size", [0, 1, 20 * 2**20])
async def test_bytes_arrive_unchanged_whatever_they_are(proxy, scripted, path, size):
    body = random.Random(size).randbytes(size)
    assert await proxy.ask(path, body) == [body]
    assert scripted.seen == [path]


@every_shape
async def test_metadata_headers_and_trailers_pass(proxy, scripted, path):
    received = []

    async def script(requests, context):
        received.extend(pair for pair in context.invocation_metadata() if pair[0] != "user-agent")
        await context.send_initial_metadata(METADATA[:2])
        await context.write(b"pong")
        context.set_trailing_metadata(METADATA[1:])

    scripted.script = script
    call = proxy.channel.unary_unary(path)(b"ping", metadata=METADATA)
    assert await call == b"pong"
    assert tuple(received) == METADATA
    assert tuple(await call.initial_metadata()) == METADATA[:2]
    assert tuple(await call.trailing_metadata()) == METADATA[1:]


@every_shape
async def test_every_error_keeps_its_code_text_and_details(proxy, scripted, path):
    text = 'naïve 100% "quoted"\nsecond line ✓'
    # grpcio's client can drop the headers of a stream that ends before its first message.
    headers = METADATA if path == UNARY else ()
    for code in set(grpc.StatusCode) - {grpc.StatusCode.OK}:

        async def script(requests, context, code=code):
            await context.send_initial_metadata(headers)
            await context.abort(code, text, DETAILS)

        scripted.script = script
        error = await failure(proxy.channel.unary_unary(path)(b""))
        assert (error.code(), error.details()) == (code, text)
        assert (tuple(error.initial_metadata()), tuple(error.trailing_metadata())) == (headers, DETAILS)


@every_shape
@pytest.mark.parametrize("length", [0, 500_000])
async def test_the_length_of_an_error_changes_nothing(proxy, scripted, path, length):
    async def script(requests, context):
        await context.abort(grpc.StatusCode.NOT_FOUND, "x" * length)

    scripted.script = script
    error = await failure(proxy.ask(path, metadata=[("x-large", "y" * length)]))
    assert (error.code(), error.details()) == (grpc.StatusCode.NOT_FOUND, "x" * length)


@every_shape
async def test_unimplemented_is_always_exactly_that(proxy, scripted, path):
    scripted.script = None
    codes = {(await failure(proxy.ask(path))).code() for _ in range(300)}
    assert codes == {grpc.StatusCode.UNIMPLEMENTED}


@every_shape
async def test_a_deadline_passes_and_so_does_its_absence(proxy, scripted, path):
    async def script(requests, context):
        await context.write(str(context.time_remaining()).encode())

    scripted.script = script
    assert await proxy.ask(path) == [b"None"]
    assert 3000 < float(*await proxy.ask(path, timeout=3600)) < 3700  # gRPC rounds long ones up


@every_shape
async def test_cancellation_reaches_the_runtime(proxy, scripted, path):
    started, cancelled = asyncio.Event(), asyncio.Event()

    async def script(requests, context):
        started.set()
        try:
            await asyncio.Future()
        finally:
            cancelled.set()

    scripted.script = script
    call = proxy.channel.unary_stream(path)(b"")
    await started.wait()
    call.cancel()
    await cancelled.wait()
    assert proxy.crashes == []


@pytest.mark.parametrize("path", [STREAM, UNKNOWN])
async def test_a_stream_is_passed_on_as_it_comes_and_may_end_in_an_error(proxy, scripted, path):
    step = asyncio.Semaphore(0)

    async def script(requests, context):
        await context.send_initial_metadata(METADATA)
        for message in (b"1", b"", b"3"):
            await step.acquire()
            await context.write(message)
        await context.abort(grpc.StatusCode.ABORTED, "enough", DETAILS)

    scripted.script = script
    call = proxy.channel.unary_stream(path)(b"")
    assert tuple(await call.initial_metadata()) == METADATA
    for expected in (b"1", b"", b"3"):
        step.release()
        assert await call.read() == expected
    error = await failure(call.read())
    assert (error.code(), tuple(error.trailing_metadata())) == (grpc.StatusCode.ABORTED, DETAILS)


@pytest.mark.parametrize("count", [0, 2, 50])
async def test_a_stream_of_requests_is_not_truncated(proxy, count):
    requests = [b"%d" % number for number in range(count)]
    assert [reply async for reply in proxy.channel.stream_stream(UNKNOWN)(iter(requests))] == requests


async def test_a_conversation_passes(proxy):
    call = proxy.channel.stream_stream(UNKNOWN)()
    for word in (b"a", b"b"):
        await call.write(word)
        assert await call.read() == word
    await call.done_writing()
    assert await call.code() is grpc.StatusCode.OK


async def test_five_thousand_calls_at_once_all_succeed(proxy):
    invoke = proxy.channel.unary_unary(UNARY)
    requests = [b"%d" % number for number in range(5000)]
    assert await asyncio.gather(*map(invoke, requests)) == requests


async def test_image_calls_go_to_the_image_endpoint(folder, scripted):
    future = "/runtime.v2.ImageService/Prefetch"
    async with (
        ScriptedRuntime(folder / "images.sock") as images,
        relay_before(scripted.path, folder / "proxy.sock", images.path) as proxy,
    ):
        for path in (UNARY, PULL, UNKNOWN, future):
            await proxy.ask(path)
    assert (scripted.seen, images.seen) == ([UNARY, UNKNOWN], [PULL, future])


async def test_a_frozen_reader_can_be_given_up_on(proxy):
    gave_up = asyncio.Event()

    class Flood(Interceptor):
        name = "flood"

        def wants(self, method):
            return method.path == STREAM

        async def stream(self, call, sink, forward):
            try:
                while True:
                    await asyncio.wait_for(sink.send(b"x" * 2**16), 0.5)
            except TimeoutError:
                gave_up.set()
                raise CallError(Code.RESOURCE_EXHAUSTED, "too slow") from None

    async def read_all():
        async for _ in call:
            pass

    proxy.wire([Flood()])
    call = proxy.channel.unary_stream(STREAM)(b"")
    await gave_up.wait()
    assert await proxy.ask(UNARY) == [b"ping"]
    assert (await failure(read_all())).code() is grpc.StatusCode.RESOURCE_EXHAUSTED


async def test_stopping_waits_for_calls_and_streamed_lists_but_not_for_pulls_and_events(proxy, scripted):
    finish = asyncio.Event()

    async def script(requests, context):
        await finish.wait()
        await context.write(b"done")

    scripted.script = script
    paths = UNARY, STREAM, PULL, EVENTS, UNKNOWN
    call, parts, *open_ended = (asyncio.create_task(proxy.ask(path)) for path in paths)
    await until(lambda: len(scripted.seen) == len(paths))
    stopping = asyncio.create_task(proxy.relay.stop(600))
    for task in open_ended:
        error = await failure(task)
        assert (error.code(), error.details()) == (grpc.StatusCode.UNAVAILABLE, "criproxy is shutting down")
    assert not stopping.done()
    finish.set()
    assert await call == await parts == [b"done"]
    await stopping


async def test_the_relay_listens_on_for_a_slow_call_that_began_during_the_drain(folder, proxy, scripted):
    ends = {b"first": asyncio.Event(), b"second": asyncio.Event()}

    async def script(requests, context):
        if (request := await context.read()) in ends:
            await ends[request].wait()
        await context.write(request)

    scripted.script = script
    (held := folder / "held.sock").hardlink_to(folder / "proxy.sock")
    first = proxy.channel.unary_unary(UNARY)(b"first")
    await until(lambda: scripted.seen)
    stopping = asyncio.create_task(proxy.relay.stop(600))
    second = proxy.channel.unary_unary(UNARY)(b"second")
    await until(lambda: len(scripted.seen) == 2)
    ends[b"first"].set()
    await first
    async with connect(held) as newcomer:
        assert await newcomer.unary_unary(UNARY)(b"ping") == b"ping"
    ends[b"second"].set()
    assert await second == b"second"
    await stopping


async def test_while_a_slow_call_keeps_the_relay_new_ones_are_served(proxy, scripted):
    async def script(requests, context):
        request = await context.read()
        await (asyncio.Future() if request == b"slow" else context.write(request))

    scripted.script = script
    slow = proxy.channel.unary_unary(UNARY)(b"slow")
    await until(lambda: scripted.seen)
    stopping = asyncio.create_task(proxy.relay.stop(600))
    for _ in range(20):
        assert await proxy.ask(UNARY) == [b"ping"]
    await proxy.relay.stop(0)
    assert (await failure(slow)).details() == "criproxy is shutting down"
    await stopping


async def test_a_busy_caller_is_in_a_call_when_it_is_sent_on(folder, proxy, scripted, monkeypatch):
    async def gated(seconds):
        if seconds != server.HOLD_SECONDS:
            return await sleep(seconds)
        holds.append(gate := asyncio.Event())
        await gate.wait()

    sleep, holds = asyncio.sleep, []
    monkeypatch.setattr(server, "HOLD_SECONDS", 123)
    monkeypatch.setattr(server, "LAST_CALLS_SECONDS", 600)
    monkeypatch.setattr(asyncio, "sleep", gated)
    (held := folder / "held.sock").hardlink_to(folder / "proxy.sock")
    assert await proxy.ask(UNARY) == [b"ping"]
    stopping = asyncio.create_task(proxy.relay.stop(600))
    await until(lambda: holds)
    call = proxy.channel.unary_unary(UNARY)(b"last")
    await until(lambda: proxy.relay._callers)
    assert (proxy.channel.get_state(), is_live(held)) == (grpc.ChannelConnectivity.READY, False)
    holds[0].set()
    await proxy.channel.wait_for_state_change(grpc.ChannelConnectivity.READY)
    assert (len(scripted.seen), call.done()) == (1, False)
    holds[1].set()
    assert await call == b"last"
    await stopping


async def test_stopping_does_not_wait_for_a_silent_connection_or_a_frozen_reader(folder, proxy, scripted):
    async def flood(requests, context):
        while True:
            await context.write(bytes(2**20))

    scripted.script = flood
    _, silent = await asyncio.open_unix_connection(folder / "proxy.sock")
    frozen = proxy.channel.unary_stream(EVENTS)(b"")
    await frozen.read()
    await proxy.relay.stop(3600)
    silent.close()
    assert not (folder / "proxy.sock").exists()
