"""A unary call ends the same with a task and without, and leaves nothing."""

import asyncio
import gc
from unittest.mock import Mock

import pytest

from criproxy.relay import caller as caller_module
from criproxy.relay.call import Call, CallError, Code
from criproxy.relay.upstream import Upstream
from tests.relay.raw import HEADERS, OK, Half, framed, raw_client, request_headers
from tests.relay.scripted import METHODS, UNARY, Watching, relay_before
from tests.relay.test_protocol import arrived, echo, hold, status
from tests.waiting import until


@pytest.fixture
def told():
    return []


@pytest.fixture
async def raw_proxy(folder, raw, route, told):
    observers = lambda *_: told.append("begin"), lambda _, code: told.append(code)
    async with relay_before(folder / "raw.sock", folder / "proxy.sock", observers=observers) as proxy:
        await proxy.take(route)
        yield proxy
        await until(lambda: not proxy.relay._callers)


async def test_only_a_call_that_an_interceptor_wants_has_a_task(raw, raw_proxy, caller, route):
    def has_task():
        return any(task.get_coro().__qualname__ == "Caller._serve" for task in asyncio.all_tasks())

    raw.script = hold
    first = await caller.call(UNARY)
    await arrived(raw)
    assert has_task() == (route == "through")
    raw_proxy.wire([Watching()])
    second = await caller.call(UNARY)
    await arrived(raw, 2)
    assert has_task()
    for served in raw.streams:
        await echo(served)
    assert status(await first.finished()) == status(await second.finished()) == 0


@pytest.mark.parametrize(
    ("ending", "code"),
    [
        (lambda call, served: served.answer(Half(HEADERS, framed(b""), OK)), Code.OK),
        (lambda call, served: served.answer(Half([*HEADERS, (b"grpc-status", b"5")])), Code.NOT_FOUND),
        (lambda call, served: served.answer(Half(HEADERS, framed(b"") * 2, OK)), Code.INTERNAL),
        (lambda call, served: served.cancel(7), Code.UNAVAILABLE),
        (lambda call, served: served.peer.writer.close(), Code.UNAVAILABLE),
        (lambda call, served: call.cancel(), Code.CANCELLED),
        (lambda call, served: call.peer.writer.close(), Code.CANCELLED),
    ],
)
async def test_each_ending_is_told_once_and_leaves_nothing(raw, caller, told, ending, code):
    def is_held():
        return any(type(each) is Call and each.request == b"marked" for each in gc.get_objects())

    raw.script = hold
    call = await caller.call(UNARY, framed(b"marked"), metadata=[(b"grpc-timeout", b"1H")])
    if answering := ending(call, served := await arrived(raw)):
        await answering
    await until(lambda: len(told) > 1 and gc.collect() >= 0 and not is_held())
    assert told == ["begin", code]
    if code is Code.CANCELLED:
        await until(lambda: served.reset == 8)


async def test_a_deadline_is_told_as_such(raw, caller, told):
    raw.script = hold
    assert status(await caller.ask(UNARY, metadata=[(b"grpc-timeout", b"50m")])) == 4
    await until(lambda: len(told) > 1)
    assert told == ["begin", Code.DEADLINE_EXCEEDED]


@pytest.mark.parametrize("error", [CallError(Code.INTERNAL, "broken"), KeyError()])
async def test_a_call_that_cannot_be_sent_on_is_told_as_failed(caller, told, monkeypatch, error):
    """An upgrade rolls itself back by what is told."""
    monkeypatch.setattr(Upstream, "try_open", Mock(side_effect=error))
    asyncio.get_running_loop().set_exception_handler(lambda *_: None)
    assert status(await caller.ask(UNARY)) in (13, 14)
    await until(lambda: len(told) > 1)
    assert told in (["begin", code] for code in (Code.INTERNAL, Code.UNKNOWN, Code.UNAVAILABLE))


async def test_a_request_may_come_in_pieces_long_after_its_headers(raw, raw_proxy, caller):
    raw.script = echo
    call = caller.open(request_headers(UNARY))
    await until(lambda: raw_proxy.relay._callers)
    await call.send_data(framed(b"slowly")[:7], piece=1)
    assert status(await caller.ask(UNARY)) == 0
    await call.send_data(framed(b"slowly")[7:], end=True)
    assert await call.finished() == Half(HEADERS, framed(b"slowly"), OK)


async def test_a_second_reply_fails_the_call_before_it_is_whole(raw, caller):
    """Or both would wait: it for the window, and we for the trailers."""
    raw.script = hold
    call = await caller.call(UNARY)
    (served := await arrived(raw)).send_headers(HEADERS)
    await served.send_data(framed(b"one") + framed(bytes(2**22))[:100])
    assert status(await call.finished()) == 13


async def test_a_bug_in_one_call_costs_no_other_its_answer(folder, raw, raw_proxy, monkeypatch):
    def reply(self, answer):
        if answer.body == b"odd":
            raise KeyError
        working(self, answer)

    working, bugs = caller_module.Caller._reply, []
    monkeypatch.setattr(caller_module.Caller, "_reply", reply)
    asyncio.get_running_loop().set_exception_handler(lambda _, bug: bugs.append(type(bug["exception"])))
    raw.script = hold
    async with raw_client(folder / "proxy.sock") as caller:
        calls = [await caller.call(UNARY, framed(body)) for body in (b"odd", b"plain")]
        await arrived(raw, 2)
        for served in raw.streams:
            await echo(served)
        assert [status(await call.finished()) for call in calls] == [13, 0]
    await until(lambda: gc.collect() >= 0 and bugs)  # a task reports its exception only then
    assert (bugs, len(raw.peers), raw.peers[0].is_lost) == ([KeyError], 1, False)


def fail_once(connection, name):
    def failing(*arguments):
        delattr(connection, name)
        raise MemoryError

    asyncio.get_running_loop().set_exception_handler(lambda *_: None)
    setattr(connection, name, failing)


async def test_a_bug_in_the_runtimes_connection_fails_its_calls_at_once(raw, raw_proxy, caller):
    raw.script = hold
    call = await caller.call(UNARY)
    served = await arrived(raw)
    fail_once(raw_proxy.chain._route(METHODS["Version"])._connection, "_handle")
    await echo(served)
    assert status(await call.finished()) == 14


async def test_a_bug_in_sending_an_answer_still_ends_the_call(raw, raw_proxy, caller, told):
    raw.script = hold
    await caller.call(UNARY)
    served = await arrived(raw)
    (waiting,) = raw_proxy.relay._callers
    fail_once(waiting._stream.connection, "flush")
    await echo(served)
    await until(lambda: len(told) > 1 and not raw_proxy.relay._callers)
