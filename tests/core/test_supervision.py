import asyncio

from criproxy.core import supervision


async def test_work_is_restarted_until_it_returns(monkeypatch):
    monkeypatch.setattr(supervision, "WAITS", (0,))
    errors, crashes = [KeyError(), asyncio.CancelledError()], []

    async def work():
        if errors:
            raise errors.pop()

    await supervision.keep_running(work, crashes.append)
    assert list(map(type, crashes)) == [asyncio.CancelledError, KeyError]


async def test_cancellation_ends_it():
    crashes = []
    task = asyncio.create_task(supervision.keep_running(asyncio.Event().wait, crashes.append))
    await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    assert (task.cancelled(), crashes) == (True, [])
