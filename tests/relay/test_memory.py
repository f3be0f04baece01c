import asyncio
import contextlib
import gc
from pathlib import Path
from statistics import median

import grpc
import pytest

from criproxy.relay import memory
from criproxy.relay.call import Call
from criproxy.testing import FakeKubelet, FakePod
from tests.relay.scripted import UNARY, UNKNOWN
from tests.waiting import until


@pytest.fixture
def trims(proxy, monkeypatch):
    trims = []
    monkeypatch.setattr(memory, "TRIM_DELAY_SECONDS", 0.05)
    monkeypatch.setattr(proxy.relay._trimmer, "_malloc_trim", trims.append)
    return trims


async def test_only_large_messages_are_followed_by_a_trim(proxy, trims):
    await proxy.ask(UNARY, b"small")
    assert not proxy.relay._trimmer._pending
    assert trims == []
    await proxy.ask(UNARY, bytes(memory.LARGE_MESSAGE_BYTES + 1))
    await until(lambda: trims)


@pytest.mark.parametrize("path", [UNARY, UNKNOWN])
@pytest.mark.parametrize("ending", ["error", "cancellation"])
async def test_a_call_that_fails_lets_go_of_its_request(proxy, scripted, trims, path, ending):
    size = memory.HUGE_MESSAGE_BYTES + 1

    async def script(requests, context):
        await context.read()
        if ending == "error":
            await context.abort(grpc.StatusCode.NOT_FOUND, "no")
        call.cancel()
        await asyncio.Future()

    def is_held():
        return any(type(each) is Call and len(each.request) == size for each in gc.get_objects())

    scripted.script = script
    call = proxy.channel.unary_unary(path)(bytes(size))
    with contextlib.suppress(grpc.aio.AioRpcError, asyncio.CancelledError):
        await call
    await until(lambda: trims)
    await until(lambda: not is_held())


async def test_the_heap_is_also_trimmed_now_and_then(proxy, trims, monkeypatch):
    monkeypatch.setattr(memory, "TRIM_INTERVAL_SECONDS", 0.001)
    task = asyncio.create_task(proxy.relay._trimmer.run())
    await until(lambda: len(trims) > 1)
    task.cancel()
    assert set(trims) == {0}


def test_the_pages_of_one_list_serve_the_next(runtime, start_daemon):
    def page_faults():
        return int(Path(f"/proc/{daemon.pid}/stat").read_text().rpartition(")")[2].split()[7])

    daemon = start_daemon(runtime.endpoint)
    with FakeKubelet(daemon.endpoint) as kubelet:
        kubelet.run_sandbox(FakePod.named("large", labels={"filler": "x" * 2**19}))
        faults = []
        for _ in range(40):
            before = page_faults()
            assert kubelet.call("ListPodSandbox").ByteSize() > 2**19
            faults.append(page_faults() - before)
    assert median(faults) < 16
