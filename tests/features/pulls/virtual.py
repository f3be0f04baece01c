"""A scheduler on a virtual clock, whose pulls stop the moment that they are told to."""

from criproxy.features.pulls.policy import PullSpec
from criproxy.features.pulls.scheduler import Scheduler
from criproxy.features.pulls.ticket import Phase


class VirtualNode:
    def __init__(self, **spec):
        self.now = 0.0
        self.tickets = {}
        self.scheduler = Scheduler(PullSpec(large_above=10, **spec), lambda: self.now, lambda ticket: None)

    def __getitem__(self, name):
        return self.tickets[name]

    def submit(self, name, size=None, *, priority=0, registry="r", opaque=False):
        self.tickets[name] = self.scheduler.submit(registry, priority, opaque=opaque)
        if size is not None:
            self.measure(name, size)
        return self[name]

    def measure(self, name, bytes_left):
        self.scheduler.heard(self[name], advanced=True)
        self.scheduler.measured(self[name], bytes_left)
        self._obey()

    def end(self, name):
        self.scheduler.end(self[name])
        self._obey()

    def advance(self, seconds, moving=()):
        self.now += seconds
        for name in moving:
            self.scheduler.heard(self[name], advanced=True)
        self.scheduler.tick()
        self._obey()

    @property
    def running(self):
        return [name for name, ticket in self.tickets.items() if ticket.at_runtime]

    def waits_for(self, name):
        assert self[name].phase is Phase.WAITING
        return self.scheduler.waits_for(self[name])

    def _obey(self):
        while stopping := [ticket for ticket in self.scheduler.running if ticket.phase is Phase.STOPPING]:
            (self.scheduler.end if stopping[0].timeout else self.scheduler.stopped)(stopping[0])
