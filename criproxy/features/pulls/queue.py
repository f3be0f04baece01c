"""The waiting pulls, in lanes whose members are blocked or free together.

Choosing the next pull looks only at the head of each lane, so its cost doesn't grow with the queue.
"""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Callable, Iterator
from operator import attrgetter

from criproxy.features.pulls.ticket import Rank, Ticket

_RANK: Callable[[Ticket], Rank] = attrgetter("rank")


class _Lane:
    def __init__(self) -> None:
        self.by_rank: list[Ticket] = []
        self.by_age: OrderedDict[Ticket, None] = OrderedDict()
        #: It last competed for a slot that went by age, so its next one goes by rank.
        self.rank_is_due = False

    @property
    def oldest(self) -> Ticket:
        return next(iter(self.by_age))


class Line:
    """A ticket's rank and lane must not change while it is in line: use `amend`."""

    def __init__(self) -> None:
        self._lanes: dict[tuple[str, bool], _Lane] = {}
        self._by_age: OrderedDict[Ticket, None] = OrderedDict()
        self.paused = 0

    def __len__(self) -> int:
        return len(self._by_age)

    def __iter__(self) -> Iterator[Ticket]:
        """The longest wait first."""
        return iter(self._by_age)

    def add(self, ticket: Ticket) -> None:
        self._by_age[ticket] = None
        self.paused += ticket.pauses > 0
        lane = self._lanes.setdefault(_key(ticket), _Lane())
        insort(lane.by_rank, ticket, key=_RANK)
        lane.by_age[ticket] = None

    def remove(self, ticket: Ticket) -> None:
        del self._by_age[ticket]
        self.paused -= ticket.pauses > 0
        lane = self._lanes[_key(ticket)]
        del lane.by_rank[bisect_left(lane.by_rank, ticket.rank, key=_RANK)]
        del lane.by_age[ticket]
        if not lane.by_age:
            del self._lanes[_key(ticket)]

    def amend(self, ticket: Ticket, change: Callable[[], None]) -> None:
        """Make a change that may move the ticket, without costing it the time that it has waited."""
        old_key = _key(ticket)
        old = self._lanes[old_key]
        del old.by_rank[bisect_left(old.by_rank, ticket.rank, key=_RANK)]
        change()
        new = self._lanes.setdefault(_key(ticket), _Lane())
        insort(new.by_rank, ticket, key=_RANK)
        if new is old:
            return
        del old.by_age[ticket]
        if not old.by_age:
            del self._lanes[old_key]
        new.by_age[ticket] = None
        if ticket.since < new.oldest.since:
            new.by_age.move_to_end(ticket, last=False)

    def best(self, eligible: Callable[[Ticket], bool]) -> Ticket | None:
        """`eligible` must give the same answer for all of a lane."""
        heads = (lane.by_rank[0] for lane in self._lanes.values())
        return min(filter(eligible, heads), key=_RANK, default=None)

    def take(self, eligible: Callable[[Ticket], bool], overdue_before: float) -> Ticket | None:
        """Remove the pull whose turn it is. Those overdue get every other turn, the oldest first."""
        lanes = [lane for lane in self._lanes.values() if eligible(lane.by_rank[0])]
        if not lanes:
            return None
        best = min((lane.by_rank[0] for lane in lanes), key=_RANK)
        oldest = min(
            (lane.oldest for lane in lanes if not lane.rank_is_due), key=attrgetter("since"), default=best
        )
        chosen = oldest if oldest.since <= overdue_before else best
        chosen.aged = chosen.since <= overdue_before
        for lane in lanes:
            lane.rank_is_due = chosen is not best
        self.remove(chosen)
        return chosen


def _key(ticket: Ticket) -> tuple[str, bool]:
    return ticket.registry, ticket.needs_large_slot
