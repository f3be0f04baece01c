"""Ends the pulls that are too large for the policy or for the disk.

A pull that somebody waits for is refused only if it is sure not to fit. Anything stricter would keep the
disk from ever getting full enough for the kubelet to collect images. Background work must never get it there.
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from weakref import WeakSet

from criproxy.cri.v1 import cri_pb2 as cri
from criproxy.features.pulls import verdicts
from criproxy.features.pulls.gate import Gate
from criproxy.features.pulls.notices import Result
from criproxy.features.pulls.pull import Pull
from criproxy.policy.units import parse_quantity
from criproxy.runtimes.base import Runtime
from criproxy.runtimes.detect import Runtimes
from criproxy.runtimes.disk import Space

PERIOD_SECONDS = 0.1
#: Unpacked, a layer is no smaller than it came, and usually about this many times as large.
USUAL_GROWTH = 2
#: Background work stops this share of the disk short of the kubelet's thresholds.
MARGIN_SHARE = 0.02
#: How long the runtime may take to delete bytes that were given up.
FREEING_SECONDS = 1.0
#: A pull that has been silent this long may never need its room.
HUNG_SECONDS = 30.0


class Guard:
    def __init__(
        self,
        gate: Gate,
        runtimes: Runtimes,
        reserves: Callable[[], list[str]],
        kept: Callable[[], Callable[[cri.Image], bool]],
    ) -> None:
        self._gate = gate
        self._runtimes = runtimes
        self._reserves = reserves
        self._kept = kept
        self._admitted = WeakSet[Pull]()
        self._freed_at = -math.inf
        #: The last few readings. A pull's count of bytes lags, and none may count as both due and written.
        self._free = deque[int](maxlen=4)

    async def run(self) -> None:
        while await self._gate.clock.busy.wait():
            await self._look()
            await asyncio.sleep(PERIOD_SECONDS)
            if not self._gate.clock.busy.is_set():
                self._free.clear()

    async def _look(self) -> None:
        spec = self._gate.scheduler.spec
        live = [pull for pull in self._gate.pulls.values() if pull.progress or pull.ticket.at_runtime]
        for pull in live:
            total = pull.progress.bytes_total if pull.progress and pull.progress.bytes_left else 0
            if spec.max_image_size and total > spec.max_image_size:
                pull.abort(Result.TOO_LARGE, verdicts.too_large(total, spec.max_image_size))
        live = [pull for pull in live if not pull.is_ending]
        unjudged = [
            pull
            for pull in live
            if spec.disk_guard and not (pull.ticket.need or pull.ticket.opaque or pull in self._admitted)
        ]
        if not (unjudged or any(pull.ticket.need and _takes_room(pull) for pull in live)):
            return self._free.clear()
        runtime = await self._runtimes.current()
        if (space := await runtime.disk.space()) is None:
            return self._admitted.update(unjudged)
        self._free.append(space.free)
        copies = int(await runtime.disk.holds_downloads())
        self._hold_back([pull for pull in live if pull not in unjudged], space, copies)
        for pull in unjudged:
            # A snapshotter that reads layers from the registry as they are needed opens no download.
            if pull.progress and pull.ticket.reading.opened:
                await self._judge(pull, live, runtime, space, copies)

    async def _judge(self, pull: Pull, live: list[Pull], runtime: Runtime, space: Space, copies: int) -> None:
        free, now = max(self._free), time.monotonic()
        earlier = [
            other
            for other in live
            if other in self._admitted and not other.is_ending
            if not (other.ticket.at_runtime and now - other.ticket.advanced_at > HUNG_SECONDS)
        ]
        own, others, both = (_bytes_due(pulls, copies) for pulls in ([pull], earlier, [pull, *earlier]))
        if both > free:
            if own <= space.total and self._make_room(live, runtime):
                return
            spare = await runtime.disk.can_free(both - free, self._kept())
            # Where the others can't fit anyway, they are no reason to refuse one that can.
            if spare is not None and pull.progress and (own > (room := free + spare) or others <= room):
                error = verdicts.no_room(pull.progress.bytes_total, own, room, both - own)
                return pull.abort(Result.NO_ROOM, error)
        self._admitted.add(pull)

    def _make_room(self, live: list[Pull], runtime: Runtime) -> bool:
        """Give up the bytes that we keep of our own accord. True until they can be expected to be gone."""
        for other in live:
            if other.ticket.need and not other.is_ending:
                self._end_background(other, _bytes_due([other], 1), 0)
        if runtime.kept_pulls.pulls:
            runtime.give_up_kept_pulls()
            self._freed_at = time.monotonic() + FREEING_SECONDS
        return time.monotonic() < self._freed_at

    def _hold_back(self, live: list[Pull], space: Space, copies: int) -> None:
        """What is needed sooner has the first claim. The estimate may be wrong, so it is made throughout."""
        claims = [pull for pull in live if not pull.ticket.need]
        for pull in sorted((pull for pull in live if pull.ticket.need), key=lambda pull: pull.ticket.need):
            room = space.available - _reserve(self._reserves(), space.total)
            others, both = (_bytes_due(pulls, copies, USUAL_GROWTH) for pulls in (claims, [*claims, pull]))
            if both <= room:
                claims.append(pull)
            elif _takes_room(pull):
                self._end_background(pull, both - others, room - others)

    def _end_background(self, pull: Pull, needed: int, room: int) -> None:
        pull.abort(Result.NO_ROOM, verdicts.no_room_to_spare(needed, room))
        if pull.progress and pull.progress.bytes_fetched:
            self._freed_at = time.monotonic() + FREEING_SECONDS


def _takes_room(pull: Pull) -> bool:
    """A paused one does too, and the kubelet can't collect its bytes."""
    return pull.ticket.at_runtime or bool(pull.progress and pull.progress.bytes_fetched)


def _bytes_due(pulls: Iterable[Pull], copies: int, growth: int = 1) -> int:
    """Each unfinished layer once: the rest of its download, if that lands here, and its unpacked size."""
    layers = {layer.digest: layer for pull in pulls if pull.progress for layer in pull.progress.pending()}
    return sum(
        copies * (layer.bytes_total - layer.bytes_done) + growth * layer.bytes_total
        for layer in layers.values()
    )


def _reserve(thresholds: Iterable[str], total: int) -> int:
    amounts = [0.0]
    for text in thresholds:
        with suppress(ValueError):
            amounts.append(float(text[:-1]) / 100 * total if text.endswith("%") else parse_quantity(text))
    return int(max(amounts) + MARGIN_SHARE * total)
