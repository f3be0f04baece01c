"""Gives freed memory back, soon after a large message and otherwise now and then. glibc would keep it."""

import asyncio
import ctypes
import gc

LARGE_MESSAGE_BYTES = 2 * 2**20
#: A failed call's traceback keeps its messages until the next collection, which an idle process never runs.
#: One takes milliseconds, so it isn't run for the lists that a crowded node sends every second.
HUGE_MESSAGE_BYTES = 16 * 2**20
TRIM_DELAY_SECONDS = 1.0
#: A burst of small messages, such as many pods starting, leaves holes all over the heap too.
TRIM_INTERVAL_SECONDS = 20.0
#: Between trims, glibc keeps the pages of smaller messages. Mapping them anew takes a third of a list's time.
_MALLOC_OPTIONS = {-3: 2 * LARGE_MESSAGE_BYTES, -1: 4 * LARGE_MESSAGE_BYTES}  # M_MMAP_ and M_TRIM_THRESHOLD


class Trimmer:
    def __init__(self) -> None:
        self._malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
        self._pending = False
        #: The largest message since the pending trim was scheduled. It may still be in use by then.
        self._later_bytes = 0

    def saw(self, size_bytes: int) -> None:
        """Call this once the message has been dealt with."""
        if size_bytes <= LARGE_MESSAGE_BYTES:
            return
        if self._pending:
            self._later_bytes = max(self._later_bytes, size_bytes)
        else:
            self._pending = True
            asyncio.get_running_loop().call_later(TRIM_DELAY_SECONDS, self._trim, size_bytes)

    async def run(self) -> None:
        if self._malloc_trim is None:
            return
        for option, size_bytes in _MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, size_bytes)
        while True:
            await asyncio.sleep(TRIM_INTERVAL_SECONDS)
            self._malloc_trim(0)

    def _trim(self, size_bytes: int) -> None:
        if size_bytes > HUGE_MESSAGE_BYTES:
            gc.collect()
        if self._malloc_trim is not None:
            self._malloc_trim(0)
        later_bytes, self._later_bytes, self._pending = self._later_bytes, 0, False
        self.saw(later_bytes)
