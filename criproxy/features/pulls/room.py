"""The room that we borrow on the disk: for background work, for ended pulls' bytes and for Prepulls.

It is given back before the kubelet would collect images or evict, and as soon as a pod's pull needs it.
A pod may fill the disk faster than we look, so prefetches leave as much to spare as they hold.
Only a Prepull may take the place of unused images, which the kubelet would remove for a pod as well.
"""

import asyncio
import math
import sys
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import NamedTuple

from criproxy.core.backoff import wait_at_most
from criproxy.core.recent import Recent
from criproxy.core.text import safe
from criproxy.cri.client import LookupFailed
from criproxy.cri.subjects import pod_of
from criproxy.cri.v1 import cri_pb2 as cri
from criproxy.features.base import Context
from criproxy.features.pulls import verdicts
from criproxy.features.pulls.ahead.pins import ImageTest, is_among
from criproxy.features.pulls.gate import Gate
from criproxy.features.pulls.limits import KubeletLimits
from criproxy.features.pulls.notices import ImageRemoved, PullFinished, Result
from criproxy.features.pulls.pull import Pull
from criproxy.features.pulls.scheduling.ticket import Need
from criproxy.runtimes.disk import not_in_use

#: Between looks while there are pulls, while we only hold bytes, and while we hold none.
PERIOD_SECONDS = 0.1
HOLDING_SECONDS = 0.5
IDLE_SECONDS = 5.0
#: The kubelet's settings are read afresh for each image that is fetched, and otherwise this often.
LIMITS_SECONDS = 60.0
#: Unpacked, a layer is no smaller than it came, and usually about this many times as large.
USUAL_GROWTH = 2
#: Work must end in time, even if the disk fills this many times as much as it did since the last look.
LOOKS_AHEAD = 2
#: Before that can be seen, a layer may have made a file for each so many bytes, up to this many.
BYTES_PER_FILE, FILES_BETWEEN_LOOKS = 4096, 4096
#: How long the runtime may take to delete bytes that were given up, and to remove an image.
FREEING_SECONDS = 1.0
REMOVAL_SECONDS = 60.0
#: A pod's image isn't unused for this long after its pull, as for the kubelet.
NEW_SECONDS = 120.0


class Spare(NamedTuple):
    """How much may be taken before the kubelet acts, less a margin."""

    byte_count: int
    inodes: int
    #: Before it evicts, rather than only collects images.
    bytes_before_eviction: int
    disk_bytes: int


