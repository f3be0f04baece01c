"""One unbroken spell of watching the runtime, from the first subscriber to the last.

It relays the runtime's events or makes its own, and bridges the runtime's restarts. Each return of the
runtime is met afresh, since it may have been upgraded.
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
from criproxy.features.events.hub import Ending
from criproxy.features.events.ledger import Ledger
from criproxy.features.events.limits import Limits
from criproxy.features.events.merge import Merger
from criproxy.features.events.notices import Origin, SourceChosen, SourceInterrupted, SourceResumed
from criproxy.features.events.relister import Relister
from criproxy.features.events.status_reader import StatusReader
from criproxy.features.events.triggers import Triggers
from criproxy.features.events.values import Event
from criproxy.notices.bus import Notices
from criproxy.relay.call import Call, CallError, Code, Forward, Reply
from criproxy.runtimes.detect import Runtimes

#: A stream that ends sooner, with nothing sent, was never offered.
AT_ONCE_SECONDS = 1.0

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
        emit: Callable[[Event], None],
        on_live: Callable[[], None],
    ) -> None:
        self._choice = choice
        self._runtime = runtime
        self._runtimes = runtimes
        self._notices = notices
        self._limits = limits
        self._on_live = on_live
        self._began = time.monotonic()
        self.ledger = Ledger(time.time_ns())
        self._merger = Merger(self.ledger, emit)
        self._reader = StatusReader(runtime, self.ledger, self._merger)
        self.relister = Relister(runtime, self.ledger, self._merger, self._reader, notices, limits)
        self._triggers = Triggers(self.ledger, self._reader, self.relister, notices)
        self._live = asyncio.Event()
        self._patience = asyncio.timeout(None)
        #: Whether the ledger has been filled from a list, without which there is nothing to compare.
        self._adopted = False
        self._unlistable = False
        #: Of the current attempt: set once it is clear that the events are ours to make.
        self._refused = asyncio.Event()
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
        return self._choice == "auto" and self._adopted and not self._heard

    async def run(self) -> Ending:
        """Returns, with how subscribers' streams must end, only if it can't go on without losing events."""
        try:
            async with self._patience:
                return await _first_of(self._keep_attempting(), self._reader.run())
        except TimeoutError:
            return CallError(
                Code.UNAVAILABLE,
                f"criproxy: the runtime was lost for {format_seconds(self._limits.outage_seconds)}, "
                "so events may be missing; subscribe again, then relist",
            )
        except CallError as error:
            return error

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
                        await self._live.wait()
                    if (self.origin == "synthetic" or self._may_yet_refuse) and not self.is_interrupted:
                        await self._triggers.before(call)
        finally:
            self._holds.remove(hold)
        if self.origin == "runtime":
            return await forward(call)
        return await self._triggers.around(call, forward)

    async def _keep_attempting(self) -> Ending:
        while True:
            self._refused.clear()
            self._heard = False
            try:
                return await _first_of(self._listen(), self._compare())
            except _Interrupted as interruption:
                ending = interruption.ending
            except LookupFailed as error:
                ending = CallError(error.code, error.message)
            if not self._can_bridge(ending):
                return ending
            self._is_first_attempt = False
            if self._interruption is None:
                self._interruption = time.monotonic(), self._merger.made
                self._merger.mending = self._adopted
                self._patience.reschedule(asyncio.get_running_loop().time() + self._limits.outage_seconds)
                self._notices.publish(SourceInterrupted(cause=describe(ending)))
            await asyncio.sleep(POLLING[0])

    def _can_bridge(self, ending: Ending) -> bool:
        if self._adopted:
            return self._live.is_set()
        # A runtime without lists leaves subscribers nothing to relist, so they may as well stay.
        return self._unlistable and isinstance(ending, CallError) and ending.code in _GONE_AWAY

    # Listening

    async def _listen(self) -> Ending:
        if self._choice != "synthetic":
            self._refusal = await self._follow_runtime()
            if self._choice == "runtime":
                return self._refusal
        self._refused.set()
        await self._follow_tasks()
        return await asyncio.Future[Ending]()

    async def _follow_runtime(self) -> Ending:
        """Returns only if the runtime offers no events."""
        call, began = Call(METHODS["GetContainerEvents"], b""), time.monotonic()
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
        self._heard = True
        if not self._live.is_set():
            self._go_live("runtime")
        if sandbox_id := self._merger.relay(body):
            self._reader.overtake(sandbox_id)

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
        if self._adopted:
            await self.relister.catch_up()
        elif not await self._adopt():
            self._resume()
            await self._refused.wait()
            return CallError(Code.UNIMPLEMENTED, _NO_LISTS) if self._refusal is None else self._refusal
        self._merger.mending = False
        if not self._refused.is_set():
            self._go_live("runtime")
            self._resume()
            await _first_of(self._refused.wait(), self._audit_if_lossy())
        self._go_live("synthetic")
        self._resume()
        await self.relister.poll()

    async def _adopt(self) -> bool:
        """False if the runtime has no lists. Its own events flow whether or not this succeeds."""
        backoff = Backoff()
        while True:
            try:
                await self.relister.adopt()
            except LookupFailed as error:
                has_no_lists = error.code is Code.UNIMPLEMENTED
                self._unlistable |= has_no_lists
                await asyncio.sleep(backoff.miss())  # if the stream is failing too, its error comes first
                if not self._refused.is_set():
                    self._go_live("runtime")
                elif not has_no_lists:
                    raise
                if has_no_lists:
                    return False
            else:
                self._adopted = True
                return True

    async def _audit_if_lossy(self) -> bool:
        if self._choice == "auto":
            with suppress(LookupFailed):
                self._merger.mending = (await self._runtimes.identify()).loses_events
        if self._merger.mending:
            await self.relister.audit()
        return await asyncio.Future[bool]()

    def _go_live(self, origin: Origin) -> None:
        if self._is_retired:
            return
        if origin != self.origin:
            self.origin = origin
            self._notices.publish(SourceChosen(source=origin))
        if not self._live.is_set():
            self._live.set()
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


async def _first_of(*work: Coroutine[Any, Any, T]) -> T:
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
