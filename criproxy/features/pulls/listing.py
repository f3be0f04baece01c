"""Snapshots of the pulls, with each waiting one's place in line."""

import time
from operator import attrgetter

from criproxy.features.pulls.pull import Pull
from criproxy.features.pulls.scheduler import Scheduler
from criproxy.features.pulls.ticket import Phase, Ticket, Wait
from criproxy.features.pulls.view import PullView


class Snapshot:
    """Sorts the queue once, however many pulls are viewed. Don't keep it across an `await`."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._now = time.monotonic()
        self._positions: dict[Ticket, int] = {}

    def view(self, pull: Pull) -> PullView:
        ticket = pull.ticket
        if ticket.phase is not Phase.WAITING:
            return pull.view(self._now)
        if not self._positions:
            in_order = sorted(self._scheduler.waiting, key=attrgetter("rank"))
            self._positions = {waiting: position for position, waiting in enumerate(in_order, 1)}
        return pull.view(self._now, self._positions[ticket], self._scheduler.waits_for(ticket) or Wait.SLOT)
