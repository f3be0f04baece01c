import asyncio
import gc

import pytest
import uvloop

from tests.relay.raw import RawRuntime, raw_client
from tests.relay.scripted import ScriptedRuntime, relay_before


def pytest_asyncio_loop_factories():
    """The daemon's own loop. The tests of features run the relay on asyncio's."""
    return {"uvloop": uvloop.new_event_loop}


@pytest.fixture(params=["by", "through"])
def route(request):
    return request.param


@pytest.fixture
async def scripted(folder):
    async with ScriptedRuntime(folder / "runtime.sock") as runtime:
        yield runtime


@pytest.fixture
async def proxy(folder, scripted):
    async with relay_before(scripted.path, folder / "proxy.sock") as proxy:
        yield proxy


@pytest.fixture
async def raw(folder, request):
    async with RawRuntime(**getattr(request, "param", {})).serving(folder / "raw.sock") as runtime:
        yield runtime


@pytest.fixture
async def raw_proxy(folder, raw, route):
    """Neither a feature's bug nor an exception in a callback may go unseen."""
    errors = []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: errors.append(context))
    async with relay_before(folder / "raw.sock", folder / "proxy.sock") as proxy:
        await proxy.take(route)
        yield proxy
    gc.collect()  # a task reports its exception only now
    assert errors == proxy.crashes == []


@pytest.fixture
async def caller(folder, raw_proxy):
    async with raw_client(folder / "proxy.sock") as peer:
        yield peer
