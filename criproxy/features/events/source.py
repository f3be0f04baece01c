"""One unbroken spell of watching the runtime.

It relays the runtime's events or makes its own, and bridges the runtime's restarts. Each return of the
runtime is met afresh, since it may have been upgraded.

While nobody listens it can stay on, quietly: it leaves the runtime's CRI stream to others and runs no timer,
so it looks only where a call or a task event points.
"""

import asyncio
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from criproxy.core.backoff import POLLING, Backoff
from criproxy.core.settings import EventSource
from criproxy.core.text import format_seconds, safe
from criproxy.cri.client import CallbackSink, LookupFailed, RuntimeClient
from criproxy.cri.methods import METHODS
from criproxy.features.events.history import History
from criproxy.features.events.hub import Ending
from criproxy.features.events.limits import Limits
from criproxy.features.events.merge import Merger
from criproxy.features.events.notices import (
    Origin,
    SourceChosen,
    SourceInterrupted,
    SourceResumed,
    SourceStopped,
)
from criproxy.features.events.relister import Relister
from criproxy.features.events.status_reader import StatusReader
from criproxy.features.events.triggers import Triggers
from criproxy.features.events.values import Event, Listing
from criproxy.notices.bus import Notices
from criproxy.relay.call import Call, CallError, Code, Forward, Reply
from criproxy.runtimes.detect import Runtimes

#: A stream that ends sooner, with nothing sent, was never offered.
AT_ONCE_SECONDS = 1.0

_STEP_NS = 10**9
_GONE_AWAY = (Code.UNAVAILABLE, Code.CANCELLED)
_NO_LISTS = "criproxy: it can't make events, because the runtime doesn't list its containers"

T = TypeVar("T")


class _Interrupted(Exception):
    def __init__(self, ending: Ending) -> None:
        super().__init__(describe(ending))
        self.ending = ending


_EXPECTED = (_Interrupted, LookupFailed, CallError)


