"""Where hung pulls fill the download slots of the whole node, they step aside for those that they block."""

from collections.abc import Collection

from criproxy.features.pulls.scheduling.gauge import Gauge
from criproxy.features.pulls.scheduling.link import Hold
from criproxy.features.pulls.scheduling.ticket import Phase, Ticket

#: A pull that has been silent this long holds up no other, unless a written limit says so.
SILENT_SECONDS = 5.0
#: A registry may only be slow, and then a later pull from it fares no better. That one waits longer.
SAME_REGISTRY_FACTOR = 3


class Jam:
    def __init__(self, gauge: Gauge) -> None:
        self._gauge = gauge
        self._silent: list[Ticket] = []
        self._blocked: list[Ticket] = []
        #: When the slots were last seen to serve anybody, or were cleared.
        self._free_at = 0.0

    def plan(self, live: Collection[Ticket], pausable: set[Ticket], now: float) -> dict[Ticket, Hold]:
        opened = [ticket for ticket in live if ticket.phase is Phase.RUNNING and ticket.reading.opened]
        moved = [ticket.advanced_at for ticket in opened if ticket.advanced_at > ticket.since]
        self._free_at = max([self._free_at, *moved]) if opened else now
        # Once a pull has bytes, its layers are in line for the slots before those that come back.
        self._blocked = [
            t for t in self._blocked if t in live and t.blocked_since and not self._is_hung(t, now)
        ]
        first = min(opened, key=lambda ticket: ticket.since, default=None)
        if first and not self._blocked and self._is_hung(first, now):
            is_overdue = self._is_hung(first, now, SAME_REGISTRY_FACTOR)
            self._blocked = [
                ticket
                for ticket in opened
                if ticket.blocked_since and not ticket.pauses
                if ticket.registry != first.registry or (is_overdue and ticket.since > self._free_at)
            ]
            self._silent = [ticket for ticket in opened if ticket not in self._blocked]
            self._free_at = now if self._blocked else self._free_at
        return {
            ticket: Hold(self._blocked[0], 0)
            for ticket in self._silent
            if self._blocked and ticket in pausable
        }

    def _is_hung(self, ticket: Ticket, now: float, factor: int = 1) -> bool:
        return now - self._free_at > factor * max(SILENT_SECONDS, 2 * self._gauge.price(ticket))
