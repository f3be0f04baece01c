"""Keeps starts in the store, from a thread of its own. What can't be written waits in memory."""

import asyncio
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

from criproxy.core.recent import Recent
from criproxy.core.state import StateFolder
from criproxy.features.starts.record import Row, Start, StoreError

if TYPE_CHECKING:
    from criproxy.features.starts.store import Store

T = TypeVar("T")
FILE = "starts.db"
MAX_UNSAVED = 1000


class History:
    def __init__(self, state: StateFolder) -> None:
        #: By ID. Each is newer than what the store has.
        self.unsaved = Recent[str, Start](MAX_UNSAVED)
        self.problem: str | None = None
        self._state = state
        self._path = state.path / FILE
        self._thread = ThreadPoolExecutor(1, "starts")
        self._saving = asyncio.Lock()

    @cached_property
    def _store(self) -> "Store":
        """Its libraries are loaded with the first start."""
        from criproxy.features.starts.store import Store

        return Store(self._path)

    def check(self) -> list[str]:
        """It changes nothing, so it is safe beside the daemon that has the store open."""
        return self._store.check() if os.path.exists(self._path) else []

    def recent(self) -> tuple[list[Start], float]:
        """It blocks, so it is for the time before calls are served."""
        try:
            return self._store.recent() if os.path.exists(self._path) else ([], 0.0)
        except StoreError as error:
            self._note(str(error))
            return [], 0.0

    async def save(self) -> None:
        async with self._saving:
            await self._save()

    async def _save(self) -> None:
        store = await self._in_thread(lambda: self._store)
        writing = dict(self.unsaved)
        self.unsaved.clear()
        try:
            encoded = [store.encode(start) for start in writing.values()]
            await self._in_thread(lambda: store.write(encoded, time.time()))
            writing = {}
            self._note(None)
        except StoreError as error:
            self._note(str(error))
        finally:
            self.unsaved.update(writing | dict(self.unsaved))

    async def find(self, choose: Callable[[list[Row]], list[Row]], live: list[Start]) -> list[Start]:
        """Those that `choose` picks from the store and from `live`, which it gets in the order they came.

        What it returns outlasts a kill, if the store works.
        """
        async with self._saving:
            if self.unsaved:
                await self._save()
            in_memory = {**self.unsaved, **{start.id: start for start in live}}
        rows = {start.id: start.row for start in in_memory.values()}

        def read() -> list[Start]:
            stored = {row.id: row for row in self._store.rows() if row.ended or row.id in rows}
            chosen = choose(list((stored | rows).values()))
            return list(filter(None, (in_memory.get(row.id) or self._store.get(row.id) for row in chosen)))

        try:
            return await self._in_thread(read)
        except StoreError as error:
            self._note(str(error))
            return [in_memory[row.id] for row in choose(list(rows.values()))]

    def _note(self, problem: str | None) -> None:
        self.problem = problem
        self._state.note(FILE, problem)

    async def close(self) -> None:
        if "_store" in vars(self):
            await self._in_thread(self._store.close)

    async def _in_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)
