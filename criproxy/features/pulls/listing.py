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

DOWNLOAD_SLOT = "a download slot in the runtime"


def views(pulls: Collection[Pull], scheduler: Scheduler) -> dict[Pull, PullView]:
    """Those at the runtime, then the others in order."""
    now = time.monotonic()
    plain = {pull.ticket: pull.view(now) for pull in pulls}
    running = [pull for pull in pulls if pull.ticket.at_runtime]
    soonest = sorted((pull.ticket for pull in running), key=lambda t: plain[t].seconds_left or math.inf)
    rate = sum(plain[ticket].bytes_per_second or 0 for ticket in soonest)
    fetchers = {
        layer.digest: plain[pull.ticket]
        for pull in running
        if pull.progress and not pull.awaits_shared_layer
        for layer in pull.progress.pending()
        if layer.own
    }
    found = {}
    for pull in running:
        view, first = plain[pull.ticket], plain[soonest[0]]
        if view.state is State.WAITING and pull.progress:
            behind = next(filter(None, (fetchers.get(each.digest) for each in pull.progress.pending())), None)
            view = replace(view, behind=behind)
        elif pull.ticket.blocked_since and first.seconds_left and first is not view:
            view = replace(view, waiting_for=DOWNLOAD_SLOT, behind=first, wait_seconds=first.seconds_left)
        found[pull.ticket] = view
    bytes_ahead = Counter[Wait]()
    waiting = sorted((ticket for ticket in plain if not ticket.at_runtime), key=lambda ticket: ticket.rank)
    for position, ticket in enumerate(waiting, 1):
        wait = ticket.held_for or Wait.SLOT
        view = replace(plain[ticket], position=position, waiting_for=wait)
        if wait is Wait.COOL_DOWN:
            seconds = scheduler.cooling_seconds(ticket, now)
            view = replace(view, wait_seconds=seconds)
        elif hold := scheduler.held.get(ticket):
            view = replace(view, behind=plain.get(hold.leader), wait_seconds=hold.seconds or None)
        elif holder := next((other for other in soonest if _holds(other, ticket, wait)), None):
            left = plain[holder].seconds_left
            view = replace(view, behind=plain[holder], wait_seconds=left and left + bytes_ahead[wait] / rate)
            bytes_ahead[wait] += ticket.bytes_left or 0
        found[ticket] = view
    for ticket in waiting:
        if ticket.follows in found:
            found[ticket] = _following(found[ticket], found[ticket.follows], rate)
    by_ticket = {pull.ticket: pull for pull in pulls}
    return {by_ticket[ticket]: view for ticket, view in found.items()}


def _holds(holder: Ticket, ticket: Ticket, wait: Wait) -> bool:
    if wait is Wait.SOONER:
        return holder.need < ticket.need
    if wait is Wait.LARGE_SLOT:
        return holder.needs_large_slot
    return wait is not Wait.REGISTRY_SLOT or holder.registry == ticket.registry


def _following(view: PullView, first: PullView, rate: float) -> PullView:
    """It will find the first one's layers, so their progress is its own."""
    bytes_left = first.bytes_total - (first.bytes_done or 0) if first.bytes_total else 0
    seconds = first.wait_seconds and first.wait_seconds + bytes_left / (rate or math.inf)
    view = replace(view, behind=first, wait_seconds=seconds)
    if first.bytes_done is None:
        return view
    return replace(
        view,
        state=State.WAITING,
        bytes_done=first.bytes_done,
        bytes_total=first.bytes_total,
        bytes_per_second=first.bytes_per_second,
        seconds_left=first.seconds_left,
        layers=first.layers,
    )
