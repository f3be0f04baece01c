"""Gives memory back after a large message. glibc would keep it for the life of the process."""

import asyncio
import ctypes

LARGE_MESSAGE_BYTES = 2 * 2**20
TRIM_DELAY_SECONDS = 1.0


class Trimmer:
    def __init__(self) -> None:
        self._malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
        self._pending = False

    def saw(self, size_bytes: int) -> None:
        if size_bytes > LARGE_MESSAGE_BYTES and not self._pending:
            self._pending = True
            asyncio.get_running_loop().call_later(TRIM_DELAY_SECONDS, self._trim)

    def _trim(self) -> None:
        self._pending = False
        if self._malloc_trim is not None:
            self._malloc_trim(0)
