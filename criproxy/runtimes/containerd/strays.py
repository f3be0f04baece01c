"""Takes back the images that a call of ours stored, and that no CRI caller may see.

A pull that is to leave only layers stores one. A cancelled pull may store one late, or without its layers.
So each call's name is watched until a little after the call has left, and whoever meets a stray removes it.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from criproxy.cri.client import LOOKUP_SECONDS, LookupFailed, RuntimeClient
from criproxy.cri.containerd.v1.images_pb2 import ImageRecord
from criproxy.cri.containerd.v1.leases_pb2 import Lease
from criproxy.cri.images import is_image_id, repository_of, stored_name
from criproxy.cri.v1 import cri_pb2 as cri
from criproxy.relay.call import Code
from criproxy.runtimes.containerd.api import Containerd
from criproxy.runtimes.disk import not_in_use

T = TypeVar("T")

#: How long containerd may go on storing an image after its call was cancelled.
LATE_SECONDS = 5.0
#: The CRI's view of the names follows containerd's own by about this much.
LAG_SECONDS = 0.005
#: A pull is answered within this time of storing its first name.
ANSWER_SECONDS = 1.0
MAX_ASKS = 8


@dataclass(eq=False, slots=True)
class Watch:
    name: str
    #: The task that makes the call. An earlier daemon's has none.
    user: asyncio.Task[Any] | None
    began_ns: int
    #: The name is a stray if it was created from this time on. With None, only a hollow image is.
    unwanted_from_ns: int | None = None
    #: Only what came through the call's lease is ours. Its blobs are remembered, since it may go first.
    lease_id: str = ""
    blobs: set[str] = field(default_factory=set)
    #: When the call left the runtime.
    left_at: float | None = None
    #: It has been looked for since then, and isn't there.
    is_clear: bool = False
    #: The record that was found, by which its other names are.
    stored: ImageRecord | None = None
    #: What other calls have pulled meanwhile, for callers who want it: each name's target, if known.
    spared: dict[str, str | None] = field(default_factory=dict)
    #: In its repository, whichever watch they were for.
    removals: int = 0

    @property
    def repository(self) -> str:
        return repository_of(self.name)

    def leave(self) -> None:
        if self.left_at is None:
            self.left_at, self.is_clear = time.monotonic(), False


class Strays:
    def __init__(self, containerd: Containerd, client: RuntimeClient) -> None:
        self.watches: set[Watch] = set()
        self._containerd = containerd
        self._client = client
        self._locks = WeakValueDictionary[str, asyncio.Lock]()

    async def watch(self, reference: str, lease_id: str, *, layers_only: bool) -> Watch | None:
        """Before a call of the current task. With `layers_only`, None unless the name is sure to be new."""
        self.watches.add(
            watch := Watch(stored_name(reference), asyncio.current_task(), time.time_ns(), lease_id=lease_id)
        )
        if not layers_only:
            return watch
        with suppress(LookupFailed):
            for other in self._beside(watch):
                await self.clear(other)
            if await self._containerd.name(watch.name) is None:
                watch.unwanted_from_ns = 0
                return watch
        self.watches.discard(watch)
        return None

    def inherit(self, name: str, lease: Lease, *, layers_only: bool) -> None:
        began_ns = lease.created_at.ToNanoseconds()
        self.watches.add(watch := Watch(name, None, began_ns, began_ns if layers_only else None, lease.id))
        watch.leave()

    def may_remain(self, name: str) -> bool:
        return any(watch.name == name and not watch.is_clear for watch in self.watches)

    async def keep(self, watch: Watch) -> bool:
        """Its caller gets the image. False if that was just taken for another call's stray."""
        async with self._lock(watch):
            self.watches.discard(watch)
            if not ((others := self._beside(watch)) or watch.removals):
                return True
            record = None
            with suppress(LookupFailed):
                record = await self._containerd.name(watch.name)
                if any(each.removals for each in (watch, *others)) and not (
                    record and await self._has_all_names(record)
                ):
                    return False
            for other in others:
                for name in (watch.name, _by_digest(record)) if record else (watch.name,):
                    other.spared[name] = record and record.target.digest
        return True

    async def take_back(self, watch: Watch) -> None:
        """Its call has been answered, so it stores nothing more. After a failure, the sweep goes on."""
        with suppress(LookupFailed):
            await self.clear(watch)
            watch.unwanted_from_ns = watch.stored = None

    async def hide(self, ask: Callable[[], Awaitable[T]], shown: Callable[[T], list[cri.Image]]) -> T:
        for _ in range(MAX_ASKS):
            removals = {watch: watch.removals for watch in self.watches}
            answer = await ask()
            watches = self.watches | removals.keys()
            images = shown(answer) if watches else ()
            names = {name for each in images for name in (*each.repo_tags, *each.repo_digests)}
            repositories = set(map(repository_of, names))
            related = [watch for watch in watches if watch.repository in repositories]
            for watch in related:
                with nullcontext() if watch.name in names else suppress(LookupFailed):
                    await self.clear(watch)
            if all(watch.removals == removals.get(watch, 0) for watch in related):
                return answer
        raise LookupFailed(Code.ABORTED, "the runtime keeps showing an image that was removed")

    async def sweep(self) -> None:
        for watch in list(self.watches):
            if watch.user and watch.user.done():
                watch.leave()
            if watch.left_at is not None:
                is_over = time.monotonic() > watch.left_at + LATE_SECONDS
                with suppress(LookupFailed):
                    await self.clear(watch)
                if is_over and watch.is_clear:
                    self.watches.discard(watch)

    async def clear(self, watch: Watch) -> None:
        """Raises LookupFailed, unless all that is in doubt is whether an image is hollow."""
        if watch.unwanted_from_ns is None and watch.left_at is None:
            return
        with suppress(LookupFailed):
            await self._let_others_finish(watch)
        async with self._lock(watch):
            if watch not in self.watches:  # its image was kept meanwhile
                return
            watch.is_clear = False
            try:
                names = await self._strays(watch)
            except LookupFailed:
                if watch.unwanted_from_ns is not None:
                    raise
                names = []
            if names:
                await self._remove(watch, names)
            watch.is_clear = True

    async def tag(self, reference: str, by_digest: str) -> None:
        """Give an image that was pulled by its digest the name that was asked for. Raises LookupFailed."""
        if (record := await self._containerd.name(by_digest)) is None:
            raise LookupFailed(Code.NOT_FOUND, "the image has gone")
        await self._containerd.add_name(name := stored_name(reference), record)

        async def is_shown() -> bool:
            return name in (await self._client.image(by_digest)).repo_tags

        await _until(is_shown)

    async def _let_others_finish(self, watch: Watch) -> None:
        """The name may be from a pod's pull that is about to be answered, and would have to be repeated."""
        others = {
            each
            for each in self._beside(watch)
            if each.name == watch.name and each.left_at is None and each.unwanted_from_ns is None
        }

        async def have_finished() -> bool:
            return others.isdisjoint(self.watches)

        if others and await self._containerd.name(watch.name):
            await _until(have_finished, ANSWER_SECONDS)

    async def _strays(self, watch: Watch) -> list[str]:
        """The watched name comes last, so that a removal that was cut short is found again."""
        record = await self._containerd.name(watch.name)
        if record and watch.spared.get(watch.name, "") not in (record.target.digest, None):
            image = await self._client.image(watch.name)
            is_written = watch.left_at is not None and record.updated_at.ToNanoseconds() >= watch.began_ns
            if is_written and image.id and await self._containerd.is_hollow(image.id):
                return [*(each.name for each in await self._twins(record) if each != record), watch.name]
            if await self._is_unwanted(watch, record, image):
                for each in (watch, *self._beside(watch)):
                    each.stored = record if each.name == watch.name else each.stored
                return [*await self._added_with(watch, record), watch.name]
        if record:
            return await self._left_behind(watch, record)
        # containerd may have gone on naming it after its first name was removed.
        return await self._added_with(watch, watch.stored) if watch.stored else []

    async def _left_behind(self, watch: Watch, record: ImageRecord) -> list[str]:
        """Its other names, where the tag has moved and a later pull has taken that over."""
        if watch.unwanted_from_ns is None or not watch.user or record.target.digest in watch.blobs:
            return []
        ours = await self._blobs(watch) - {record.target.digest}
        for each in await self._containerd.names():
            if each.target.digest in ours:
                before = ImageRecord(name=watch.name, target=each.target)
                before.created_at.FromNanoseconds(watch.began_ns)
                return await self._added_with(watch, before)
        return []

    async def _is_unwanted(self, watch: Watch, record: ImageRecord, image: cri.Image) -> bool:
        if watch.unwanted_from_ns is None or record.created_at.ToNanoseconds() < watch.unwanted_from_ns:
            return False
        if record.target.digest not in await self._blobs(watch) or image.pinned:
            return False
        if watch.user:
            return True
        # With no daemon running, the kubelet may have pulled it by itself.
        since = [each for each in await self._client.containers() if each.created_at > watch.began_ns]
        return bool(not_in_use([image], since))

    async def _blobs(self, watch: Watch) -> set[str]:
        watch.blobs |= await self._containerd.blobs(watch.lease_id) if watch.lease_id else set()
        return watch.blobs

    async def _added_with(self, watch: Watch, record: ImageRecord) -> list[str]:
        """Its ID and its digest, if they are as new as it is, and no other name has brought them too."""
        by_digest, created_ns = _by_digest(record), record.created_at.ToNanoseconds()
        unwanted = {each.name for each in (watch, *self.watches) if each.unwanted_from_ns is not None}
        twins = [each for each in await self._twins(record) if each.name != watch.name]
        added = [
            each.name
            for each in twins
            if (each.name == by_digest or is_image_id(each.name)) and each.name not in watch.spared
            if each.created_at.ToNanoseconds() >= created_ns
        ]
        staying = {each.name for each in twins} - {*added} - (unwanted - watch.spared.keys())
        if watch.repository in map(repository_of, staying):
            return []
        return [name for name in added if not (staying and is_image_id(name))]

    async def _has_all_names(self, record: ImageRecord) -> bool:
        names = {each.name for each in await self._twins(record)}
        return _by_digest(record) in names and any(map(is_image_id, names))

    async def _twins(self, record: ImageRecord) -> list[ImageRecord]:
        return [each for each in await self._containerd.names() if each.target.digest == record.target.digest]

    async def _remove(self, watch: Watch, names: list[str]) -> None:
        last = names[-1]

        async def are_gone() -> bool:
            """The CRI follows the deletions in their order. A pull may have put the name back."""
            return not (await self._client.image(last)).id or bool(await self._containerd.name(last))

        try:
            for name in names:
                await self._containerd.delete_name(name)
            await _until(are_gone)
        finally:
            for each in (watch, *self._beside(watch)):
                each.removals += 1

    def _beside(self, watch: Watch) -> list[Watch]:
        repository = watch.repository
        return [each for each in self.watches if each is not watch and each.repository == repository]

    def _lock(self, watch: Watch) -> asyncio.Lock:
        return self._locks.setdefault(watch.repository, asyncio.Lock())


def _by_digest(record: ImageRecord) -> str:
    return f"{repository_of(record.name)}@{record.target.digest}"


async def _until(is_so: Callable[[], Awaitable[bool]], seconds: float = LOOKUP_SECONDS) -> None:
    deadline = time.monotonic() + seconds
    while not await is_so():
        if time.monotonic() > deadline:
            raise LookupFailed(Code.DEADLINE_EXCEEDED, "the CRI doesn't follow containerd's names")
        await asyncio.sleep(LAG_SECONDS)