class Source:
    def __init__(
        self,
        choice: EventSource,
        runtime: RuntimeClient,
        runtimes: Runtimes,
        notices: Notices,
        limits: Limits,
        history: History,
        emit: Callable[[Event], None],
        on_live: Callable[[], None],
        on_settled: Callable[[], None],
    ) -> None:
        self._choice = choice
        self._runtime = runtime
        self._runtimes = runtimes
        self._notices = notices
        self._limits = limits
        self._history = history
        self._on_live = on_live
        self._on_settled = on_settled
        self._began = time.monotonic()
        self._clock_offset_ns = time.time_ns() - time.monotonic_ns()
        self._subscribed_ns = 0
        self.ledger = history.begin()
        self._merger = Merger(self.ledger, emit)
        self._reader = StatusReader(runtime, self.ledger, self._merger)
        self.relister = Relister(
            runtime, self.ledger, self._merger, self._reader, notices, limits, self._listed
        )
        self._triggers = Triggers(self.ledger, self._reader, self.relister, notices)
        self._live = asyncio.Event()
        #: Set once calls needn't wait for the first list.
        self._open = asyncio.Event()
        self._patience = asyncio.timeout(None)
        self.is_quiet = False
        self._redirected = asyncio.Event()
        self._unlistable = False
        #: Of the current attempt: set once it is clear that the events are ours to make.
        self._refused = asyncio.Event()
        #: Likewise: set once the first look is over, and whether it got a list.
        self._looked = asyncio.Event()
        self._has_listed = asyncio.Event()
        self._refusal: Ending | None = None
        self._heard = False
        self._is_first_attempt = True
        self._is_retired = False
        self._holds: set[asyncio.Timeout] = set()
        self.origin: Origin | None = None
        #: When the runtime went away, on the monotonic clock, and how many events we had made by then.
        self._interruption: tuple[float, int] | None = None

    @property
    def is_interrupted(self) -> bool:
        return self._interruption is not None

    @property
    def _may_yet_refuse(self) -> bool:
        """Only an event proves that the runtime has any. Its refusal can come later than its lists."""
        return self._choice == "auto" and self.ledger.is_adopted and not self._heard

    async def run(self) -> Ending:
        """Returns, with how subscribers' streams must end, only if it can't go on without losing events."""
        try:
            async with self._patience:
                return await first_of(self._keep_attempting(), self._reader.run())
        except TimeoutError:
            return CallError(
                Code.UNAVAILABLE,
                f"criproxy: the runtime was lost for {format_seconds(self._limits.outage_seconds)}, "
                "so events may be missing; subscribe again, then relist",
            )
        except CallError as error:
            self._history.start_afresh()  # or the pod that can't be read would end the next source too
            return error

    def look_again(self, *, quiet: bool) -> None:
        """Compare with the runtime's state now, and go on quietly or not."""
        if quiet:
            self.origin = "synthetic"
            self._open.set()
            self._notices.publish(SourceStopped())
        else:
            self._live.clear()
        self.is_quiet = quiet
        self._redirected.set()

    def retire(self) -> None:
        """Cancelling `run` takes a few turns of the loop, in which it mustn't go live or keep calls."""
        self._is_retired = True
        for hold in self._holds:
            if not hold.expired():
                hold.reschedule(0)

    async def lifecycle(self, call: Call, forward: Forward) -> Reply:
        """Forward a call that changes a pod, after a bounded wait for what it would hide from us."""
        most_seconds, left_seconds = self._limits.hold_seconds, call.seconds_left()
        # However little time its caller gave, most of it is the runtime's.
        hold = asyncio.timeout(most_seconds if left_seconds is None else min(most_seconds, left_seconds / 4))
        self._holds.add(hold)
        try:
            with suppress(TimeoutError):
                async with hold:
                    if time.monotonic() < self._began + most_seconds:
                        await self._open.wait()
                    are_ours = self.origin == "synthetic" or self._may_yet_refuse
                    if self.is_quiet or (are_ours and not self.is_interrupted):
                        await self._triggers.before(call)
        finally:
            self._holds.remove(hold)
        if self.origin == "runtime":
            return await forward(call)
        return await self._triggers.around(call, forward)

    async def _keep_attempting(self) -> Ending:
        while True:
            for flag in (self._refused, self._redirected, self._looked, self._has_listed):
                flag.clear()
            self._heard = False
            self._merger.mending = self.ledger.is_adopted
            try:
                outcome = await first_of(self._redirection(), self._listen(), self._compare(), self._settle())
                if outcome is not None:
                    return outcome
                continue
            except _Interrupted as interruption:
                ending = interruption.ending
            except LookupFailed as error:
                ending = CallError(error.code, error.message)
            if not self._can_bridge(ending):
                return ending
            self._is_first_attempt = False
            if self._interruption is None:
                self._interruption = time.monotonic(), self._merger.made
                self._patience.reschedule(asyncio.get_running_loop().time() + self._limits.outage_seconds)
                self._notices.publish(SourceInterrupted(cause=describe(ending)))
            await asyncio.sleep(POLLING[0])

    async def _redirection(self) -> Ending | None:
        await self._redirected.wait()
        return None

    def _can_bridge(self, ending: Ending) -> bool:
        if self.ledger.is_adopted:
            return self._live.is_set()
        # A runtime without lists leaves subscribers nothing to relist, so they may as well stay.
        return self._unlistable and isinstance(ending, CallError) and ending.code in _GONE_AWAY

    # Listening

    async def _listen(self) -> Ending:
        if self._choice != "synthetic" and not self.is_quiet:
            self._refusal = await self._follow_runtime()
            if self._choice == "runtime":
                return self._refusal
        self._refused.set()
        await self._follow_tasks()
        return await asyncio.Future[Ending]()

    async def _follow_runtime(self) -> Ending:
        """Returns only if the runtime offers no events."""
        call, began = Call(METHODS["GetContainerEvents"], b""), time.monotonic()
        self._subscribed_ns = self._now_ns()
        try:
            trailers = await self._runtime.route(call.method).stream(call, CallbackSink(self._hear))
        except CallError as error:
            if error.code is Code.UNIMPLEMENTED:
                return error
            raise _Interrupted(error) from None
        # A runtime that is shutting down may end a new stream at once too.
        was_offered = self._heard or (self._choice == "runtime" and not self._is_first_attempt)
        if was_offered or time.monotonic() - began > AT_ONCE_SECONDS:
            raise _Interrupted(trailers)
        return trailers

    def _hear(self, body: bytes) -> None:
        self._heard, now_ns = True, self._now_ns()
        if not self._live.is_set():
            self._go_live("runtime")
        if sandbox_id := self._merger.relay(body, range(self._subscribed_ns, now_ns + 1)):
            self._reader.overtake(sandbox_id)

    def _now_ns(self) -> int:
        """Also moves the times that we hold by as much as the clock has stepped."""
        now_ns = time.time_ns()
        if abs(step_ns := now_ns - time.monotonic_ns() - self._clock_offset_ns) > _STEP_NS:
            self._clock_offset_ns += step_ns
            self._subscribed_ns += step_ns
            self.ledger.clock_stepped(step_ns)
        return now_ns

    async def _follow_tasks(self) -> None:
        """Returns if this runtime has no such service."""
        began = time.monotonic()
        try:
            await (await self._runtimes.identify()).follow_tasks(self._triggers.hear)
        except LookupFailed as error:
            if error.code is Code.UNIMPLEMENTED:  # however long a busy runtime took to say so
                return
            if error.code in _GONE_AWAY:
                raise
        if time.monotonic() - began > AT_ONCE_SECONDS:
            raise _Interrupted(())

    # Comparing

    async def _compare(self) -> Ending:
        if self._live.is_set() and self.is_interrupted and self.ledger.is_adopted:
            await self.relister.look()
            await self.relister.catch_up()
        elif not await self._first_look():
            self._resume()
            await self._refused.wait()
            return CallError(Code.UNIMPLEMENTED, _NO_LISTS) if self._refusal is None else self._refusal
        self._merger.mending = False
        self._looked.set()
        self._has_listed.set()
        if not self._refused.is_set():
            self._go_live("runtime")
            self._resume()
            await first_of(self._refused.wait(), self._audit_if_lossy())
        self._go_live("synthetic")
        self._resume()
        await self.relister.poll(by_timer=not self.is_quiet)

    def _listed(self, listing: Listing) -> None:
        self._now_ns()
        self._history.listed(listing)

    async def _settle(self) -> Ending:
        """Admin clients wait for the state as well, unless the runtime can't give it."""
        await self._looked.wait()
        if not self._has_listed.is_set():
            self._tell_settled()
            await self._has_listed.wait()
        await self._history.restate(self.ledger)
        self._tell_settled()
        return await asyncio.Future[Ending]()

    def _tell_settled(self) -> None:
        if not (self._is_retired or self._redirected.is_set()):
            self._on_settled()

    async def _first_look(self) -> bool:
        """False if the runtime has no lists. Its own events flow whether or not this succeeds."""
        backoff = Backoff()
        while True:
            try:
                await self.relister.look()
            except LookupFailed as error:
                has_no_lists = error.code is Code.UNIMPLEMENTED
                self._unlistable |= has_no_lists
                await asyncio.sleep(backoff.miss())  # if the stream is failing too, its error comes first
                if not self._refused.is_set():
                    self._go_live("runtime")
                    self._looked.set()
                elif not has_no_lists:
                    raise
                if has_no_lists:
                    return False
            else:
                return True

    async def _audit_if_lossy(self) -> bool:
        await self.relister.catch_up()
        if self._choice == "auto":
            with suppress(LookupFailed):
                self._merger.mending = (await self._runtimes.identify()).loses_events
        if self._merger.mending:
            await self.relister.audit()
        return await asyncio.Future[bool]()

    def _go_live(self, origin: Origin) -> None:
        if self._is_retired or self._redirected.is_set():
            return
        if not self.is_quiet and (origin != self.origin or not self._live.is_set()):
            self._notices.publish(SourceChosen(source=origin))
        self.origin = origin
        if not self._live.is_set():
            self._live.set()
            self._open.set()
            self._on_live()

    def _resume(self) -> None:
        if self._interruption is not None and not self._patience.expired():
            (since, made), self._interruption = self._interruption, None
            self._patience.reschedule(None)
            self._notices.publish(
                SourceResumed(
                    after_seconds=round(time.monotonic() - since, 3), missed=self._merger.made - made
                )
            )


def describe(ending: Ending) -> str:
    return safe(str(ending)) if isinstance(ending, CallError) else "the runtime ended the stream"


async def first_of(*work: Coroutine[Any, Any, T]) -> T:
    """The outcome of whichever ends first, or of the earliest named if several do. The rest are cancelled."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            task.cancel()
        for outcome in await asyncio.gather(*tasks, return_exceptions=True):
            if isinstance(outcome, Exception) and not isinstance(outcome, _EXPECTED):
                raise outcome  # a bug, which no other outcome may hide
