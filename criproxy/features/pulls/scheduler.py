"""Decides which pulls run, pause and time out. It does no I/O and never waits.

Invariants, after every method:
- No pull is started beyond `maxParallel`, `maxParallelLarge` or its registry's cap. Lowering a cap
  stops nothing that runs.
- No pull waits while it could start.
- A pull is paused at most MAX_PAUSES times, and never if it is opaque.
- A slot is held from RUNNING until `stopped` or `end`.
"""

import itertools
from collections.abc import Callable
from operator import attrgetter

from criproxy.features.pulls.policy import PullSpec
from criproxy.features.pulls.preemption import Gangway
from criproxy.features.pulls.queue import Line
from criproxy.features.pulls.registries import Registries
from criproxy.features.pulls.ticket import Phase, Ticket, Timeout, Wait

MAX_PAUSES = 6
#: A wait this long, or half of `queueTimeout`, is overdue.
OVERDUE_SECONDS = 120.0
#: An overdue pull keeps its large slot this long, even against a higher priority.
OVERDUE_TURN_SECONDS = 60.0
#: Changing places costs a round trip to the registry, so near-equals don't.
WORTH_A_PAUSE = 0.9
#: A healthy opaque pull is as silent as a hung one, so it gets this many times `stallTimeout`.
OPAQUE_STALL_FACTOR = 12


