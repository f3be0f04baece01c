"""Snapshots of the pulls. A waiting one has its place in line, whom it waits for, and about how long."""

import math
import time
from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from criproxy.features.pulls.pull import Pull
from criproxy.features.pulls.scheduling.scheduler import Scheduler
from criproxy.features.pulls.scheduling.ticket import Ticket, Wait
from criproxy.features.pulls.view import PullView, State


def views(pulls: Collection[Pull], scheduler: Scheduler) -> dict[Pull, PullView]:
    """Those at the runtime, then the others in order."""
    now = time.monotonic()
    plain = {pull.ticket: pull.view(now) for pull in pulls}
    found = {pull: plain[pull.ticket] for pull in pulls if pull.ticket.at_runtime}
    soonest = sorted((pull.ticket for pull in found), key=lambda t: plain[t].seconds_left or math.inf)
    rate = sum(view.bytes_per_second or 0 for view in found.values())
    bytes_ahead = Counter[Wait]()
    waiting = sorted(
        (pull for pull in pulls if not pull.ticket.at_runtime), key=lambda pull: pull.ticket.rank
    )
    for position, pull in enumerate(waiting, 1):
        ticket, wait = pull.ticket, pull.ticket.held_for or Wait.SLOT
        view = replace(plain[ticket], position=position, waiting_for=wait)
        if wait is Wait.COOL_DOWN:
            seconds = scheduler.registries.cooling_seconds(ticket.registry, ticket.account, now)
            view = replace(view, wait_seconds=seconds)
        elif hold := scheduler.held.get(ticket):
            view = replace(view, behind=plain.get(hold.leader), wait_seconds=hold.seconds or None)
        elif ticket.follows in plain:
            view = _following(view, plain[ticket.follows])
        elif holder := next((other for other in soonest if _holds(other, ticket, wait)), None):
            left = plain[holder].seconds_left
            view = replace(view, behind=plain[holder], wait_seconds=left and left + bytes_ahead[wait] / rate)
            bytes_ahead[wait] += ticket.bytes_left or 0
        found[pull] = view
    return found


def _holds(holder: Ticket, ticket: Ticket, wait: Wait) -> bool:
    if wait is Wait.LARGE_SLOT:
        return holder.needs_large_slot
    return wait is not Wait.REGISTRY_SLOT or holder.registry == ticket.registry


def _following(view: PullView, first: PullView) -> PullView:
    """It will find the first one's layers, so their progress is its own."""
    if first.bytes_done is None:
        return replace(view, behind=first)
    return replace(
        view,
        state=State.WAITING,
        behind=first,
        bytes_done=first.bytes_done,
        bytes_total=first.bytes_total,
        bytes_per_second=first.bytes_per_second,
        seconds_left=first.seconds_left,
        layers=first.layers,
    )
