"""Wait for a condition instead of sleeping. Time-outs are generous: they only matter when a test fails."""

import asyncio
import inspect
import time

FIRST_PAUSE_SECONDS = 0.005
LONGEST_PAUSE_SECONDS = 0.1


def _pauses(condition, what, timeout):
    deadline = time.monotonic() + timeout
    pause = FIRST_PAUSE_SECONDS
    while time.monotonic() < deadline:
        yield pause
        pause = min(pause * 1.5, LONGEST_PAUSE_SECONDS)
    yield 0  # one last look, in case this process was the one that stalled
    raise TimeoutError(f"waited {timeout:g} s for {what or getattr(condition, '__qualname__', condition)}")


def wait_for(condition, what="", timeout=60):
    """Call `condition` until it returns something truthy, and return that."""
    pauses = _pauses(condition, what, timeout)
    while not (value := condition()):
        time.sleep(next(pauses))
    return value


async def until(condition, what="", timeout=60):
    """`wait_for` on an event loop. `condition` may return an awaitable."""
    pauses = _pauses(condition, what, timeout)
    while True:
        value = condition()
        if inspect.isawaitable(value):
            value = await value
        if value:
            return value
        await asyncio.sleep(next(pauses))