class Scheduler:
    def __init__(
        self, spec: PullSpec, clock: Callable[[], float], on_phase: Callable[[Ticket], None]
    ) -> None:
        """`on_phase` hears of each change of phase, and mustn't call back."""
        self.running: list[Ticket] = []
        self.waiting = Line()
        self.registries = Registries()
        #: Whether one pull's download can block another's, as on containerd 2.
        self.downloads_are_shared = False
        self.disk_is_busy = False
        self._clock = clock
        self._on_phase = on_phase
        self._arrivals = itertools.count()
        self._gangway = Gangway()
        self.configure(spec)

    def configure(self, spec: PullSpec) -> None:
        self.spec = spec
        self._registry_caps = {limit.host: limit.max_parallel for limit in spec.registries}
        self._settle()

    # What happens to a pull

    def submit(self, registry: str, priority: int, *, opaque: bool = False) -> Ticket:
        """The ticket may be RUNNING at once."""
        ticket = Ticket(registry, priority, next(self._arrivals), self._clock(), large=opaque, opaque=opaque)
        self.waiting.add(ticket)
        self._settle()
        return ticket

    def prioritise(self, ticket: Ticket, priority: int) -> None:
        if priority != ticket.priority:
            self._amend(ticket, priority=priority)
            self._settle()

    def measured(self, ticket: Ticket, bytes_left: int) -> None:
        """The first measure decides whether the pull is large."""
        is_first = ticket.bytes_left is None
        large = bytes_left > self.spec.large_above if is_first else ticket.large
        self._amend(ticket, bytes_left=bytes_left, large=large, opaque=False)
        if is_first and ticket.phase is Phase.RUNNING and ticket.needs_large_slot:
            self._contest(ticket)
        self._settle()

    def heard(self, ticket: Ticket, *, advanced: bool) -> None:
        """The pull got further or, if not, has an excuse for its silence."""
        ticket.alive_at = self._clock()
        if advanced:
            ticket.advanced_at = ticket.alive_at

    def cannot_measure(self, ticket: Ticket, *, sent: bool) -> None:
        """It counts as large until `found_present`. If not yet `sent`, it may go back into the queue."""
        was_large = ticket.large
        self._amend(ticket, opaque=True, large=was_large or ticket.bytes_left is None)
        if ticket.phase is Phase.RUNNING and not (sent or was_large) and self._large_excess() > 0:
            self._enter(ticket, Phase.WAITING)
        self._settle()

    def found_present(self, ticket: Ticket) -> None:
        self._amend(ticket, large=False)
        self._settle()

    def stopped(self, ticket: Ticket) -> None:
        """The call of a pull that was told to pause has left the runtime."""
        assert ticket.phase is Phase.STOPPING
        self._enter(ticket, Phase.WAITING)
        self._settle()

    def end(self, ticket: Ticket) -> None:
        if ticket.phase is not Phase.ENDED:
            self._enter(ticket, Phase.ENDED)
            self._settle()

    def tick(self, late_seconds: float = 0.0) -> None:
        """Call it often while there are pulls. Time for which we didn't run is no pull's silence."""
        now, spec = self._clock(), self.spec
        if spec.queue_timeout:
            expired = itertools.takewhile(lambda t: now - t.since >= spec.queue_timeout, self.waiting)
            for ticket in list(expired):
                ticket.timeout, ticket.held_for = Timeout.QUEUE, self.waits_for(ticket)
                self._enter(ticket, Phase.ENDED)
        for ticket in self._active():
            ticket.alive_at = min(ticket.alive_at + late_seconds, now)
            if 0 < spec.pull_timeout <= ticket.pull_seconds(now):
                ticket.timeout = Timeout.PULL
            elif 0 < spec.stall_timeout <= now - ticket.alive_at and not (
                ticket.opaque or ticket.is_unpacking
            ):
                ticket.timeout = Timeout.STALL
            if ticket.timeout:
                self._enter(ticket, Phase.STOPPING)
        if self._is_jammed(now):
            oldest = self.running[0]
            oldest.timeout = Timeout.STALL
            self._enter(oldest, Phase.STOPPING)
        self._settle()

    def waits_for(self, ticket: Ticket) -> Wait | None:
        """What keeps a waiting pull from starting, the most lasting cause first."""
        if self.registries.is_cooling(ticket.registry, self._clock()):
            return Wait.COOL_DOWN
        if self._registry_is_full(ticket.registry):
            return Wait.REGISTRY_SLOT
        if self._gangway.holds(ticket):
            return Wait.NEWCOMERS
        if ticket.needs_large_slot and self._large_excess() >= 0 and self._large_cap < self.spec.max_parallel:
            return Wait.LARGE_SLOT
        if len(self.running) >= self.spec.max_parallel:
            return Wait.SLOT
        return Wait.DISK if self.disk_is_busy and self.running else None

    # Decisions

    def _settle(self) -> None:
        self._admit()
        if self.downloads_are_shared or self._gangway.is_open:
            self._gangway.update(self.running, self._pausable(), self._clock())
            for ticket in filter(self._gangway.holds, self._pausable()):
                self._pause(ticket, Wait.NEWCOMERS)
        if self.disk_is_busy:
            downloads = [ticket for ticket in self._active() if not ticket.is_unpacking]
            best = min(downloads, key=attrgetter("rank"), default=None)
            for ticket in self._pausable():
                if ticket is not best:
                    self._pause(ticket, Wait.DISK)
        self._admit()
        self._challenge()

    def _admit(self) -> None:
        overdue_seconds = min(OVERDUE_SECONDS, self.spec.queue_timeout / 2 or OVERDUE_SECONDS)
        while len(self.running) < self.spec.max_parallel and (
            ticket := self.waiting.take(lambda t: not self.waits_for(t), self._clock() - overdue_seconds)
        ):
            self._start(ticket)

    def _contest(self, newcomer: Ticket) -> None:
        """A running pull turned out to be large. If that is one too many, it or a worse one pauses."""
        if self._large_excess() > 0:
            pausable = self._pausable()
            loser = _displaced_by(newcomer, pausable, self._clock()) or newcomer
            if loser in pausable:
                self._pause(loser, Wait.LARGE_SLOT)

    def _challenge(self) -> None:
        """A paused pull gets better by a change of priority, or when another fetches its layers."""
        if self._large_excess() != 0 or self.disk_is_busy or len(self.running) > self.spec.max_parallel:
            return
        challenger = self.waiting.best(lambda ticket: self.waits_for(ticket) is Wait.LARGE_SLOT)
        if challenger and (loser := _displaced_by(challenger, self._pausable(), self._clock())):
            self._pause(loser, Wait.LARGE_SLOT)
            self._admit()

    def _is_jammed(self, now: float) -> bool:
        """Whether pulls wait for slots, and all that run are opaque and have been silent for very long."""
        limit_seconds = OPAQUE_STALL_FACTOR * self.spec.stall_timeout
        return bool(
            self.running
            and all(
                ticket.opaque
                and ticket.phase is Phase.RUNNING
                and 0 < limit_seconds <= now - ticket.advanced_at
                for ticket in self.running
            )
            and self.waiting.best(lambda ticket: self.waits_for(ticket) not in (None, Wait.COOL_DOWN))
        )

    def _pausable(self) -> list[Ticket]:
        now = self._clock()
        return [
            ticket
            for ticket in self._active()
            if self.spec.preempt
            and ticket.needs_large_slot
            and not ticket.opaque
            and ticket.pauses < MAX_PAUSES
            and not self.registries.is_cooling(ticket.registry, now)
            and not self.registries.is_lossy(ticket.registry, now)
        ]

    @property
    def _large_cap(self) -> int:
        return min(self.spec.max_parallel_large, self.spec.max_parallel)

    def _large_excess(self) -> int:
        """Negative while a large slot is free."""
        return sum(ticket.needs_large_slot for ticket in self._active()) - self._large_cap

    def _registry_is_full(self, registry: str) -> bool:
        cap = self._registry_caps.get(registry)
        return cap is not None and sum(ticket.registry == registry for ticket in self.running) >= cap

    def _active(self) -> list[Ticket]:
        return [ticket for ticket in self.running if ticket.phase is Phase.RUNNING]

    # Changes

    def _amend(self, ticket: Ticket, **fields: object) -> None:
        def change() -> None:
            for name, value in fields.items():
                setattr(ticket, name, value)

        if ticket.phase is Phase.WAITING:
            self.waiting.amend(ticket, change)
        else:
            change()

    def _start(self, ticket: Ticket) -> None:
        now = self._clock()
        ticket.waited_seconds = ticket.queue_seconds(now)
        ticket.phase = Phase.RUNNING
        ticket.since = ticket.alive_at = ticket.advanced_at = now
        self.running.append(ticket)
        self._on_phase(ticket)

    def _pause(self, ticket: Ticket, reason: Wait) -> None:
        ticket.pauses += 1
        ticket.held_for = reason
        self._enter(ticket, Phase.STOPPING)

    def _enter(self, ticket: Ticket, phase: Phase) -> None:
        if phase is not Phase.STOPPING:
            now = self._clock()
            (self.running if ticket.at_runtime else self.waiting).remove(ticket)
            ticket.waited_seconds, ticket.ran_seconds = ticket.queue_seconds(now), ticket.pull_seconds(now)
            ticket.since = now
        ticket.phase = phase
        if phase is Phase.WAITING:
            self.waiting.add(ticket)
        self._on_phase(ticket)


def _displaced_by(challenger: Ticket, holders: list[Ticket], now: float) -> Ticket | None:
    """The worst of the holders that the challenger beats clearly."""

    def loses(holder: Ticket) -> bool:
        if holder.aged and now - holder.since < OVERDUE_TURN_SECONDS:
            return False
        if holder.priority != challenger.priority:
            return holder.priority < challenger.priority
        return not holder.aged and challenger.rank[1] < WORTH_A_PAUSE * holder.rank[1]

    return max(filter(loses, holders), key=attrgetter("rank"), default=None)
