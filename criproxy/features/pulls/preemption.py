"""When large pulls must step aside for a moment.

containerd 2 has a few download slots for the whole node, and manifests need one too. Behind a large
download, a newcomer can't even be sized. So the large pulls pause while the newcomers get through
together. A newcomer that is slow for reasons of its own is given way only once.
"""

from collections.abc import Collection

from criproxy.features.pulls.ticket import Phase, Ticket

#: How long a newcomer gets nowhere before others pause for it.
BLOCKED_SECONDS = 0.4
#: For a while after a pause has let newcomers through, the next ones are taken to be blocked sooner.
KNOWN_BLOCKED_SECONDS = 0.1
MEMORY_SECONDS = 5.0
#: How long they pause for any one newcomer, and for a stream of them.
ALLOWANCE_SECONDS = 2.0
LONGEST_SECONDS = 10.0


class Gangway:
    def __init__(self) -> None:
        self._opened_at: float | None = None
        self._helped_at = float("-inf")
        self._priority = 0
        self._had_their_chance: set[Ticket] = set()

    @property
    def is_open(self) -> bool:
        return self._opened_at is not None

    def holds(self, ticket: Ticket) -> bool:
        return self.is_open and ticket.needs_large_slot and ticket.priority <= self._priority

    def update(self, running: Collection[Ticket], pausable: Collection[Ticket], now: float) -> None:
        """Open or close. `pausable` are the large downloads that could step aside."""
        self._had_their_chance.intersection_update(running)
        newcomers = [ticket for ticket in running if self._is_newcomer(ticket)]
        if self._opened_at is not None:
            too_slow = {
                ticket
                for ticket in newcomers
                if now - max(ticket.since, self._opened_at) >= ALLOWANCE_SECONDS
                or now - self._opened_at >= LONGEST_SECONDS
            }
            self._had_their_chance |= too_slow
            newcomers = [ticket for ticket in newcomers if ticket not in too_slow]
            if not newcomers:
                self._opened_at = None
                self._helped_at = float("-inf") if too_slow else now
        elif any(self._is_blocked(ticket, other, now) for ticket in newcomers for other in pausable):
            self._opened_at = now
        self._priority = max((ticket.priority for ticket in newcomers), default=0)

    def _is_newcomer(self, ticket: Ticket) -> bool:
        return (
            ticket.phase is Phase.RUNNING
            and not (ticket.large or ticket.opaque or ticket.is_unpacking)
            and ticket not in self._had_their_chance
        )

    def _is_blocked(self, newcomer: Ticket, large: Ticket, now: float) -> bool:
        silent_seconds = now - newcomer.advanced_at
        if large.priority > newcomer.priority:
            return False
        if newcomer.bytes_left is None and now - self._helped_at < MEMORY_SECONDS:
            return silent_seconds >= KNOWN_BLOCKED_SECONDS
        return silent_seconds >= BLOCKED_SECONDS and large.advanced_at > newcomer.advanced_at
