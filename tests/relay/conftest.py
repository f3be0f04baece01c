import pytest

from tests.relay.scripted import ScriptedRuntime, relay_before


@pytest.fixture
async def scripted(folder):
    async with ScriptedRuntime(folder / "runtime.sock") as runtime:
        yield runtime


@pytest.fixture
async def proxy(folder, scripted):
    async with relay_before(scripted.path, folder / "proxy.sock") as proxy:
        yield proxy
