"""Pulls over a simulated link, on a virtual clock: through the real scheduler, or all left to share it.

It follows containerd: three requests find an image's size and one begins each layer, a pull fetches three
layers at once, and bytes show a MiB at a time. With `shared_slots`, three downloads serve the whole node.
"""

import math
import random
from collections import Counter
from dataclasses import dataclass, field

from criproxy.features.pulls.policy import PullSpec
from criproxy.features.pulls.scheduling.scheduler import Scheduler
from criproxy.features.pulls.scheduling.ticket import Phase, Reading, Ticket
from criproxy.runtimes.progress import Progress, Resumption

MIB = 2**20
STEP_SECONDS = 0.05
SLOTS = 3
HASHED_MIB_PER_SECOND = 500


@dataclass(frozen=True)
class Registry:
    name: str = "r"
    #: Of each request. Infinite for one that never answers.
    latency: float = 0.0
    #: MiB/s, in all and for each connection.
    rate: float = math.inf
    each: float = math.inf
    ignores_range: bool = False


@dataclass(frozen=True)
class Image:
    at: float
    layers: tuple[float, ...]
    registry: Registry = Registry()
    priority: int = 0


@dataclass(frozen=True)
class Scene:
    rate: float
    images: tuple[Image, ...]
    shared_slots: bool = False
    #: On a busy node, this share of the looks at a pull come too late to count.
    missed: float = 0.0


@dataclass(eq=False)
class _Blob:
    size: float
    done: float = 0.0
    #: Of its open download: the seconds until bytes come, and what must be read again first.
    delay: float = 0.0
    skip: float = 0.0
    seen: float = 0.0


@dataclass(eq=False)
class _Pull:
    image: Image
    ticket: Ticket
    documents: list = field(default_factory=lambda: [_Blob(0), _Blob(0)])
    layers: list = field(default_factory=list)
    resolve_seconds: float | None = None
    opened: list = field(default_factory=list)
    ended_at: float | None = None
    resumption: Resumption | None = None

    def __post_init__(self):
        self.progress = Progress((str(n), math.ceil(blob.size * MIB)) for n, blob in enumerate(self.layers))
        for layer in self.progress.layers.values():
            layer.own = True