class Room:
    def __init__(self, context: Context, gate: Gate, limits: KubeletLimits) -> None:
        #: The Prepulls' images, those with `keep`, and those that are there only as layers.
        self.prepulled: list[str] = []
        self.kept: list[str] = []
        self.as_layers: list[str] = []
        self._context = context
        self._gate = gate
        self._limits = limits
        self._last: Spare | None = None
        self._freed_at = -math.inf
        #: What each image of a Prepull was thought to need, when it found no room.
        self._lacked = Recent[str, int](128)
        self._pulled_at = Recent[str, float](1024)
        context.notices.subscribe(PullFinished, self._pull_finished)

    async def run(self) -> None:
        busy = self._gate.clock.busy
        while True:
            runtime = self._context.runtimes.last
            holds = runtime.kept_pulls.pulls or self.kept
            if holds or busy.is_set():
                await self._look()
            if busy.is_set():
                await asyncio.sleep(PERIOD_SECONDS)
            else:
                self._last = None
                await wait_at_most(busy, HOLDING_SECONDS if holds else IDLE_SECONDS)

    def give_back(self) -> bool:
        """All but a Prepull's images. True until the bytes can be expected to be gone."""
        for pull in self._background():
            self._end(pull, bytes_due([pull], 1), 0)
        self._give_up_kept()
        return time.monotonic() < self._freed_at

    async def allows_prefetch(self) -> bool:
        spare, held = await self._spare(), self._context.runtimes.last.kept_bytes(self.as_layers)
        return spare is None or (
            (1 + USUAL_GROWTH) * held <= spare.byte_count and _files(held) <= spare.inodes
        )

    async def accepts(self, image: str) -> bool:
        """Whether a Prepull's image, which may have come between two looks, can stay. If not, it goes."""
        spare = await self._spare()
        if spare is None or min(spare.byte_count, spare.inodes) >= 0:
            return True
        if spare.inodes >= 0:
            self._lacked[image] = 0
        has_layers = self._context.runtimes.last.keep_layers(image, longer=False)
        return not (has_layers or await self._remove_one(self._is_among([image])))

    async def enlarge_for(self, image: str) -> bool:
        """After a Prepull's image found no room, remove unused ones for it. False if that is no use."""
        if (needed := self._lacked.pop(image, None)) is None:
            return False
        await asyncio.sleep(FREEING_SECONDS)
        if (spare := await self._spare()) is None or not (await self._limits.read()).collection.amounts:
            return False
        free = spare.byte_count - self._due_to_pods(spare, 1)
        lacking = needed - free if needed > free else max(free, 1)  # or else it has outgrown the estimate
        is_other = self._is_other()
        unused = [each for each in await self._unused() if is_other(each)]
        if (1 + USUAL_GROWTH) * sum(each.size for each in unused) < lacking:
            return False
        wanted, is_larger = spare.byte_count + lacking, False
        while spare and spare.byte_count < wanted and await self._remove_one(is_other):
            spare, is_larger = await self._spare(), True
        return is_larger

    async def _look(self) -> None:
        """What is needed sooner has the first claim. The estimate may be wrong, so it is made throughout."""
        last, spare = self._last, await self._spare()
        if spare is None:
            return
        self._last, last = spare, last or spare
        runtime, scheduler = self._context.runtimes.last, self._gate.scheduler
        copies = int(bool(self._gate.pulls) and await runtime.disk.holds_downloads())
        free = spare.byte_count - self._due_to_pods(spare, copies)
        scheduler.can_keep_bytes = min(free, spare.inodes) >= 0
        # What the disk would have lost by the look after the next.
        bytes_ahead = LOOKS_AHEAD * max(last.byte_count - spare.byte_count, 0)
        inodes_ahead = LOOKS_AHEAD * (last.inodes - spare.inodes)
        claims: list[Pull] = []
        for pull in sorted(self._background(), key=lambda pull: pull.ticket.need):
            others, both = (bytes_due(pulls, copies, USUAL_GROWTH) for pulls in (claims, [*claims, pull]))
            held = runtime.kept_bytes(self.as_layers) if pull.ticket.need is Need.PREFETCH else 0
            room = free - (1 + USUAL_GROWTH) * held
            if max(_files(held + sum(map(_size, [*claims, pull]))), inodes_ahead) > spare.inodes:
                self._end(pull, None, 0)
            elif both > room or bytes_ahead > spare.byte_count:
                self._end(pull, both - others, room - others)
            else:
                claims.append(pull)
        if time.monotonic() < self._freed_at and free == spare.byte_count:
            return
        if not scheduler.can_keep_bytes and runtime.kept_pulls.pulls:
            # A Prepull's layers go last, and not while the room of others is still coming back.
            self._give_up_kept(self.as_layers)
            if time.monotonic() >= self._freed_at and not await self._remove_one(self._is_other()):
                self._give_up_kept()
        elif min(spare.bytes_before_eviction, spare.inodes) < 0 and self.kept:
            # The kubelet can't remove these, and would evict a pod in their place.
            is_kept = self._is_among(self.kept)
            if not any(map(is_kept, await self._unused())):
                self._freed_at = time.monotonic() + IDLE_SECONDS
            elif not await self._remove_one(self._is_other()):
                await self._remove_one(is_kept)

    async def _spare(self) -> Spare | None:
        limits = await self._limits.read(LIMITS_SECONDS)
        if (space := await (await self._context.runtimes.current()).disk.space()) is None:
            return None
        return Spare(
            space.available - limits.collection.reserve(space.total),
            space.inodes_free - limits.inodes.reserve(space.inodes) if space.inodes else sys.maxsize,
            space.available - limits.eviction.reserve(space.total),
            space.total,
        )

    def _background(self) -> list[Pull]:
        """A paused pull takes room too, and the kubelet can't collect its bytes."""
        return [
            pull
            for pull in self._gate.pulls.values()
            if pull.ticket.need and not pull.is_ending
            if pull.ticket.at_runtime or (pull.progress and pull.progress.bytes_fetched)
        ]

    def _due_to_pods(self, spare: Spare, copies: int) -> int:
        """But for an image that is larger than the whole disk."""
        pulls = [pull for pull in self._gate.pulls.values() if not (pull.ticket.need or pull.is_ending)]
        fitting = (pull for pull in pulls if bytes_due([pull], copies) <= spare.disk_bytes)
        return bytes_due(fitting, copies, USUAL_GROWTH)

    def _end(self, pull: Pull, needed: int | None, room: int) -> None:
        """With no bytes `needed`, it is short of inodes."""
        is_foreseen = needed is not None and needed > max(room, 0)
        error = verdicts.no_room_to_spare(needed or 0, room) if is_foreseen else verdicts.outgrew_the_room()
        pull.abort(Result.NO_ROOM, error)
        fetched = pull.progress.bytes_fetched if pull.progress else 0
        if pull.ticket.need is Need.PREPULL and needed is not None:
            self._lacked[pull.request.image] = needed + fetched
        if fetched:
            self._freed_at = time.monotonic() + FREEING_SECONDS

    def _give_up_kept(self, sparing: Collection[str] = ()) -> None:
        if self._context.runtimes.last.give_up_kept_pulls(sparing):
            self._freed_at = time.monotonic() + FREEING_SECONDS

    def _pull_finished(self, pull: PullFinished) -> None:
        if pull.result is Result.SUCCESS and pull.subject.pod and not pull.background:
            for image in pull.subject.images:
                self._pulled_at[image] = time.monotonic()

    def _is_among(self, images: list[str]) -> ImageTest:
        return is_among(images, any_registry=self._context.runtimes.last.searches_registries)

    def _is_other(self) -> ImageTest:
        """Than a Prepull's, which would only be fetched again."""
        is_prepulled = self._is_among(self.prepulled)
        return lambda image: not is_prepulled(image)

    async def _unused(self) -> list[cri.Image]:
        """Those that aren't pinned, that no container has, and that no pod names or has just pulled."""
        runtime = self._context.runtime
        try:
            images, containers, sandboxes = (
                await runtime.images(),
                await runtime.containers(),
                await runtime.sandboxes(),
            )
        except LookupFailed:
            return []
        facts = (self._context.pods.facts(pod) for each in sandboxes if (pod := pod_of(each, labels=False)))
        new = (image for image, at in self._pulled_at.items() if time.monotonic() < at + NEW_SECONDS)
        is_named = self._is_among([*new, *(image for each in facts if each for image in each.images)])
        return [each for each in not_in_use(images, containers) if not is_named(each)]

    async def _remove_one(self, is_chosen: ImageTest) -> bool:
        """The largest, so that few have to go."""
        if image := max(filter(is_chosen, await self._unused()), key=lambda each: each.size, default=None):
            request = cri.RemoveImageRequest(image=cri.ImageSpec(image=image.id))
            with suppress(LookupFailed):
                await self._context.runtime.call(
                    "RemoveImage", request, cri.Empty, timeout_seconds=REMOVAL_SECONDS
                )
                name = [*image.repo_tags, *image.repo_digests, image.id][0]
                self._context.notices.publish(ImageRemoved(image=safe(name), byte_count=image.size))
                return True
        return False


def bytes_due(pulls: Iterable[Pull], copies: int, growth: int = 1) -> int:
    """Each unfinished layer once: the rest of its download, if that lands here, and its unpacked size."""
    layers = {layer.digest: layer for pull in pulls if pull.progress for layer in pull.progress.pending()}
    return sum(
        copies * (layer.bytes_total - layer.bytes_done) + growth * layer.bytes_total
        for layer in layers.values()
    )


def _size(pull: Pull) -> int:
    return pull.progress.bytes_fetched + pull.progress.bytes_left if pull.progress else 0


def _files(byte_count: int) -> int:
    """How many may come of layers of that size before we see it."""
    return min(byte_count // BYTES_PER_FILE, FILES_BETWEEN_LOOKS)
