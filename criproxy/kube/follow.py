"""Keeps up with a collection: one list, then watches that resume where the last one ended."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from typing import Generic, TypeVar

from criproxy.kube.api import Api, ApiError, Collection
from criproxy.kube.notices import WatchDown, WatchStarting, WatchUp
from criproxy.kube.pacing import retries
from criproxy.notices.bus import Notices

T = TypeVar("T")

#: A watch that ends sooner counts as a failure, so that a flapping server isn't hammered.
STEADY_SECONDS = 5.0
_GONE = 410
_VERSION_TOO_NEW = 504


class Follower(Generic[T]):
    """`on_list` never gets a list that is older than something seen before."""

    def __init__(
        self,
        resource: str,
        notices: Notices,
        on_list: Callable[[list[T]], Awaitable[None]],
        on_change: Callable[[T, bool], Awaitable[None]],
        *,
        may_start_stale: bool,
    ) -> None:
        self.is_up = False
        self.problem: str | None = None
        self._resource = resource
        self._notices = notices
        self._on_list = on_list
        self._on_change = on_change
        self._version = "0" if may_start_stale else None
        self._must_list = True
        self._accepted_at = math.inf
        notices.publish(WatchStarting(resource=resource))

    async def run(self, api: Api, collection: Collection[T]) -> None:
        """Until cancelled. Another run carries on from there."""
        backoff = retries()
        while True:
            self._accepted_at = math.inf
            try:
                await self._follow(api, collection)
            except ApiError as error:
                self._recover(error)
            except Exception:
                self.is_up, self._must_list = False, True
                raise
            if time.monotonic() - self._accepted_at > STEADY_SECONDS:
                backoff.reset()
            else:
                await asyncio.sleep(backoff.miss())

    async def _follow(self, api: Api, collection: Collection[T]) -> None:
        if self._must_list or self._version is None:
            items, version = await api.fetch(collection, self._version)
            await self._on_list(items)
            self._version, self._must_list = version, False
        async with aclosing(api.watch(collection, self._version)) as changes:
            async for change in changes:
                self._accepted_at = min(self._accepted_at, time.monotonic())
                if not self.is_up:
                    self.is_up, self.problem = True, None
                    self._notices.publish(WatchUp(resource=self._resource))
                if change.item is not None:
                    await self._on_change(change.item, change.deleted)
                self._version = change.version

    def _recover(self, error: ApiError) -> None:
        if error.status == _GONE and not self._must_list:  # routine: the history has been compacted
            self._must_list = True
            return
        if error.status in (_GONE, _VERSION_TOO_NEW):  # as after etcd is restored from a backup
            self._version = None
        if self.problem is None:
            self._notices.publish(WatchDown(resource=self._resource, problem=str(error)))
        self.is_up, self.problem = False, str(error)
