"""Whatever happens in whatever order: no cap is exceeded, no slot leaks or idles, and every pull ends."""

import math

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from criproxy.features.pulls.policy import PullSpec
from criproxy.features.pulls.scheduling.scheduler import MAX_PAUSES, Scheduler
from criproxy.features.pulls.scheduling.ticket import Phase, Reading, Ticket

MIB = 2**20
REGISTRIES = st.sampled_from(["a", "b"])
PRIORITIES = st.sampled_from([0, 0, 0, 1, -1])
SIZES = st.sampled_from([0, 5, 20, 100, 500, 3000])
PICKS = st.integers(0, 20)
SPECS = st.builds(
    PullSpec,
    max_parallel=st.sampled_from([3, 1, 2, 5, None]),
    max_parallel_large=st.sampled_from([1, 1, 2, 9, None, None]),
    large_above=st.sampled_from([10 * MIB, None]),
    preempt=st.sampled_from([True, True, False]),
    queue_timeout=st.sampled_from([0.0, 300.0]),
    stall_timeout=st.sampled_from([0.0, 60.0]),
    pull_timeout=st.sampled_from([0.0, 400.0]),
    registries=st.sampled_from(
        [(), ({"host": "a", "max_parallel": 1},), ({"host": "a", "max_parallel": 2},)]
    ),
)


class Pulls(RuleBasedStateMachine):
    @initialize(spec=SPECS, shared=st.booleans())
    def start(self, spec, shared):
        self.now, self.tickets = 0.0, []
        self.scheduler = Scheduler(spec, lambda: self.now)
        gauge = self.scheduler.link.gauge
        gauge.slots, gauge.slots_are_shared = 3, shared

    @invariant()
    def a_step_exceeds_no_limit_and_leaves_no_slot_idle(self):
        before = {ticket: ticket.phase for ticket in self.tickets}
        self.scheduler.step(self.tickets)
        for ticket in self.tickets:
            if (before[ticket], ticket.phase) == (Phase.WAITING, Phase.RUNNING):
                self.check_start(ticket)
            elif (before[ticket], ticket.phase) == (Phase.RUNNING, Phase.STOPPING) and not ticket.timeout:
                assert self.scheduler.spec.preempt
                assert ticket.reading.opened
                assert not ticket.opaque
                assert ticket.pauses <= MAX_PAUSES
                assert ticket.registry not in self.scheduler.registries.lossy(self.now)
        reasons = {t.held_for for t in self.tickets if t.phase is Phase.WAITING and not t.timeout}
        assert None not in reasons
        assert self.at_runtime() or not reasons

    def check_start(self, ticket):
        spec, at_runtime = self.scheduler.spec, self.at_runtime()
        large = [t for t in at_runtime if t.phase is Phase.RUNNING and t.needs_large_slot]
        assert len(at_runtime) <= (1 if self.scheduler.disk_is_busy else spec.max_parallel or math.inf)
        assert ticket not in large or len(large) <= (spec.max_parallel_large or math.inf)
        for limit in spec.registries:
            same = sum(other.registry == limit.host for other in at_runtime)
            assert ticket.registry != limit.host or same <= limit.max_parallel

    def at_runtime(self):
        return [ticket for ticket in self.tickets if ticket.at_runtime]

    def read(self, ticket, bytes_left, fetched=0):
        ticket.alive_at = ticket.advanced_at = self.now
        reading = Reading(
            (bytes_left,) if bytes_left else (), opened=int(bytes_left > 0), streams=int(fetched > 0)
        )
        self.scheduler.read(ticket, reading, fetched)

    def pick(self, index, *phases):
        found = [ticket for ticket in self.tickets if ticket.phase in phases]
        return [found[index % len(found)]] if found else []

    @rule(
        registry=REGISTRIES,
        priority=PRIORITIES,
        opaque=st.sampled_from([False] * 4 + [True]),
        count=st.integers(1, 3),
    )
    def submit(self, registry, priority, opaque, count):
        self.tickets += [
            Ticket(registry, 0, priority, self.now, self.now, opaque=opaque, large=opaque)
            for _ in range(count)
        ]

    @rule(sizes=st.lists(SIZES, min_size=1, max_size=4))
    def size_newcomers(self, sizes):
        unsized = [t for t in self.tickets if t.at_runtime and t.bytes_left is None and not t.opaque]
        for ticket, size in zip(unsized, sizes, strict=False):
            self.read(ticket, size * MIB)

    @rule(index=PICKS, share=st.sampled_from([0, 0.1, 0.9]))
    def fetch(self, index, share):
        for ticket in self.pick(index, *Phase):
            if ticket.bytes_left:
                self.read(ticket, int(ticket.bytes_left * share))

    @rule()
    def obey(self):
        self.tickets = [ticket for ticket in self.tickets if not ticket.timeout]
        for ticket in [ticket for ticket in self.tickets if ticket.phase is Phase.STOPPING]:
            ticket.enter(Phase.WAITING, self.now)

    @rule(index=PICKS)
    def finish_or_cancel(self, index):
        for ticket in self.pick(index, *Phase):
            self.tickets.remove(ticket)

    @rule(index=PICKS, priority=PRIORITIES)
    def prioritise(self, index, priority):
        for ticket in self.pick(index, *Phase):
            ticket.priority = priority

    @rule(index=PICKS)
    def lose_sight(self, index):
        for ticket in self.pick(index, Phase.RUNNING, Phase.STOPPING):
            ticket.opaque = True

    @rule(spec=SPECS)
    def reload(self, spec):
        self.scheduler.spec = spec

    @rule(registry=REGISTRIES, lossy=st.sampled_from([False, False, True]))
    def registry_trouble(self, registry, lossy):
        if lossy:
            self.scheduler.registries[registry].lossy_until = math.inf
        else:
            self.scheduler.registries.note_rate_limit(registry, 0, self.now)

    @rule(
        seconds=st.sampled_from([0.5, 0.5, 3, 130]),
        busy=st.sampled_from([False] * 4 + [True]),
        moving=st.booleans(),
    )
    def tick(self, seconds, busy, moving):
        self.now += seconds
        self.scheduler.disk_is_busy = busy
        for ticket in self.at_runtime() if moving else ():
            if ticket.bytes_left:
                fetched = min(4 * MIB, ticket.bytes_left)
                self.read(ticket, ticket.bytes_left - fetched, fetched)

    def teardown(self):
        """Every pull ends once the runtime does its part, with no help from time-outs."""
        if not hasattr(self, "scheduler"):
            return
        self.obey()
        self.scheduler.spec = self.scheduler.spec.model_copy(update={"queue_timeout": 0})
        for _ in range(len(self.tickets) + 1):
            self.tick(200, busy=False, moving=True)
            self.scheduler.step(self.tickets)
            self.tickets = [ticket for ticket in self.tickets if not ticket.at_runtime]
        assert self.tickets == []


TestPulls = Pulls.TestCase
TestPulls.settings = settings(max_examples=120, stateful_step_count=60)
