"""Background work runs only while nothing that is needed sooner wants the link, or its slot."""

from collections.abc import Collection
from operator import attrgetter

from criproxy.features.pulls.scheduling.jam import SILENT_SECONDS
from criproxy.features.pulls.scheduling.ticket import Need, Phase, Ticket, Wait

_LIMITS = (Wait.SLOT, Wait.LARGE_SLOT, Wait.REGISTRY_SLOT, Wait.DISK)


def must_yield(live: Collection[Ticket], kubelet_limit: int | None, sandbox_may_pull: bool) -> list[Ticket]:
    """A mere check of a present image pauses nothing, since a resume has to read the kept bytes again."""
    running = [ticket for ticket in live if ticket.need and ticket.phase is Phase.RUNNING]
    if not running:
        return []
    limited = min((ticket.need for ticket in live if ticket.held_for in _LIMITS), default=Need.PREPULL)
    fetching = min((ticket.need for ticket in live if _is_fetching(ticket)), default=Need.PREPULL)
    fetching = Need.NOW if sandbox_may_pull else fetching
    staying = [t for t in running if t.need <= limited and (t.need <= fetching or t.is_unpacking or t.opaque)]
    if kubelet_limit:
        counted = sorted((t for t in staying if not t.is_awaited), key=attrgetter("rank"))
        for ticket in reversed(counted):
            sooner = sum(t.need < ticket.need and _wants_slot(t) for t in live if t not in counted)
            if sooner + counted.index(ticket) >= kubelet_limit:
                staying.remove(ticket)
    return [ticket for ticket in running if ticket not in staying]


def fills_limit(running: Collection[Ticket], ticket: Ticket, kubelet_limit: int | None) -> bool:
    """A pod's pull waits only for the moment in which background work leaves the runtime."""
    if not kubelet_limit or len(running) < kubelet_limit:
        return False
    return bool(ticket.need) or any(other.need and other.phase is Phase.STOPPING for other in running)


def least_need(live: Collection[Ticket], now: float) -> Need:
    """The least that may start or resume. A pull that hangs before it has fetched anything holds up none."""

    def is_about_to_fetch(ticket: Ticket) -> bool:
        if ticket.at_runtime:
            return ticket.bytes_left is None and now - ticket.since < SILENT_SECONDS
        return ticket.held_for is not Wait.COOL_DOWN

    return min((t.need for t in live if _is_fetching(t) or is_about_to_fetch(t)), default=Need.PREPULL)


def _is_fetching(ticket: Ticket) -> bool:
    has_more = (
        ticket.bytes_left
        or ticket.reading.opened
        or (ticket.opaque and (ticket.large or ticket.meter.total_bytes))
    )
    return bool(has_more) and ticket.held_for is not Wait.COOL_DOWN


def _wants_slot(ticket: Ticket) -> bool:
    return ticket.held_for is not Wait.COOL_DOWN and not ticket.is_awaited
