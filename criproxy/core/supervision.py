"""Keeps background work alive through its own bugs."""

import asyncio
import time
from collections.abc import Awaitable, Callable

FIRST_DELAY_SECONDS = 0.1
MAX_DELAY_SECONDS = 30.0


async def keep_running(
    work: Callable[[], Awaitable[None]], on_crash: Callable[[BaseException], None]
) -> None:
    """Run `work` until it returns or we are cancelled, starting it again after each exception."""
    delay_seconds = FIRST_DELAY_SECONDS
    task = asyncio.current_task()
    assert task is not None
    while True:
        started = time.monotonic()
        try:
            return await work()
        except asyncio.CancelledError as error:
            if task.cancelling():
                raise
            on_crash(error)
        except Exception as error:
            on_crash(error)
        if time.monotonic() - started > MAX_DELAY_SECONDS:
            delay_seconds = FIRST_DELAY_SECONDS
        await asyncio.sleep(delay_seconds)
        delay_seconds = min(2 * delay_seconds, MAX_DELAY_SECONDS)
