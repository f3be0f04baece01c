"""Where PullImage calls wait: joins identical ones into pulls, runs each pull's task, and answers."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import Protocol

from criproxy.core.subject import Subject
from criproxy.core.text import safe
from criproxy.features.base import Context
from criproxy.features.pulls import verdicts
from criproxy.features.pulls.notices import (
    PullFinished,
    PullMerged,
    PullQueued,
    PullRefused,
    PullsCounted,
    RegistryCoolingDown,
    Result,
)
from criproxy.features.pulls.policy import PullSpec
from criproxy.features.pulls.pull import Caller, Pull
from criproxy.features.pulls.registries import is_rate_limit
from criproxy.features.pulls.request import PullRequest
from criproxy.features.pulls.sampler import Follower
from criproxy.features.pulls.scheduler import Scheduler
from criproxy.features.pulls.sharing import Sharing
from criproxy.features.pulls.ticket import Phase, Ticket
from criproxy.features.pulls.transfer import Services, Transfer
from criproxy.features.pulls.view import PullView
from criproxy.notices.bus import FeatureCrashed
from criproxy.relay.call import Call, CallError, Forward, Reply
from criproxy.runtimes.containerd.api import Containerd
from criproxy.runtimes.containerd.leases import Leases
from criproxy.runtimes.containerd.tracker import Tracker

#: Calls, whether their pulls are queued, running or shared.
MAX_CALLERS = 10_000
MAX_RECENT = 200


class Audience(Protocol):
    """Hears of each caller that is taken in, and of its leaving."""

    def joined(self, pull: Pull, caller: Caller) -> None: ...
    def left(self, pull: Pull, caller: Caller, error: CallError | None) -> None: ...


class Gate:
    def __init__(self, context: Context, audience: Audience) -> None:
        #: By ID, in order of arrival.
        self.pulls: dict[str, Pull] = {}
        self.recent: deque[PullView] = deque(maxlen=MAX_RECENT)
        self.callers = 0
        #: Set while there are pulls.
        self.busy = asyncio.Event()
        self.shutting_down = False
        self.scheduler = Scheduler(PullSpec(), time.monotonic, self._phase_changed)
        containerd = Containerd(context.runtime)
        self.leases = Leases(containerd, context.state, context.notices)
        self._notices = context.notices
        self._pods = context.pods
        self._audience = audience
        self._joinable: dict[Hashable, Pull] = {}
        self._tasks: dict[Ticket, tuple[Pull, asyncio.Task[Reply | CallError | None]]] = {}
        self._by_pod: dict[str, dict[Caller, Pull]] = {}
        self._sharing = Sharing()
        self._counts = PullsCounted(in_flight=0, queued=0, paused=0)
        self._services = Services(
            self.scheduler,
            self.leases,
            context.runtime,
            context.notices,
            lambda pull: Follower(pull, Tracker(containerd), self.scheduler, context.notices, self._sharing),
        )
        context.pods.on_change(self._pod_changed)

    def configure(self, spec: PullSpec) -> None:
        rules_changed = spec.priorities != self.scheduler.spec.priorities
        self.scheduler.configure(spec)
        for pull in self.pulls.values() if rules_changed else ():
            for caller in pull.callers:
                self._reprioritise(pull, caller)

    async def pull(self, request: PullRequest, call: Call, forward: Forward) -> Reply:
        self._check(request)
        subject, loop = request.subject, asyncio.get_running_loop()
        caller = Caller(
            call, forward, subject, self._priority(subject), time.monotonic(), loop.create_future()
        )
        pull = self._join(request, caller)
        try:
            answer = await caller.answer
        except asyncio.CancelledError:
            error = verdicts.interrupted() if self.shutting_down else verdicts.caller_left()
            self._leave(pull, caller, Result.CANCELLED, error)
            raise
        if isinstance(answer, CallError):
            raise CallError(answer.code, answer.message, answer.headers, answer.trailers)
        return replace(answer)

    def abort(self, pull: Pull, result: Result, error: CallError) -> None:
        """End a pull. Its callers get `error` once it has left the runtime."""
        if pull.result is None:
            self._decide(pull, result, error)
            self._tasks[pull.ticket][1].cancel()
            if pull.ticket.phase is Phase.WAITING:
                self.scheduler.end(pull.ticket)

    # Callers

    def _check(self, request: PullRequest) -> None:
        pod = request.subject.pod
        if pod and self._pods.is_deleted(pod):
            result, error = Result.POD_DELETED, verdicts.pod_deleted(pod)
        elif self.callers >= MAX_CALLERS:
            result, error = Result.QUEUE_FULL, verdicts.queue_full(MAX_CALLERS)
        else:
            return
        self._notices.publish(
            PullRefused(
                subject=request.subject, registry=request.registry, result=result, error=error.message
            )
        )
        raise error

    def _join(self, request: PullRequest, caller: Caller) -> Pull:
        if pull := self._joinable.get(request.identity):
            self._notices.publish(PullMerged(subject=request.subject, id=pull.id))
        else:
            pull = self._begin(request, caller.priority)
        caller.call.notes["pull"] = pull.id
        self.callers += 1
        pull.callers[caller] = None
        pull.priorities[caller.priority] += 1
        self.scheduler.prioritise(pull.ticket, max(pull.priorities))
        if pod := caller.subject.pod:
            self._by_pod.setdefault(pod.uid, {})[caller] = pull
        self._audience.joined(pull, caller)
        return pull

    def _leave(self, pull: Pull, caller: Caller, result: Result, error: CallError) -> None:
        """One caller goes, and the pull with it if it was the last."""
        if caller not in pull.callers:
            return
        if len(pull.callers) == 1:
            self.abort(pull, result, error)
        self._answer(pull, caller, error)
        if pull.callers:
            self.scheduler.prioritise(pull.ticket, max(pull.priorities))

    def _answer(self, pull: Pull, caller: Caller, answer: Reply | CallError) -> None:
        self._forget(pull, caller)
        if not caller.answer.done():
            caller.answer.set_result(answer)
        try:
            if not self.shutting_down:
                self._audience.left(pull, caller, answer if isinstance(answer, CallError) else None)
        except Exception as error:  # the other callers still await their answers
            self._notices.publish(FeatureCrashed.of("pulls", "reports", error))

    def _forget(self, pull: Pull, caller: Caller) -> None:
        self.callers -= 1
        del pull.callers[caller]
        pull.priorities -= Counter([caller.priority])
        if pod := caller.subject.pod:
            del self._by_pod[pod.uid][caller]
            if not self._by_pod[pod.uid]:
                del self._by_pod[pod.uid]

    def _pod_changed(self, uid: str) -> None:
        for caller, pull in list(self._by_pod.get(uid, {}).items()):
            pod = caller.subject.pod
            if pod and self._pods.is_deleted(pod):
                self._leave(pull, caller, Result.POD_DELETED, verdicts.pod_deleted(pod))
            else:
                self._reprioritise(pull, caller)

    def _priority(self, subject: Subject) -> int:
        facts = None
        if subject.pod:
            facts = self._pods.facts(subject.pod)
            subject = replace(subject, pod=self._pods.refreshed(subject.pod))
        rules = (rule.priority for rule in self.scheduler.spec.priorities if rule.match.matches(subject))
        return next(rules, facts.priority if facts else 0)

    def _reprioritise(self, pull: Pull, caller: Caller) -> None:
        pull.priorities -= Counter([caller.priority])
        caller.priority = self._priority(caller.subject)
        pull.priorities[caller.priority] += 1
        self.scheduler.prioritise(pull.ticket, max(pull.priorities))

    # Pulls

    def _begin(self, request: PullRequest, priority: int) -> Pull:
        opaque = request.leased or self.leases.problem is not None
        pull = Pull(request, self.scheduler.submit(request.registry, priority, opaque=opaque))
        transfer = Transfer(pull, self._services)
        task = asyncio.create_task(transfer.run())
        task.add_done_callback(partial(self._finish, pull, transfer))
        self.pulls[pull.id] = self._joinable[request.identity] = pull
        self._tasks[pull.ticket] = pull, task
        self.busy.set()
        wait = self.scheduler.waits_for(pull.ticket) if pull.ticket.phase is Phase.WAITING else None
        self._notices.publish(
            PullQueued(subject=request.subject, id=pull.id, priority=priority, waiting_for=wait)
        )
        self._count()
        return pull

    def _decide(self, pull: Pull, result: Result, outcome: Reply | CallError) -> None:
        pull.result, pull.outcome = result, outcome
        del self._joinable[pull.request.identity]

    def _finish(self, pull: Pull, transfer: Transfer, task: asyncio.Task[Reply | CallError | None]) -> None:
        """A done callback, because a task that is cancelled before its first step runs no `finally`."""
        bug = None if task.cancelled() else task.exception()
        if pull.result is None:
            self._judge(pull, None if bug or task.cancelled() else task.result())
        assert pull.result
        assert pull.outcome
        self.scheduler.end(pull.ticket)
        del self.pulls[pull.id], self._tasks[pull.ticket]
        self._sharing.remove(pull)
        if not self.pulls:
            self.busy.clear()
        if pull.result is Result.SUCCESS or not self.shutting_down:
            self.leases.release(pull.request.image, transfer.leases)
        self._record(pull, pull.result)
        for caller in list(pull.callers):
            if bug and not caller.answer.done():  # the chain then forwards the call without us
                caller.answer.set_exception(bug)
            self._answer(pull, caller, pull.outcome)

    def _judge(self, pull: Pull, outcome: Reply | CallError | None) -> None:
        ticket, registries = pull.ticket, self.scheduler.registries
        if isinstance(outcome, Reply):
            registries.served(ticket.registry)
            self._decide(pull, Result.SUCCESS, outcome)
        elif outcome is not None and is_rate_limit(outcome.message):
            if seconds := registries.cool_down(ticket.registry, time.monotonic()):
                self._notices.publish(RegistryCoolingDown(registry=ticket.registry, seconds=seconds))
            self._decide(pull, Result.RATE_LIMITED, outcome)
        elif outcome is None and ticket.timeout:
            self._decide(pull, Result(ticket.timeout), verdicts.timed_out(pull, self.scheduler.spec))
        else:
            self._decide(pull, Result.ERROR, outcome or verdicts.interrupted())

    def _record(self, pull: Pull, result: Result) -> None:
        view = replace(pull.view(time.monotonic()), callers=0)
        self.recent.append(view)
        self._notices.publish(
            PullFinished(
                subject=pull.request.subject,
                id=pull.id,
                registry=safe(pull.ticket.registry),
                result=result,
                queue_seconds=view.queue_seconds,
                pull_seconds=view.pull_seconds,
                bytes_total=view.bytes_total,
                pauses=view.pauses,
                error=view.error or None,
            )
        )
        self._count()

    def _phase_changed(self, ticket: Ticket) -> None:
        if ticket in self._tasks:
            self._tasks[ticket][0].changed.set()
            self._count()

    def _count(self) -> None:
        waiting = self.scheduler.waiting
        counts = PullsCounted(
            in_flight=len(self.scheduler.running), queued=len(waiting) - waiting.paused, paused=waiting.paused
        )
        if counts != self._counts:
            self._counts = counts
            self._notices.publish(counts)
