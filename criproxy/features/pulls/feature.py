"""Schedules image pulls and reports their progress."""

import asyncio
import time
from collections.abc import AsyncGenerator, Sequence
from functools import partial

from criproxy.core.errors import UserError
from criproxy.core.text import safe
from criproxy.features.base import Context, Feature, Report
from criproxy.features.pulls import pressure, verdicts
from criproxy.features.pulls.cluster import ClusterReports
from criproxy.features.pulls.gate import MAX_CALLERS, Gate
from criproxy.features.pulls.listing import Snapshot
from criproxy.features.pulls.notices import DiskPressure, PullFinished, Result
from criproxy.features.pulls.policy import spec_in
from criproxy.features.pulls.prepull import Batch
from criproxy.features.pulls.request import read_request
from criproxy.features.pulls.transfer import is_present
from criproxy.features.pulls.view import PullView
from criproxy.policy.load import PolicySet
from criproxy.relay.call import Call, Code, Forward, Method, Reply

TICK_SECONDS = 0.1
#: Pressure and the reports on pods are looked at on every so many ticks.
SLOW_TICKS = 3
FRAME_SECONDS = 0.2
#: Each pull that a frame lists delays the next by this much, so that watching a long queue stays cheap.
FRAME_SECONDS_PER_PULL = 0.001
FLUSH_SECONDS = 0.5


class PullFeature(Feature):
    name = "pulls"
    repeatable = ("PullImage",)

    def __init__(self, context: Context) -> None:
        self._context = context
        self._reports = ClusterReports(context.notices, context.pods, partial(is_present, context.runtime))
        self._gate = Gate(context, self._reports)
        self._scheduler = self._gate.scheduler
        self._watchers = 0

    def wants(self, method: Method) -> bool:
        return method.name == "PullImage"

    def configure(self, policies: PolicySet) -> None:
        self._reports.settings = spec_in(policies).progress
        self._gate.configure(spec_in(policies))

    async def unary(self, call: Call, forward: Forward) -> Reply:
        if (request := read_request(call)) is None:
            return await forward(call)
        if not self._gate.pulls:
            self._read_pressure()
        return await self._gate.pull(request, call, forward)

    async def run(self) -> None:
        gate = self._gate
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(
                    gate.leases.sweep(lambda: [pull.request.image for pull in gate.pulls.values()])
                )
                group.create_task(self._keep_time())
        finally:
            if gate.shutting_down:
                await gate.leases.flush(FLUSH_SECONDS)

    def begin_shutdown(self) -> None:
        self._gate.shutting_down = True
        self._reports.close()

    def report(self) -> Report:
        scheduler, leases, now = self._scheduler, self._gate.leases, time.monotonic()
        spec, waiting = scheduler.spec, scheduler.waiting
        facts = {
            "running": len(scheduler.running),
            "queued": len(waiting) - waiting.paused,
            "paused": waiting.paused,
            "callers": self._gate.callers,
            "maxCallers": MAX_CALLERS,
            "maxParallel": spec.max_parallel,
            "maxParallelLarge": min(spec.max_parallel_large, spec.max_parallel),
            "inheritedLeases": leases.inherited,
            "watchers": self._watchers,
        }
        warnings = [
            f"{registry} is rate-limiting pulls, so new ones from it wait"
            for registry in scheduler.registries.cooling(now)
        ]
        warnings += [
            f"resuming a pull from {registry} lost bytes, so pulls from it aren't paused"
            for registry in scheduler.registries.lossy(now)
        ]
        if leases.problem and leases.problem.code is not Code.UNIMPLEMENTED:
            warnings.append(f"pulls show no bytes and aren't paused, because leases fail: {leases.problem}")
        if spec.max_io_pressure is not None and pressure.read_percent() is None:
            warnings.append(f"maxIOPressure has no effect, because {pressure.PATH} can't be read")
        if spec.progress.pod_condition and self._context.settings.kubeconfig is None:
            warnings.append("progress.podCondition has no effect without --kubeconfig")
        return Report(
            facts, warnings, "{running} running, {queued} waiting, {paused} paused".format_map(facts)
        )

    # For the admin API

    def pulls(self, *, recent: bool = False) -> list[PullView]:
        """Those that have ended, if asked for; then those at the runtime; then the others, in order."""
        views = map(Snapshot(self._scheduler).view, self._gate.pulls.values())
        return [*(self._gate.recent if recent else ()), *sorted(views, key=lambda view: view.position or 0)]

    def cancel(self, pull_id: str) -> PullView:
        if (pull := self._gate.pulls.get(pull_id)) is None:
            raise UserError(
                f'no pull "{safe(pull_id, 80)}" is queued or running; `criproxy pulls` lists them'
            )
        self._gate.abort(pull, Result.CANCELLED, verdicts.cancelled_by_operator())
        return pull.view(time.monotonic())

    async def watch(self) -> AsyncGenerator[list[PullView]]:
        """Frames of the pulls that ended since the last frame, and the live ones. Silent while idle."""
        ended: list[PullView] = []

        def finished(_: PullFinished) -> None:
            ended.append(self._gate.recent[-1])
            del ended[:-MAX_CALLERS]

        unsubscribe = self._context.notices.subscribe(PullFinished, finished)
        self._watchers += 1
        try:
            while True:
                frame = ended + [view for view in self.pulls() if not view.is_over]
                ended.clear()
                yield frame
                await asyncio.sleep(FRAME_SECONDS + FRAME_SECONDS_PER_PULL * len(frame))
                if not (ended or self._gate.pulls):
                    await self._gate.busy.wait()
        finally:
            self._watchers -= 1
            unsubscribe()

    async def pull_ahead(
        self, images: Sequence[str], *, serial: bool, if_not_present: bool
    ) -> AsyncGenerator[list[PullView]]:
        """Frames with each image's pull, until all have ended. Closing it cancels them."""
        batch = Batch(self._context, images, self._find_recent)
        work = asyncio.create_task(batch.run(serial=serial, if_not_present=if_not_present))
        try:
            done: set[asyncio.Task[None]] = set()
            while not done:
                done, _ = await asyncio.wait(
                    [work], timeout=FRAME_SECONDS + FRAME_SECONDS_PER_PULL * len(images)
                )
                yield batch.views({view.id: view for view in self.pulls(recent=True)}.get)
            work.result()
        finally:
            work.cancel()

    def _find_recent(self, pull_id: str) -> PullView | None:
        return next((view for view in reversed(self._gate.recent) if view.id == pull_id), None)

    # Time

    async def _keep_time(self) -> None:
        while await self._gate.busy.wait():
            for _ in range(SLOW_TICKS):
                due = time.monotonic() + TICK_SECONDS
                await asyncio.sleep(TICK_SECONDS)
                # Only containerd 1 is known to give each pull download slots of its own.
                version = self._gate.leases.runtime_version
                self._scheduler.downloads_are_shared = not version.removeprefix("v").startswith("1.")
                self._scheduler.tick(late_seconds=max(time.monotonic() - due, 0))
            self._read_pressure()
            if self._context.settings.kubeconfig:
                self._reports.report(Snapshot(self._scheduler).view)

    def _read_pressure(self) -> None:
        scheduler = self._scheduler
        limit = scheduler.spec.max_io_pressure
        percent = None if limit is None else pressure.read_percent()
        if (busy := pressure.is_busy(percent, limit, scheduler.disk_is_busy)) != scheduler.disk_is_busy:
            scheduler.disk_is_busy = busy
            self._context.notices.publish(DiskPressure(percent=percent, one_at_a_time=busy))
