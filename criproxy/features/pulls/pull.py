"""One pull and the calls that wait for it."""

import asyncio
import secrets
import time
from collections import Counter
from dataclasses import dataclass, field
from itertools import islice

from criproxy.core.subject import Subject
from criproxy.core.text import safe
from criproxy.features.pulls.credentials import conceal
from criproxy.features.pulls.notices import Result
from criproxy.features.pulls.request import PullRequest
from criproxy.features.pulls.ticket import Phase, Ticket, Wait
from criproxy.features.pulls.view import LayerView, PullView, State
from criproxy.relay.call import Call, CallError, Forward, Reply
from criproxy.runtimes.progress import Progress

MAX_PODS_SHOWN = 20


@dataclass(eq=False, slots=True)
class Caller:
    call: Call
    forward: Forward
    subject: Subject
    priority: int
    joined_at: float
    #: An exception here is a bug of ours.
    answer: asyncio.Future[Reply | CallError]


@dataclass(eq=False, slots=True)
class Pull:
    request: PullRequest
    ticket: Ticket
    id: str = field(default_factory=lambda: secrets.token_hex(4))
    created_unix: float = field(default_factory=time.time)
    #: In order of arrival.
    callers: dict[Caller, None] = field(default_factory=dict)
    #: How many callers have each.
    priorities: Counter[int] = field(default_factory=Counter)
    progress: Progress | None = None
    awaits_shared_layer: bool = False
    #: Set when there is something for the pull's task to look at.
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    #: Set once, when the pull's end is decided.
    result: Result | None = None
    outcome: Reply | CallError | None = None

    @property
    def state(self) -> State:
        ticket = self.ticket
        if self.result:
            return State.DONE if self.result is Result.SUCCESS else State.FAILED
        if ticket.phase in (Phase.WAITING, Phase.ENDED):
            return State.PAUSED if ticket.pauses else State.QUEUED
        if ticket.opaque:
            return State.PULLING
        if self.progress is None:
            return State.RESOLVING
        if not self.progress.bytes_left:
            return State.UNPACKING
        return State.WAITING if self.awaits_shared_layer else State.DOWNLOADING

    def view(self, now: float, position: int | None = None, waiting_for: Wait | None = None) -> PullView:
        ticket, progress, state = self.ticket, self.progress, self.state
        moving = progress if state in (State.DOWNLOADING, State.WAITING) else None
        subjects = [caller.subject for caller in islice(self.callers, MAX_PODS_SHOWN)] or [
            self.request.subject
        ]
        layers = progress.layers.values() if progress else ()
        error = self.outcome.message if isinstance(self.outcome, CallError) else ""
        return PullView(
            id=self.id,
            image=safe(self.request.image),
            state=state,
            registry=safe(ticket.registry),
            pods=tuple(dict.fromkeys(subject.pod for subject in subjects if subject.pod)),
            callers=len(self.callers),
            priority=ticket.priority,
            large=ticket.large,
            pauses=ticket.pauses,
            position=position,
            waiting_for=waiting_for or "",
            bytes_done=progress.bytes_done if progress else None,
            bytes_total=progress.bytes_total if progress else None,
            bytes_per_second=moving.bytes_per_second if moving else None,
            seconds_left=moving.seconds_left if moving else None,
            layers=tuple(LayerView(layer.digest, layer.bytes_done, layer.bytes_total) for layer in layers),
            created_unix=self.created_unix,
            queue_seconds=ticket.queue_seconds(now),
            pull_seconds=ticket.pull_seconds(now),
            result=self.result or "",
            error=safe(conceal(error, self.request.secrets)),
        )
