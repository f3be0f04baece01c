"""A start's phases, along the path that the pod waited on.

Each thing that was seen claims a stretch of time, and each moment goes to the strongest claim on it. So the
phases add up to the total whatever overlaps. Among equals, the claim whose cause began last wins: the kubelet
works on a pod's steps one at a time, so whatever began earlier and still runs isn't what it waits for.
"""

import enum
import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

from criproxy.features.starts.record import Mark, Start, Step

_MOMENT_SECONDS = 0.25
#: The kubelet notices a container's start and reports it within this long, unless something holds it up.
_REPORT_SECONDS = 2.0

#: Notes of a cause.
SHARED, HOOK = "shared", "hook"


class Phase(enum.StrEnum):
    BEFORE_SANDBOX = "beforeSandbox"
    SANDBOX = "sandbox"
    QUEUED = "queued"
    DOWNLOAD = "download"
    UNPACK = "unpack"
    PULL = "pull"
    BACKOFF = "backoff"
    INIT = "init"
    CREATE = "create"
    START = "start"
    READINESS = "readiness"
    KUBELET = "kubelet"
    UNKNOWN = "unknown"


class Cause(NamedTuple):
    phase: Phase
    #: An image, a container or what was tried.
    subject: str = ""
    #: An error, or what a pull waited for.
    note: str = ""
    #: Of a back-off: the subject is an image, although a container may have the same name.
    is_after_pull: bool = False

    @property
    def image(self) -> str:
        """The one that the pod waited for, if any."""
        is_pulling = self.phase in (Phase.QUEUED, Phase.DOWNLOAD, Phase.UNPACK, Phase.PULL)
        return self.subject if is_pulling or self.is_after_pull else ""


@dataclass(frozen=True, slots=True)
class Segment:
    cause: Cause
    #: In whole milliseconds since the start began, so that sums are exact.
    began_ms: int
    ended_ms: int

    @property
    def ms(self) -> int:
        return self.ended_ms - self.began_ms


class _Rank(enum.IntEnum):
    GAP = enum.auto()
    #: The kubelet may have had this pull in a queue of its own.
    BEFORE_PULL = enum.auto()
    AFTER_ABSENCE = enum.auto()
    READINESS = enum.auto()
    #: It may run beside what the pod really waits for.
    LIKELY = enum.auto()
    CERTAIN = enum.auto()
    ABSENCE = enum.auto()


class _Claim(NamedTuple):
    rank: _Rank
    #: When its cause began.
    since: float
    began: float
    ended: float
    cause: Cause


def timeline(start: Start, now: float) -> list[Segment]:
    """From its beginning to its end, or else to `now`, without gap or overlap."""
    end = max(now if start.ended is None else start.ended, start.began)

    def ms(moment: float) -> int:
        return round((min(max(moment, start.began), end) - start.began) * 1000)

    claims = sorted(_claims(start), key=lambda claim: claim.began, reverse=True)
    edges = sorted({ms(moment) for claim in claims for moment in (claim.began, claim.ended)})
    standing: list[tuple[int, float, int, Cause]] = []
    segments: list[Segment] = []
    for began, ended in pairwise(edges):
        while claims and ms(claims[-1].began) <= began:
            claim = claims.pop()
            heapq.heappush(standing, (-claim.rank, -claim.since, ms(claim.ended), claim.cause))
        while standing[0][2] <= began:
            heapq.heappop(standing)
        if segments and segments[-1].cause == standing[0][3]:
            segments[-1] = replace(segments[-1], ended_ms=ended)
        else:
            segments.append(Segment(standing[0][3], began, ended))
    return segments


def _claims(start: Start) -> Iterator[_Claim]:
    yield _Claim(_Rank.GAP, 0, -math.inf, math.inf, Cause(Phase.KUBELET))
    sandbox = next((step.began for step in start.steps if step.kind == "sandbox"), None)
    later = next((step.began for step in start.steps if step.kind != "pull"), None)
    if sandbox is None and later is not None:  # it may have been made unseen
        yield _Claim(_Rank.AFTER_ABSENCE, 0, -math.inf, later, Cause(Phase.UNKNOWN))
    else:
        until = math.inf if sandbox is None else sandbox
        yield _Claim(_Rank.CERTAIN, 0, -math.inf, until, Cause(Phase.BEFORE_SANDBOX))
    all_started = start.all_started_at()
    if start.is_watched and all_started is not None:
        yield _Claim(_Rank.READINESS, 0, _probed_from(start, all_started), math.inf, Cause(Phase.READINESS))

    # The steps are walked backwards, so that these hold the beginning of the next of each sort.
    next_try: dict[tuple[str, str], float] = {}
    next_step = next_absence = next_container = math.inf
    creations = {step.container: step for step in reversed(start.steps) if step.kind == "create"}
    roles: dict[str, str] = {each.name: each.role for each in start.containers}
    for step in reversed(start.steps):
        ended = math.inf if step.ended is None else step.ended
        yield from _own_time(step, ended)
        # A container whose start failed is created anew.
        retry = next_try.get(("create", step.container) if step.kind == "start" else step.subject)
        if retry is None:  # it may have come in our absence, and a pod that has failed for good gets none
            retry = -math.inf if start.until == "failed" else next_absence
        if step.kind == "unknown":
            yield _Claim(_Rank.AFTER_ABSENCE, 0, ended, next_step, Cause(Phase.UNKNOWN))
            next_absence = step.began
        elif step.error:
            # A pod's image can be corrected, and then the old one is never tried again.
            is_moot = retry == math.inf and all_started is not None and all_started > ended
            moot_at = all_started if all_started and is_moot and start.is_watched else math.inf
            subject = step.container or step.image or "the sandbox"
            cause = Cause(Phase.BACKOFF, subject, step.error, is_after_pull=step.kind == "pull")
            yield _Claim(_Rank.LIKELY, step.began, ended, min(retry, moot_at), cause)
        elif step.kind == "start":
            role = roles.get(step.container) or _guess_role(step, next_container)
            yield from _run_time(step, ended, role, retry, min(next_step, next_absence))
            went_on = min(next_step, _reported_at(start))
            if role == "app" and went_on > ended + _REPORT_SECONDS:
                yield _Claim(
                    _Rank.GAP, step.began, ended, went_on, Cause(Phase.KUBELET, step.container, HOOK)
                )
        next_try[step.subject] = next_step = step.began
        if step.kind == "create":
            next_try["pull", step.image] = step.began
            next_container = step.began if creations[step.container] is step else next_container


