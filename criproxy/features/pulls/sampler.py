"""Samples a pull while it is at the runtime, and tells the scheduler and the other pulls what it saw."""

import asyncio
import time
from collections.abc import Mapping

from criproxy.cri.client import LookupFailed
from criproxy.features.pulls.notices import BytesFetched, PullSized, ResumeLostBytes
from criproxy.features.pulls.pull import Pull
from criproxy.features.pulls.scheduler import Scheduler
from criproxy.features.pulls.sharing import Sharing
from criproxy.notices.bus import Notices
from criproxy.relay.call import Code
from criproxy.runtimes.containerd.leases import Lease
from criproxy.runtimes.containerd.tracker import Sample, Tracker
from criproxy.runtimes.progress import Progress, Resumption

FASTEST_SECONDS = 0.03
USUAL_SECONDS = 0.25
#: After this many samples fail in a row, the pull counts as one that can't be measured.
MAX_FAILURES = 5


class Follower:
    def __init__(
        self, pull: Pull, tracker: Tracker, scheduler: Scheduler, notices: Notices, sharing: Sharing
    ) -> None:
        self._pull = pull
        self._ticket = pull.ticket
        self._tracker = tracker
        self._scheduler = scheduler
        self._notices = notices
        self._sharing = sharing
        self._failures = 0
        self._bytes_reported = 0
        self._resolve_seconds = 0.0
        self._resumption: Resumption | None = None

    async def follow(self, lease: Lease) -> None:
        """Until cancelled, or until the lease is old."""
        self._tracker.restart()
        while not lease.is_old:
            await asyncio.sleep(self._pause_seconds())
            # A resumed pull may find that its tag has moved, and have bytes to fetch after all.
            if not self._ticket.is_unpacking or self._ticket.pauses:
                await self.look(lease)

    async def look(self, lease: Lease) -> None:
        try:
            sample = await self._tracker.sample(lease.id)
        except LookupFailed as error:
            self._failures += 1
            self._scheduler.heard(self._ticket, advanced=False)  # our blindness is not the pull's stall
            if self._failures == MAX_FAILURES or error.code is Code.UNIMPLEMENTED:
                self._scheduler.cannot_measure(self._ticket, sent=True)
        else:
            self._failures = 0
            self._take(sample)

    def stop(self, *, finished: bool) -> None:
        if (progress := self._pull.progress) is None:
            return
        if finished:
            offsets = {layer.digest: layer.bytes_total for layer in progress.layers.values()}
            progress.advance(offsets, sampled=True)
            self._publish(progress, offsets)
        else:
            self._resumption = progress.interrupt(self._resolve_seconds)

    def _pause_seconds(self) -> float:
        """Short when a decision is near: while the size is awaited, or a large slot is soon free."""
        progress = self._pull.progress
        if self._failures or self._ticket.is_unpacking:
            return 4 * USUAL_SECONDS
        if progress is None:
            wanted = (time.monotonic() - self._ticket.since) / 5
        elif not self._ticket.large:
            wanted = USUAL_SECONDS
        else:
            wanted = (
                USUAL_SECONDS / 2
                if progress.bytes_per_second is None
                else progress.seconds_left or USUAL_SECONDS
            )
        return min(max(wanted, FASTEST_SECONDS), USUAL_SECONDS)

    def _take(self, sample: Sample) -> None:
        pull, ticket, now = self._pull, self._ticket, time.monotonic()
        progress = self._tracker.progress
        is_new = progress is not pull.progress
        pull.progress, pull.awaits_shared_layer = progress, sample.shares
        if is_new or sample.offsets:
            self._check_resumption(sample, now)
            self._scheduler.heard(ticket, advanced=True)
        elif self._is_behind_another(sample):
            self._scheduler.heard(ticket, advanced=False)
        if progress is None:
            return
        progress.mark(now)
        self._scheduler.measured(ticket, progress.bytes_left)
        if is_new:
            self._sharing.add(pull, (layer.digest for layer in progress.pending()))
            self._bytes_reported = 0
            self._resolve_seconds = now - ticket.since
            self._notices.publish(
                PullSized(
                    id=pull.id,
                    bytes_total=progress.bytes_total,
                    bytes_left=progress.bytes_left,
                    large=ticket.large,
                )
            )
        self._publish(progress, sample.offsets)

    def _is_behind_another(self, sample: Sample) -> bool:
        progress = self._pull.progress
        if sample.others_advanced and (progress is None or self._scheduler.downloads_are_shared):
            return True
        # containerd makes a pull wait while another works on a layer of both, be it only to unpack it.
        return progress is not None and any(
            other.ticket.at_runtime and (sample.others_advanced or other.ticket.is_unpacking)
            for other in self._sharing.others(self._pull, progress.layers)
        )

    def _check_resumption(self, sample: Sample, now: float) -> None:
        resumption, ticket = self._resumption, self._ticket
        if resumption is None:
            return
        if resumption.started_over(sample.offsets) or resumption.stood_still(now - ticket.alive_at):
            self._scheduler.registries.lost_bytes(ticket.registry, now)
            self._notices.publish(ResumeLostBytes(registry=ticket.registry))
            self._resumption = None
        elif resumption.went_on(sample.offsets):
            self._resumption = None

    def _publish(self, progress: Progress, offsets: Mapping[str, int]) -> None:
        if count := progress.bytes_fetched - self._bytes_reported:
            self._notices.publish(BytesFetched(registry=self._ticket.registry, count=count))
            self._bytes_reported += count
        # A paused pull takes no samples, but the layers that it shares with this one still arrive.
        fetched = {digest: offset for digest, offset in offsets.items() if progress.layers[digest].own}
        whole = {digest for digest in fetched if progress.layers[digest].is_complete}
        for other in self._sharing.others(self._pull, fetched):
            if other.progress and other.progress.advance(fetched) and whole & other.progress.layers.keys():
                self._scheduler.measured(other.ticket, other.progress.bytes_left)
