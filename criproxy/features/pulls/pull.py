"""One pull and the calls that wait for it."""

import asyncio
import secrets
import time
from dataclasses import dataclass, field
from itertools import islice

from criproxy.core.subject import Subject
from criproxy.core.text import safe
from criproxy.features.pulls.credentials import conceal
from criproxy.features.pulls.notices import Result
from criproxy.features.pulls.request import PullRequest
from criproxy.features.pulls.scheduling.ticket import Ticket
from criproxy.features.pulls.view import LayerView, PullView, State
from criproxy.relay.call import Call, CallError, Forward, Reply
from criproxy.runtimes.progress import Progress, Resumption

MAX_PODS_SHOWN = 128
MAX_LAYERS_SHOWN = 128
#: An opaque pull that gets no byte for this long may as well be unpacking.
STILL_SECONDS = 2.0


@dataclass(eq=False)
class Caller:
    call: Call
    forward: Forward
    subject: Subject
    priority: int
    joined_at: float
    #: Its own answer, if it has to leave a pull that goes on for others.
    dismissal: asyncio.Future[CallError] = field(default_factory=asyncio.Future)


@dataclass(eq=False)
class Pull:
    request: PullRequest
    ticket: Ticket
    id: str = field(default_factory=lambda: secrets.token_hex(4))
    created_unix: float = field(default_factory=time.time)
    task: asyncio.Task[None] = field(init=False)
    #: In order of arrival.
    callers: dict[Caller, None] = field(default_factory=dict)
    #: Its call is at the runtime, which has perhaps resolved the tag.
    is_sent: bool = False
    progress: Progress | None = None
    #: What has come while the total is unknown.
    unsized_bytes: int = 0
    #: The background work whose bytes it goes on from.
    took_over: "Pull | None" = None
    #: What the next call should find, since the last one was cancelled.
    resumption: Resumption | None = None
    awaits_shared_layer: bool = False
    #: If it can't be observed: the image's ID before its call, or empty. None if that would prove nothing.
    id_before: str | None = None
    #: Set when there is something for the pull's task to look at.
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    #: Why we are ending it. That stands only if the runtime hasn't stored the image.
    verdict: tuple[Result, CallError] | None = None
    #: The callers' answer, and what it counts as.
    outcome: Reply | CallError | None = None
    result: Result | None = None

    def abort(self, result: Result, error: CallError) -> None:
        self.verdict = self.verdict or (result, error)
        self.changed.set()

    @property
    def inherited_bytes(self) -> int:
        return self.took_over.ticket.reading.partial_bytes if self.took_over else 0

    @property
    def is_ending(self) -> bool:
        return bool(self.verdict or self.outcome or self.ticket.timeout or self.task.done())

    @property
    def state(self) -> State:
        ticket = self.ticket
        if self.result:
            return State.DONE if self.result in (Result.SUCCESS, Result.TAKEN_OVER) else State.FAILED
        if not ticket.at_runtime:
            return State.PAUSED if ticket.pauses else State.QUEUED
        if ticket.opaque:
            is_moving = self.unsized_bytes and time.monotonic() - ticket.advanced_at < STILL_SECONDS
            return State.DOWNLOADING if is_moving else State.PULLING
        if self.progress is None:
            return State.DOWNLOADING if self.unsized_bytes else State.RESOLVING
        if not self.progress.bytes_left:
            return State.UNPACKING
        return State.WAITING if self.awaits_shared_layer else State.DOWNLOADING

    def view(self, now: float) -> PullView:
        ticket, progress, state = self.ticket, self.progress, self.state
        progress = None if state is State.PULLING else progress
        is_moving = state in (State.DOWNLOADING, State.WAITING)
        subjects = [each.subject for each in islice(self.callers, MAX_PODS_SHOWN)] or [self.request.subject]
        layers = islice(progress.layers.values(), MAX_LAYERS_SHOWN) if progress else ()
        error = self.outcome.message if isinstance(self.outcome, CallError) else ""
        rate = progress.bytes_per_second if progress else ticket.meter.rate
        return PullView(
            id=self.id,
            image=safe(self.request.image),
            state=state,
            registry=safe(ticket.registry),
            pods=tuple(dict.fromkeys(subject.pod.brief() for subject in subjects if subject.pod)),
            callers=len(self.callers),
            priority=ticket.priority,
            large=ticket.large,
            pauses=ticket.pauses,
            bytes_done=progress.bytes_done if progress else self.unsized_bytes or None,
            bytes_total=progress.bytes_total if progress else None,
            bytes_per_second=rate if is_moving else None,
            seconds_left=progress.seconds_left if progress and is_moving else None,
            layers=tuple(LayerView(layer.digest, layer.bytes_done, layer.bytes_total) for layer in layers),
            created_unix=self.created_unix,
            queue_seconds=ticket.queue_seconds(now),
            pull_seconds=ticket.pull_seconds(now),
            result=self.result or "",
            error=safe(conceal(error, self.request.secrets)),
            background=ticket.need.label,
        )
