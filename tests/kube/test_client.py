import asyncio
import select
import socket
import time
from contextlib import aclosing, suppress

import pytest
import uvloop

from criproxy.kube import client
from criproxy.kube.api import ApiError, Collection
from criproxy.kube.client import HttpApi
from criproxy.kube.credentials import load_credentials
from tests.kube.apiserver import write_kubeconfig

PODS = Collection("/api/v1/pods", "spec.nodeName=n1", bytes)


def connect(folder, *settings):
    return aclosing(HttpApi(load_credentials(write_kubeconfig(folder / "k", *settings))))


async def test_a_connection_is_reused(folder, server):
    async with connect(folder, server.url) as api:
        for _ in range(2):
            await api.create("/x", {})
    assert len({request.port for request in server.requests}) == 1


async def test_no_request_comes_before_the_time_that_the_server_named(folder, server):
    heard_at = []

    def answer(request):
        heard_at.append(time.monotonic())
        return None if heard_at[1:] else (429, {"message": "busy"}, [("Retry-After", "1")])

    server.answer = answer
    async with connect(folder, server.url) as api:
        with pytest.raises(ApiError, match="429 busy"):
            await api.create("/x", {})
        await api.fetch(PODS, None)
    assert heard_at[1] - heard_at[0] >= 1


async def test_a_watch_that_outlasts_the_time_that_it_asked_for_is_dead(folder, server, monkeypatch):
    assert max(client.WATCH_SECONDS) + client.LATE_SECONDS <= 30
    monkeypatch.setattr(client, "WATCH_SECONDS", (0, 0))
    monkeypatch.setattr(client, "LATE_SECONDS", 0.1)
    async with connect(folder, server.url) as api:
        with pytest.raises(ApiError, match="didn't answer in time"):
            async for _ in api.watch(PODS, "0"):
                pass


async def test_a_server_that_is_down_is_named_with_the_cause(folder, server):
    server.__exit__()
    async with connect(folder, server.url) as api:
        with pytest.raises(ApiError, match=f"can't reach {server.url}: Connection refused"):
            await api.get("/x")


@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize("turns", range(12))
def test_a_reset_at_any_moment_is_an_outage_and_no_bug(folder, scheme, turns):
    async def reset(listener):
        while not select.select([listener], [], [], 0)[0]:
            await asyncio.sleep(0)
        for _ in range(turns):
            await asyncio.sleep(0)
        listener.close()

    async def scenario():
        with socket.create_server(("127.0.0.1", 0)) as listener:
            async with connect(folder, f"{scheme}://127.0.0.1:{listener.getsockname()[1]}") as api:
                with pytest.raises(ApiError, match=r"can't reach|broke off|TLS with"):
                    await asyncio.gather(api.get("/x"), reset(listener))

    uvloop.run(scenario())  # the daemon's loop


async def test_a_bug_while_sending_is_no_outage(folder, server, monkeypatch):
    async with connect(folder, server.url) as api:
        monkeypatch.setattr(api._http, "send", lambda *_, **__: api.misspelt)
        with pytest.raises(AttributeError, match="misspelt"):
            await api.get("/x")


async def test_the_way_leads_through_the_proxy_url_to_the_tls_server_name(folder, tls_server):
    heads = []

    async def copy(reader, writer):
        with suppress(OSError):
            while data := await reader.read(2**16):
                writer.write(data)
        writer.close()

    async def tunnel(reader, writer):
        heads.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", tls_server.server_port)
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    async with await asyncio.start_server(tunnel, "127.0.0.1") as proxy:
        cluster = {
            "proxy-url": f"http://me:pass@127.0.0.1:{proxy.sockets[0].getsockname()[1]}",
            "certificate-authority": "pki/ca.crt",
            "tls-server-name": "127.0.0.1",
        }
        async with connect(folder, "https://api.invalid:6443", cluster, {"token": "t"}) as api:
            await api.create("/x", {})
    (head,) = heads
    assert head.startswith(b"CONNECT api.invalid:6443 ")
    assert (b"Basic bWU6cGFzcw==" in head, b"Bearer" in head) == (True, False)
    assert tls_server.requests[-1].authorization == "Bearer t"
