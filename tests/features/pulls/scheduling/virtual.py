"""A scheduler on a virtual clock, whose pulls stop the moment that they are told to."""

from criproxy.features.pulls.policy import PullSpec
from criproxy.features.pulls.scheduling.scheduler import Scheduler
from criproxy.features.pulls.scheduling.ticket import Phase, Reading, Ticket


class VirtualNode:
    def __init__(self, **spec):
        self.now = 0.0
        self.tickets = {}
        self.live = []
        self.scheduler = Scheduler(PullSpec(large_above=10, **spec), lambda: self.now)

    def __getitem__(self, name):
        return self.tickets[name]

    def submit(self, name, size=None, *, priority=0, registry="r", account=0, step=True, **fields):
        self.tickets[name] = Ticket(registry, account, priority, self.now, self.now, **fields)
        self.live.append(self[name])
        if step:
            self.step()
        if size is not None:
            self.measure(name, size)
        return self[name]

    def read(self, name, bytes_left, opened=1):
        ticket = self[name]
        ticket.alive_at = ticket.advanced_at = self.now
        self.scheduler.read(ticket, Reading((bytes_left,), opened=opened if bytes_left else 0))

    def measure(self, name, bytes_left, **options):
        self.read(name, bytes_left, **options)
        self.step()

    def end(self, name):
        self.live.remove(self[name])
        self.step()

    def advance(self, seconds, moving=()):
        self.now += seconds
        for name in moving:
            self[name].alive_at = self[name].advanced_at = self.now
        self.step()

    @property
    def running(self):
        return [name for name, ticket in self.tickets.items() if ticket.at_runtime and ticket in self.live]

    def waits_for(self, name):
        assert self[name].phase is Phase.WAITING
        return self[name].held_for

    def step(self, late_seconds=0):
        """Until nothing changes. A resumed pull opens its layer at once."""
        before = None
        while before != (before := [(ticket.phase, ticket.held_for) for ticket in self.live]):
            self.scheduler.step(self.live, late_seconds)
            late_seconds = 0
            self.live = [ticket for ticket in self.live if not ticket.timeout]
            for ticket in self.live:
                if ticket.phase is Phase.STOPPING:
                    ticket.enter(Phase.WAITING, self.now)
                elif ticket.at_runtime and ticket.pauses and ticket.bytes_left and not ticket.reading.opened:
                    self.scheduler.read(ticket, Reading((ticket.bytes_left,), opened=1))