class Run:
    def __init__(self, scene, scheduled=True, trace=None):
        self.scene, self.now, self.trace = scene, 0.0, trace
        self.scheduler = Scheduler(PullSpec(stall_timeout=0), lambda: self.now) if scheduled else None
        self.pulls = [
            _Pull(
                image,
                Ticket(image.registry.name, 0, image.priority, image.at, image.at),
                layers=[_Blob(size) for size in image.layers],
            )
            for image in scene.images
        ]
        self._line = []  # of (pull, blob), for the download slots
        if self.scheduler:
            gauge = self.scheduler.link.gauge
            gauge.slots, gauge.slots_are_shared = SLOTS, scene.shared_slots
        due = [pull for pull in self.pulls if pull.image.registry.latency < math.inf]
        steps, self._draw = 0, random.Random(repr(scene))
        while any(pull.ended_at is None for pull in due):
            live = [p for p in self.pulls if p.image.at <= self.now + 1e-9 and p.ended_at is None]
            self._decide(live, sample=steps % 2 == 0)
            steps += 1
            self.now = steps * STEP_SECONDS
            self._move([pull for pull in live if pull.ticket.at_runtime])
        self.seconds = [pull.ended_at - pull.image.at for pull in due]
        self.mean = sum(self.seconds) / len(due)
        self.last = max(pull.ended_at for pull in due) - min(pull.image.at for pull in due)
        self.pauses = sum(pull.ticket.pauses for pull in self.pulls)

    def _decide(self, live, sample):
        if self.scheduler:
            for pull in live:
                if sample and pull.ticket.at_runtime and self._draw.random() >= self.scene.missed:
                    self._read(pull)
            if sample or not all(pull.ticket.at_runtime or pull.ticket.held_for for pull in live):
                self.scheduler.step([pull.ticket for pull in live])
        for pull in live:
            ticket = pull.ticket
            if not (self.scheduler or ticket.at_runtime):
                ticket.enter(Phase.RUNNING, self.now)
            if ticket.phase is Phase.STOPPING:
                self._line = [entry for entry in self._line if entry[0] is not pull]
                pull.opened, pull.resolve_seconds = [], None
                self._read(pull, flushed=True)
                gauge = self.scheduler.link.gauge
                pull.resumption = pull.progress.interrupt(gauge.price(ticket), gauge.request_seconds(ticket))
                ticket.enter(Phase.WAITING, self.now)
                self._note(pull, "paused")
            elif ticket.at_runtime and pull.resolve_seconds is None:
                pull.resolve_seconds = pull.image.registry.latency
                self._note(pull, "sent")

    def _note(self, pull, what):
        if self.trace:
            self.trace(self, pull, what)

    def _read(self, pull, flushed=False):
        fetched, offsets = 0, {}
        for number, blob in enumerate(pull.layers):
            seen = blob.done if flushed or blob.done == blob.size else blob.seen + int(blob.done - blob.seen)
            if seen > blob.seen:
                offsets[str(number)] = math.ceil(seen * MIB)
            fetched, blob.seen = fetched + seen - blob.seen, seen
        left = [blob for blob in pull.layers if blob.seen < blob.size]
        reading = Reading(
            None if pull.documents else tuple(math.ceil((blob.size - blob.seen) * MIB) for blob in left),
            partial_bytes=int(sum(blob.seen for blob in left) * MIB),
            opened=len(pull.opened),
            streams=min(sum(blob.seen > 0 for blob in pull.opened), SLOTS),
        )
        is_new = pull.ticket.bytes_left is None and not pull.documents
        self.scheduler.read(pull.ticket, reading, int(fetched * MIB))
        ticket, resumption = pull.ticket, pull.resumption
        if offsets and resumption and not resumption.is_over:  # as the sampler does
            resumes = resumption.verdict(offsets, self.now - ticket.since, self.now - ticket.advanced_at)
            if resumes is not None:
                self.scheduler.registries.learn(ticket.registry, self.now, resumes=resumes)
        if fetched or is_new:
            ticket.advanced_at = self.now
        if not pull.documents:
            pull.progress.advance(offsets)
            pull.progress.mark(self.now)

    def _move(self, running):
        for pull in running:
            pull.resolve_seconds -= STEP_SECONDS
            if pull.resolve_seconds < 1e-9:
                self._open(pull)
        flowing = []
        for pull, blob in self._line[: SLOTS if self.scene.shared_slots else None]:
            blob.delay -= STEP_SECONDS
            if blob.delay < -1e-9:
                flowing.append((pull, blob))
        for (pull, blob), rate in self._rates(flowing).items():
            amount = rate * STEP_SECONDS
            blob.skip, amount = max(blob.skip - amount, 0), max(amount - blob.skip, 0)
            blob.done = min(blob.done + amount, blob.size)
            if blob.done == blob.size:
                self._line.remove((pull, blob))
                pull.opened.remove(blob)
                if blob in pull.documents:
                    pull.documents.remove(blob)
        for pull in running:
            if (
                pull.resolve_seconds < 1e-9
                and all(b.done == b.size for b in pull.layers)
                and not pull.documents
            ):
                if self.scheduler:
                    self._read(pull)
                pull.ended_at = self.now
                self._note(pull, "ended")

    def _open(self, pull):
        registry = pull.image.registry
        wanted = pull.documents[:1] or [blob for blob in pull.layers if blob.done < blob.size]
        for blob in wanted[: None if self.scene.shared_slots else SLOTS]:
            if blob not in pull.opened:
                blob.delay = registry.latency + blob.done / HASHED_MIB_PER_SECOND
                blob.skip = blob.done if registry.ignores_range else 0
                pull.opened.append(blob)
                self._line.append((pull, blob))

    def _rates(self, flowing):
        """Connections share evenly, and what one can't use goes to the others."""
        counts = Counter(pull.image.registry.name for pull, _ in flowing)

        def cap(entry):
            registry = entry[0].image.registry
            return min(registry.each, registry.rate / counts[registry.name])

        rates, left = {}, self.scene.rate
        for index, entry in enumerate(sorted(flowing, key=cap)):
            rates[entry] = min(cap(entry), left / (len(flowing) - index))
            left -= rates[entry]
        return rates