def _reported_at(start: Start) -> float:
    return math.inf if start.pending_until is None else start.pending_until


def _probed_from(start: Start, all_started: float) -> float:
    """The pod stays Pending until its last postStart hook has ended, and no probe runs before that."""
    reported_at = _reported_at(start)
    if start.ended is not None and start.ended < reported_at + _MOMENT_SECONDS:  # it waited for no probe
        return math.inf
    return reported_at if reported_at > all_started + _REPORT_SECONDS else all_started


def _guess_role(step: Step, next_container: float) -> str:
    """Only an init container has to exit before the next container is first created."""
    return "init" if step.exited is not None and step.exited <= next_container < math.inf else "app"


def _own_time(step: Step, ended: float) -> Iterator[_Claim]:
    if step.kind != "pull":
        rank = _Rank.ABSENCE if step.kind == "unknown" else _Rank.CERTAIN
        yield _Claim(rank, step.began, step.began, ended, Cause(Phase(step.kind), step.container, step.error))
        return
    # A pull that succeeded, and whose last byte wasn't seen, spent an unknown part of its time unpacking.
    is_counted = step.bytes_fetched is not None or (step.bytes_total is not None and not step.succeeded)
    phases = {
        "queued": Phase.QUEUED,
        "running": Phase.DOWNLOAD if is_counted else Phase.PULL,
        "unpacking": Phase.UNPACK,
    }
    # It may have joined a pull that was under way, or have been held up before it became one.
    times = [*(min(max(mark.at, step.began), ended) for mark in step.marks), ended]
    if step.marks and times[0] < step.began + _MOMENT_SECONDS:
        times[0] = step.began
    yield _Claim(_Rank.LIKELY, step.began, step.began, times[0], Cause(Phase.PULL, step.image, step.error))
    for mark, (began, until) in zip(step.marks, pairwise(times), strict=True):
        note = mark.waiting_for if mark.state == "queued" else step.error
        yield _Claim(_Rank.LIKELY, step.began, began, until, Cause(phases[mark.state], step.image, note))
    yield from _shared_time(step, ended)


def _shared_time(step: Step, ended: float) -> Iterator[_Claim]:
    """Whatever a pull is said to wait for, it waits for its image while another pull is bringing that."""
    waits = [(_Rank.BEFORE_PULL, -math.inf, step.began)]
    for mark, until in zip(step.marks, _ends(step.marks, ended), strict=True):
        if mark.state == "queued":
            waits.append(
                (_Rank.LIKELY, step.began if mark is step.marks[0] else max(mark.at, step.began), until)
            )
    since = math.nextafter(step.began, math.inf)  # so that it wins over the pull's own state
    for mark, until in zip(step.shared, _ends(step.shared, ended), strict=True):
        if mark.state != "queued":
            cause = Cause(Phase.DOWNLOAD if mark.state == "running" else Phase.UNPACK, step.image, SHARED)
            for rank, began, waited_until in waits:
                yield _Claim(rank, since, max(began, mark.at), min(waited_until, until, ended), cause)


def _ends(marks: list[Mark], ended: float) -> list[float]:
    return [*(mark.at for mark in marks), ended][1:]


def _run_time(step: Step, started: float, role: str, retry: float, next_step: float) -> Iterator[_Claim]:
    """The time after a container's start."""
    name = step.container
    if role == "init" and step.exited is not None:
        yield _Claim(_Rank.CERTAIN, step.began, started, step.exited, Cause(Phase.INIT, name))
    elif role != "app":  # the kubelet goes on once it has exited or, if it is a sidecar, counts as started
        ended = min(next_step, step.exited or math.inf)
        note = "sidecar" if role == "sidecar" else ""
        yield _Claim(_Rank.LIKELY, step.began, started, ended, Cause(Phase.INIT, name, note))
    if step.exited is not None and (step.exit_code or (role != "init" and retry < math.inf)):
        cause = Cause(Phase.BACKOFF, name, f"exit code {step.exit_code}")
        yield _Claim(_Rank.LIKELY, step.began, max(step.exited, started), retry, cause)
