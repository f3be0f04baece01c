"""The runtime is absent, restarts or turns a connection away."""

import asyncio
import contextlib
import socket
import time

import grpc
import h2.config
import h2.connection
import h2.events
import pytest

from criproxy.cri.client import LookupFailed, RuntimeClient
from criproxy.cri.methods import METHODS
from criproxy.relay import http2, upstream
from criproxy.relay.call import Call, CallError, Code
from criproxy.relay.upstream import Upstream
from tests.relay.scripted import STREAM, UNARY, ScriptedRuntime, relay_before
from tests.waiting import until


async def code_of(proxy, path=UNARY):
    try:
        await proxy.ask(path)
    except grpc.aio.AioRpcError as error:
        return error.code()
    return grpc.StatusCode.OK


async def until_served(proxy):
    while (code := await code_of(proxy)) is not grpc.StatusCode.OK:
        assert code is grpc.StatusCode.UNAVAILABLE
        await asyncio.sleep(0.01)


async def test_calls_fail_without_the_runtime_and_work_once_it_is_there(folder):
    async with relay_before(folder / "late.sock", folder / "proxy.sock") as proxy:
        assert await code_of(proxy) is await code_of(proxy, STREAM) is grpc.StatusCode.UNAVAILABLE
        async with ScriptedRuntime(folder / "late.sock") as runtime:
            await until_served(proxy)
            assert runtime.seen == [UNARY]


async def test_a_call_cut_by_a_restart_is_not_replayed(proxy, scripted):
    working, scripted.script = scripted.script, hang
    call = asyncio.create_task(code_of(proxy, STREAM))
    await until(lambda: scripted.seen)
    await scripted.stop()
    scripted.script = working
    await scripted.start()
    assert await call is grpc.StatusCode.UNAVAILABLE
    await until_served(proxy)
    assert scripted.seen == [STREAM, UNARY]


async def hang(requests, context):
    await asyncio.Future()


async def test_each_call_tries_to_connect_so_the_runtimes_return_is_noticed_at_once(folder):
    attempts = []

    def hang_up(reader, writer):
        attempts.append(writer.close())

    async with (
        await asyncio.start_unix_server(hang_up, folder / "rude.sock"),
        relay_before(folder / "rude.sock", folder / "proxy.sock") as proxy,
    ):
        assert {await code_of(proxy) for _ in range(20)} == {grpc.StatusCode.UNAVAILABLE}
    assert len(attempts) == 20


async def test_a_runtime_that_says_nothing_is_given_up_on(folder, monkeypatch):
    with socket.socket(socket.AF_UNIX) as frozen:
        frozen.bind(str(folder / "frozen.sock"))
        frozen.listen()
        runtime = Upstream(folder / "frozen.sock")
        with pytest.raises(LookupFailed, match="DeadlineExceeded"):
            await RuntimeClient(runtime, runtime).version(0.01)
        assert runtime.connected() is None
        await runtime.close()

        monkeypatch.setattr(upstream, "CONNECT_SECONDS", 0.01)
        runtime = Upstream(folder / "frozen.sock")
        with pytest.raises(LookupFailed, match=r"Unavailable: .*frozen.sock: it doesn't answer"):
            await RuntimeClient(runtime, runtime).version(60)
        assert runtime.connected() is False
        await runtime.close()


@contextlib.asynccontextmanager
async def going_away(path):
    """An HTTP/2 server that answers each request with a GOAWAY which claims not to have seen it."""
    requests = []

    async def serve(reader, writer):
        connection = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False))
        connection.initiate_connection()
        with contextlib.closing(writer):
            writer.write(connection.data_to_send())
            while data := await reader.read(65536):
                events = connection.receive_data(data)
                arrived = [dict(e.headers) for e in events if isinstance(e, h2.events.RequestReceived)]
                requests.extend(arrived)
                if arrived:
                    connection.close_connection(last_stream_id=0)
                writer.write(connection.data_to_send())
                if arrived:
                    await reader.read()

    async with await asyncio.start_unix_server(serve, path):
        yield requests


@pytest.mark.parametrize("path", [UNARY, STREAM])
async def test_a_call_is_not_replayed_after_a_goaway(folder, path):
    async with (
        going_away(folder / "h2.sock") as requests,
        relay_before(folder / "h2.sock", folder / "proxy.sock") as proxy,
    ):
        assert await code_of(proxy, path) is grpc.StatusCode.UNAVAILABLE
    assert [(request[b":path"], request[b":authority"]) for request in requests] == [
        (path.encode(), b"localhost")
    ]


async def test_calls_that_time_out_before_a_frozen_runtime_are_not_kept(folder):
    def answer(stream):
        stream.ignore_rest()
        stream.send_headers([(b":status", b"200"), (b"grpc-status", b"5")], end=True)

    async def ask(seconds):
        with pytest.raises(CallError) as caught:
            await client.unary(Call(METHODS["Version"], bytes(2**19), (), time.monotonic() + seconds))
        return caught.value.code

    runtime, client = http2.Connection(answer), Upstream(folder / "frozen.sock")
    async with await runtime.loop.create_unix_server(lambda: runtime, str(client.path)):
        await until(client.connected)
        runtime._transport.pause_reading()
        connection = client._connection
        while connection.writable.is_set():
            assert await ask(0.01) is Code.DEADLINE_EXCEEDED
        next_stream = connection.session.next_stream_id
        patient = asyncio.create_task(ask(60))
        assert {await ask(0.01) for _ in range(5)} == {Code.DEADLINE_EXCEEDED}
        assert connection.session.next_stream_id == next_stream
        runtime._transport.resume_reading()
        assert await patient is Code.NOT_FOUND
        await client.close()
        runtime.close()
