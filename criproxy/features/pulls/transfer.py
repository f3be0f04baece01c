"""Carries out the scheduler's decisions for one pull: waits, sends, pauses and sends again."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

from criproxy.cri.client import LookupFailed, RuntimeClient
from criproxy.cri.v1 import cri_pb2 as cri
from criproxy.features.pulls import verdicts
from criproxy.features.pulls.notices import PullPaused, PullResumed, PullStarted
from criproxy.features.pulls.pull import Pull
from criproxy.features.pulls.sampler import Follower
from criproxy.features.pulls.scheduler import Scheduler
from criproxy.features.pulls.ticket import Phase
from criproxy.notices.bus import FeatureCrashed, Notices
from criproxy.relay.call import CallError, Code, Reply
from criproxy.runtimes.containerd.api import LEASE_HEADER
from criproxy.runtimes.containerd.leases import Lease, Leases

#: A deadline nearer than this is kept by us alone. At the runtime it would end a call that others may join.
NEAR_DEADLINE_SECONDS = 3.0
#: The runtime's clock for a deadline may run out a moment before ours.
DEADLINE_SLACK_SECONDS = 0.05
#: The most that a last look at its bytes delays a pull's reply or pause.
LAST_LOOK_SECONDS = 0.25


async def is_present(runtime: RuntimeClient, image: str, handler: str = "") -> bool:
    """False also if the runtime doesn't say."""
    request = cri.ImageStatusRequest(image=cri.ImageSpec(image=image, runtime_handler=handler))
    with suppress(LookupFailed):
        return bool((await runtime.call("ImageStatus", request, cri.ImageStatusResponse)).image.id)
    return False


@dataclass(frozen=True, slots=True)
class Services:
    """What all transfers share."""

    scheduler: Scheduler
    leases: Leases
    runtime: RuntimeClient
    notices: Notices
    follower_for: Callable[[Pull], Follower]


class Transfer:
    def __init__(self, pull: Pull, services: Services) -> None:
        #: Every lease that was asked for.
        self.leases: list[Lease] = []
        self._pull = pull
        self._ticket = pull.ticket
        self._services = services
        self._lease: Lease | None = None
        self._follower = services.follower_for(pull)
        self._presence: asyncio.Task[None] | None = None
        self._sent = False

    async def run(self) -> Reply | CallError | None:
        """The runtime's answer, or None if the ticket timed out."""
        ticket = self._ticket
        try:
            if ticket.opaque:
                self._ask_presence()
            while ticket.timeout is None:
                if ticket.phase is Phase.WAITING:
                    await self._change()
                elif ticket.phase is Phase.STOPPING:
                    self._park()
                else:
                    await self._prepare()
                    if ticket.phase is Phase.RUNNING and (outcome := await self._attempt()):
                        return outcome
            return None
        finally:
            if self._presence:
                self._presence.cancel()

    async def _change(self) -> None:
        await self._pull.changed.wait()
        self._pull.changed.clear()

    def _park(self) -> None:
        pull, ticket = self._pull, self._ticket
        self._services.notices.publish(
            PullPaused(subject=pull.request.subject, id=pull.id, waiting_for=ticket.held_for or "")
        )
        self._services.scheduler.stopped(ticket)

    async def _prepare(self) -> None:
        request = self._pull.request
        if not request.leased and (self._lease is None or self._lease.is_old):
            self._lease = await self._services.leases.acquire(request.image, self.leases.append)
        if self._lease is None and not self._ticket.opaque:
            self._services.scheduler.cannot_measure(self._ticket, sent=False)
            self._ask_presence()

    def _ask_presence(self) -> None:
        async def ask() -> None:
            request = self._pull.request
            present = await is_present(self._services.runtime, request.image, request.handler)
            if present and self._ticket.bytes_left is None:
                self._services.scheduler.found_present(self._ticket)

        self._presence = asyncio.create_task(ask())

    async def _attempt(self) -> Reply | CallError | None:
        """Send the pull. None if it has to stop, or to be sent again."""
        pull, lease, deadline = self._pull, self._lease, self._deadline()
        self._announce()
        caller = next(iter(pull.callers))
        header = ((LEASE_HEADER, lease.id),) if lease else ()
        call = replace(caller.call, metadata=(*caller.call.metadata, *header), deadline=deadline)

        async def send() -> Reply | CallError:
            try:
                return await caller.forward(call)
            except CallError as error:
                return error.with_traceback(None)

        sending = asyncio.create_task(send())
        tasks: list[asyncio.Task[object]] = [sending]
        if lease:
            tasks.append(asyncio.create_task(self._follow(lease)))
        sending.add_done_callback(lambda _: pull.changed.set())
        try:
            while self._ticket.phase is Phase.RUNNING and not sending.done() and not (lease and lease.is_old):
                await self._change()
            if sending.cancelled():  # not by us, so this is no pause
                return verdicts.interrupted()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)  # the slot is ours until the runtime has been told

        outcome = None if sending.cancelled() else sending.result()
        if isinstance(outcome, CallError) and self._outlived(deadline, outcome):
            outcome = None
        if lease and not isinstance(outcome, CallError):
            await self._last_look(lease, finished=outcome is not None)
        return outcome

    def _announce(self) -> None:
        pull, ticket = self._pull, self._ticket
        subject = pull.request.subject
        if self._sent:
            self._services.notices.publish(PullResumed(subject=subject, id=pull.id))
        else:
            queue_seconds = ticket.waited_seconds
            self._services.notices.publish(
                PullStarted(subject=subject, id=pull.id, queue_seconds=queue_seconds)
            )
        self._sent = True

    def _deadline(self) -> float | None:
        """The latest of the callers' deadlines."""
        latest = max(caller.call.deadline or float("inf") for caller in self._pull.callers)
        return latest if NEAR_DEADLINE_SECONDS < latest - time.monotonic() < float("inf") else None

    def _outlived(self, deadline: float | None, error: CallError) -> bool:
        """Whether the call died of a deadline, and a caller with more time has joined since it was sent."""
        return (
            deadline is not None
            and time.monotonic() > deadline - DEADLINE_SLACK_SECONDS
            and error.code in (Code.DEADLINE_EXCEEDED, Code.CANCELLED, Code.UNKNOWN)
            and any((caller.call.deadline or float("inf")) > deadline for caller in self._pull.callers)
        )

    async def _follow(self, lease: Lease) -> None:
        with self._guarded():
            await self._follower.follow(lease)
        self._pull.changed.set()

    async def _last_look(self, lease: Lease, *, finished: bool) -> None:
        with self._guarded():
            if not (finished and self._ticket.is_unpacking):
                with suppress(TimeoutError):
                    async with asyncio.timeout(LAST_LOOK_SECONDS):
                        await self._follower.look(lease)
            self._follower.stop(finished=finished)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """A bug in following a pull costs its progress, not the pull."""
        try:
            yield
        except Exception as error:
            self._services.notices.publish(FeatureCrashed.of("pulls", "progress", error))
            self._services.scheduler.cannot_measure(self._ticket, sent=True)
