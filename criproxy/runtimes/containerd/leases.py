"""containerd leases: one for each pull, which keeps its partial bytes through a pause or our restart.

A lease is deleted when its pull ends. At shutdown it stays, and the next daemon deletes it when a pull of
the same image ends, or when nobody has come back for it. Its expiry covers a daemon that never returns.
"""

import asyncio
import secrets
import time
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, TypeVar

from criproxy.core.backoff import Backoff, doubling
from criproxy.core.state import StateFolder
from criproxy.core.text import safe
from criproxy.cri.client import LookupFailed
from criproxy.notices.bus import Notices
from criproxy.relay.call import Code
from criproxy.runtimes.containerd.api import Containerd
from criproxy.runtimes.containerd.notices import LeasesFailing, LeasesSwept

T = TypeVar("T")

OWNER_LABEL = "criproxy/owner"
IMAGE_LABEL = "criproxy/image"
EXPIRY_LABEL = "containerd.io/gc.expire"
STATE_NAME, STATE_VERSION = "pull-leases", 1

LIFETIME_SECONDS = 24 * 3600.0
#: Longer than the kubelet's longest back-off between two tries of a pull.
ABANDONED_SECONDS = 600.0
#: How long a pull waits for its lease: from any runtime, and from one that says it is containerd.
PATIENCE_SECONDS = 1.0
CONTAINERD_PATIENCE_SECONDS = 3.0
#: How long no lease is asked for after one was refused.
REST_SECONDS = 30.0
_VERSION_SECONDS = 60.0
_RETRY_SECONDS = doubling(0.5, 600)


@dataclass(frozen=True, slots=True)
class Lease:
    id: str
    created_at: float
    #: Gives the failure, if any. Deleting waits for this, or could overtake the creation.
    creation: asyncio.Task[LookupFailed | None]

    @property
    def is_old(self) -> bool:
        """Its pull should move to a new one: a lease can't be renewed, and its expiry fails the pull."""
        return time.monotonic() - self.created_at > LIFETIME_SECONDS / 2


class Leases:
    def __init__(self, containerd: Containerd, state: StateFolder, notices: Notices) -> None:
        #: Why the last lease wasn't granted.
        self.problem: LookupFailed | None = None
        self.runtime_name = self.runtime_version = ""
        self._containerd = containerd
        self._state = state
        self._notices = notices
        # Two daemons can share a runtime, and mustn't sweep each other's leases.
        self._owner = state.load(STATE_NAME, STATE_VERSION, lambda data: str(data["owner"]))
        self._has_predecessor = self._owner is not None
        self._prefix = f"criproxy-{secrets.token_hex(4)}-"
        #: The IDs that earlier daemons left, by image.
        self._inherited: dict[str, list[str]] = {}
        self._rest_until = self._version_until = float("-inf")
        self._tasks: set[asyncio.Task[Any]] = set()

    @property
    def inherited(self) -> int:
        return sum(map(len, self._inherited.values()))

    async def acquire(self, image: str, remember: Callable[[Lease], None]) -> Lease | None:
        """A lease, or soon None. Pass what `remember` is given to `release`, whatever the outcome."""
        now = time.monotonic()
        if now < self._rest_until:
            return None
        lease_id = self._prefix + secrets.token_hex(6)
        lease = Lease(lease_id, now, self._spawn(self._create(lease_id, image)))
        remember(lease)
        if now > self._version_until:
            self._version_until = now + _VERSION_SECONDS
            self._spawn(self._learn_version())
        await asyncio.wait([lease.creation], timeout=PATIENCE_SECONDS)
        if self.runtime_name == "containerd" and not lease.creation.done():
            await asyncio.wait([lease.creation], timeout=CONTAINERD_PATIENCE_SECONDS - PATIENCE_SECONDS)
        if not lease.creation.done():
            self._refused(LookupFailed(Code.DEADLINE_EXCEEDED, "no lease was granted in time"))
            return None
        return None if lease.creation.result() else lease

    def release(self, image: str, leases: list[Lease]) -> None:
        """Delete, in the background, a pull's leases and those that earlier daemons kept for its image."""
        for lease in leases:
            self._spawn(self._release(lease))
        for lease_id in self._inherited.pop(safe(image), ()):
            self._spawn(self._delete(lease_id))

    async def sweep(self, wanted: Callable[[], Iterable[str]]) -> None:
        """Delete what earlier daemons left, except for `wanted` images, whose pulls will."""
        backoff = Backoff(doubling(1, 60))
        while self._has_predecessor:
            try:
                self._inherit(await self._containerd.list_leases())
            except LookupFailed as error:
                self._has_predecessor = error.code is not Code.UNIMPLEMENTED
                await asyncio.sleep(backoff.miss())
        if self._inherited:
            await asyncio.sleep(ABANDONED_SECONDS)
            count, images = self.inherited, set(map(safe, wanted()))
            for image in [image for image in self._inherited if image not in images]:
                self.release(image, [])
            if count > self.inherited:
                self._notices.publish(LeasesSwept(count=count - self.inherited))

    async def flush(self, seconds: float) -> None:
        """Give the deletions under way a moment, and drop the rest."""
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=seconds)
        for task in self._tasks:
            task.cancel()

    def _inherit(self, leases: list[Any]) -> None:
        self._has_predecessor = False
        for lease in leases:
            if lease.labels.get(OWNER_LABEL) == self._owner and not lease.id.startswith(self._prefix):
                self._inherited.setdefault(lease.labels.get(IMAGE_LABEL, ""), []).append(lease.id)

    async def _create(self, lease_id: str, image: str) -> LookupFailed | None:
        if self._owner is None:
            self._owner = secrets.token_hex(8)
            self._state.save(STATE_NAME, STATE_VERSION, {"owner": self._owner})
        expiry = datetime.now(UTC) + timedelta(seconds=LIFETIME_SECONDS)
        labels = {
            OWNER_LABEL: self._owner,
            IMAGE_LABEL: safe(image),
            EXPIRY_LABEL: expiry.strftime("%Y-%m-%dT%H:%M:%SZ"),
        }
        try:
            await self._containerd.create_lease(lease_id, labels)
        except LookupFailed as error:
            if error.code is not Code.UNAVAILABLE:  # that says nothing of the runtime that will be back
                self._refused(error)
            return error
        self.problem, self._rest_until = None, float("-inf")
        return None

    def _refused(self, error: LookupFailed) -> None:
        if self.problem is None:
            self._notices.publish(LeasesFailing(code=error.code, error=safe(error.message)))
        self.problem, self._rest_until = error, time.monotonic() + REST_SECONDS

    async def _learn_version(self) -> None:
        try:
            self.runtime_name, self.runtime_version = await self._containerd.version()
        except LookupFailed:
            self._version_until = float("-inf")

    async def _release(self, lease: Lease) -> None:
        error = await lease.creation
        if error is None or error.code in (Code.DEADLINE_EXCEEDED, Code.UNAVAILABLE):
            await self._delete(lease.id, _RETRY_SECONDS if error is None else ())

    async def _delete(self, lease_id: str, retries: tuple[float, ...] = _RETRY_SECONDS) -> None:
        for delay_seconds in (0, *retries):
            await asyncio.sleep(delay_seconds)
            with suppress(LookupFailed):
                return await self._containerd.delete_lease(lease_id)

    def _spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
