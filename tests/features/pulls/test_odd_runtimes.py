"""Runtimes that answer PullImage and nothing else sensibly."""

import asyncio
import time

import pytest

from criproxy.cri.methods import METHODS
from criproxy.features.pulls import transfer
from criproxy.relay.call import Call, Reply
from criproxy.runtimes import detect
from tests.relay.scripted import ScriptedRuntime, echo


def answering(body):
    async def script(requests, context):
        await anext(aiter(requests))
        await context.write(body)

    return script


async def silence(requests, context):
    await asyncio.Event().wait()


class OnlyPulls(ScriptedRuntime):
    def __init__(self, path, otherwise):
        super().__init__(path)
        self.otherwise, self.pulls = otherwise, []

    def service(self, details):
        self.script = self.pull if details.method == METHODS["PullImage"].path else self.otherwise
        return super().service(details)

    async def pull(self, requests, context):
        self.pulls.append(
            (await anext(aiter(requests)), dict(context.invocation_metadata()), context.time_remaining())
        )
        await context.send_initial_metadata((("x-header", "h"),))
        context.set_trailing_metadata((("x-trailer", "t"),))
        await context.write(b"\xffreply")


@pytest.mark.parametrize("otherwise", [None, echo, answering(b""), answering(b"\xff\xff"), silence])
async def test_pulls_pass_unchanged(make_rig, folder, monkeypatch, otherwise):
    if otherwise is silence:
        monkeypatch.setattr(detect, "PATIENCE_SECONDS", 0.1)
        monkeypatch.setattr(transfer, "STATUS_SECONDS", 0.1)
    async with OnlyPulls(folder / "odd.sock", otherwise) as runtime:
        rig = make_rig(runtime)
        request = b"\n\x05\n\x03app" + b"\xf8\x06\x01"  # with a field that we don't know
        for seconds in (None, 600):
            call = Call(
                METHODS["PullImage"], request, (("x-trace", "7"),), seconds and time.monotonic() + seconds
            )
            reply = await rig.send(call)
            assert reply == Reply(
                b"\xffreply", (*reply.headers[:-1], ("x-header", "h")), (("x-trailer", "t"),)
            )
            body, metadata, remaining = runtime.pulls.pop()
            assert (body, metadata.keys() - {"user-agent"}) == (request, {"x-trace"})
            assert remaining is None if seconds is None else 500 < remaining < 610
        assert runtime.pulls == []
        assert sum(method.endswith("/Create") for method in runtime.seen) <= 1
