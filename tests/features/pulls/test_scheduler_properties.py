"""Whatever happens in whatever order: no cap is exceeded, no slot leaks or idles, and every pull ends."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from criproxy.features.pulls.policy import PullSpec
from criproxy.features.pulls.scheduler import MAX_PAUSES, Scheduler
from criproxy.features.pulls.ticket import Phase, Wait

REGISTRIES = st.sampled_from(["a", "b"])
PRIORITIES = st.sampled_from([0, 0, 0, 1, -1])
SIZES = st.sampled_from([0, 5, 20, 100, 500, 3000])
PICKS = st.integers(0, 20)
SPECS = st.builds(
    PullSpec,
    max_parallel=st.sampled_from([3, 1, 2, 5]),
    max_parallel_large=st.sampled_from([1, 1, 2, 9]),
    large_above=st.just(10),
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
        #: Kept from the changes of phase alone, as the pulls' tasks would.
        self.at_runtime = set()
        self.scheduler = Scheduler(spec, lambda: self.now, self.heard)
        self.scheduler.downloads_are_shared = shared

    def heard(self, ticket):
        spec = self.scheduler.spec
        if ticket.phase is Phase.RUNNING:
            self.at_runtime.add(ticket)
            assert len(self.at_runtime) <= (1 if self.scheduler.disk_is_busy else spec.max_parallel)
            assert not self.scheduler.registries.is_cooling(ticket.registry, self.now)
            assert not ticket.needs_large_slot or len(self.large()) <= spec.max_parallel_large
            for limit in spec.registries:
                same = sum(other.registry == limit.host for other in self.at_runtime)
                assert ticket.registry != limit.host or same <= limit.max_parallel
        elif ticket.phase is not Phase.STOPPING:
            self.at_runtime.discard(ticket)
        elif not ticket.timeout:
            assert spec.preempt
            assert ticket.large
            assert not ticket.opaque
            assert ticket.pauses <= MAX_PAUSES
            assert not self.scheduler.registries.is_lossy(ticket.registry, self.now)

    def large(self):
        return [t for t in self.at_runtime if t.phase is Phase.RUNNING and t.needs_large_slot]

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
        self.tickets += [self.scheduler.submit(registry, priority, opaque=opaque) for _ in range(count)]

    @rule(sizes=st.lists(SIZES, min_size=1, max_size=4))
    def size_newcomers(self, sizes):
        unsized = [t for t in self.tickets if t.at_runtime and t.bytes_left is None and not t.opaque]
        for ticket, size in zip(unsized, sizes, strict=False):
            before, spec = len(self.large()), self.scheduler.spec
            registries = self.scheduler.registries
            may_pause = spec.preempt and ticket.registry not in registries.lossy(
                self.now
            ) + registries.cooling(self.now)
            self.scheduler.measured(ticket, size)
            assert not may_pause or len(self.large()) <= max(before, spec.max_parallel_large)

    @rule(index=PICKS, share=st.sampled_from([0, 0.1, 0.9]))
    def fetch(self, index, share):
        for ticket in self.pick(index, Phase.RUNNING, Phase.STOPPING, Phase.WAITING):
            if ticket.bytes_left:
                self.scheduler.measured(ticket, int(ticket.bytes_left * share))

    @rule()
    def obey(self):
        for ticket in [ticket for ticket in self.tickets if ticket.phase is Phase.STOPPING]:
            (self.scheduler.end if ticket.timeout else self.scheduler.stopped)(ticket)

    @rule(index=PICKS)
    def finish_or_cancel(self, index):
        for ticket in self.pick(index, *Phase):
            self.scheduler.end(ticket)

    @rule(index=PICKS, priority=PRIORITIES)
    def prioritise(self, index, priority):
        for ticket in self.pick(index, *Phase):
            self.scheduler.prioritise(ticket, priority)

    @rule(index=PICKS, sent=st.booleans(), present=st.booleans())
    def lose_sight(self, index, sent, present):
        for ticket in self.pick(index, Phase.RUNNING, Phase.STOPPING):
            self.scheduler.cannot_measure(ticket, sent=sent)
            if present and ticket.bytes_left is None:
                self.scheduler.found_present(ticket)

    @rule(spec=SPECS)
    def reload(self, spec):
        self.scheduler.configure(spec)

    @rule(registry=REGISTRIES, trouble=st.sampled_from(["cool_down", "cool_down", "lost_bytes"]))
    def registry_trouble(self, registry, trouble):
        getattr(self.scheduler.registries, trouble)(registry, self.now)

    @rule(
        seconds=st.sampled_from([0.5, 0.5, 3, 130]),
        busy=st.sampled_from([False] * 4 + [True]),
        moving=st.booleans(),
    )
    def tick(self, seconds, busy, moving):
        self.now += seconds
        self.scheduler.disk_is_busy = busy
        for ticket in self.large() if moving else ():
            self.scheduler.heard(ticket, advanced=True)
        self.scheduler.tick()

    @invariant()
    def no_slot_leaks_or_idles(self):
        assert set(self.scheduler.running) == self.at_runtime == {t for t in self.tickets if t.at_runtime}
        waiting = [ticket for ticket in self.tickets if ticket.phase is Phase.WAITING]
        assert set(self.scheduler.waiting) == set(waiting)
        assert self.scheduler.waiting.paused == sum(ticket.pauses > 0 for ticket in waiting)
        reasons = {self.scheduler.waits_for(ticket) for ticket in waiting}
        assert None not in reasons
        assert self.at_runtime or reasons <= {Wait.COOL_DOWN}

    def teardown(self):
        """Every pull ends once the runtime does its part, with no help from time-outs."""
        if not hasattr(self, "scheduler"):
            return
        self.scheduler.configure(self.scheduler.spec.model_copy(update={"queue_timeout": 0}))
        for _ in range(len(self.tickets) + 1):
            self.obey()
            self.tick(200, busy=False, moving=True)
            for ticket in list(self.scheduler.running):
                self.scheduler.end(ticket)
        assert all(ticket.phase is Phase.ENDED for ticket in self.tickets)
        assert [*self.scheduler.running, *self.scheduler.waiting] == []


TestPulls = Pulls.TestCase
TestPulls.settings = settings(max_examples=120, stateful_step_count=60)
