import asyncio

from criproxy.relay import memory
from tests.relay.scripted import UNARY
from tests.waiting import until


async def test_large_messages_are_followed_by_one_trim(proxy, monkeypatch):
    trims = []
    monkeypatch.setattr(memory, "TRIM_DELAY_SECONDS", 0)
    monkeypatch.setattr(proxy.relay._trimmer, "_malloc_trim", trims.append)
    await proxy.ask(UNARY, b"small")
    await asyncio.sleep(0)
    assert trims == []
    await proxy.ask(UNARY, bytes(memory.LARGE_MESSAGE_BYTES))
    assert await until(lambda: trims) == [0]
