from contextlib import closing

import pytest

from criproxy.kube import http
from criproxy.kube.http import Pool
from tests.waiting import until


@pytest.fixture
async def pool(server):
    with closing(Pool(server.url, None, None)) as pool:
        yield pool


async def post(pool, read=True):
    async with pool.request("POST", "/x", {}, b"{}") as answer:
        while read and await answer.read():
            pass
    return answer


async def test_a_connection_is_reused_only_after_a_whole_answer(pool, server):
    for read in (True, False, True):
        await post(pool, read)
    first, second, third = [request.port for request in server.requests]
    assert first == second != third


async def test_an_idle_connection_is_closed(pool, monkeypatch):
    monkeypatch.setattr(http, "IDLE_SECONDS", 0.01)
    connection = await post(pool)
    await until(lambda: not connection.is_open)
    assert (await post(pool)).status == 200


async def test_a_connection_that_the_server_closed_is_not_reused(pool, server, monkeypatch):
    monkeypatch.setattr(server.RequestHandlerClass, "timeout", 0.5)
    connection = await post(pool)
    await until(lambda: not connection.is_open)
    assert (await post(pool)).status == 200
