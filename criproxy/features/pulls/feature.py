"""Schedules image pulls and reports their progress."""

import asyncio
import time
from collections.abc import AsyncGenerator, Sequence
from dataclasses import replace
from functools import partial

from criproxy.core.errors import UserError
from criproxy.core.report import Report
from criproxy.core.text import safe
from criproxy.features.base import Context, Feature
from criproxy.features.pulls import images, listing, verdicts
from criproxy.features.pulls.ahead.access import Access
from criproxy.features.pulls.ahead.layers import Layers
from criproxy.features.pulls.ahead.prefetch import Prefetcher
from criproxy.features.pulls.ahead.prepull import Prepuller
from criproxy.features.pulls.ahead.staging import Stager
from criproxy.features.pulls.batch import Batch
from criproxy.features.pulls.cluster import ClusterReports
from criproxy.features.pulls.gate import Gate
from criproxy.features.pulls.held import HeldPulls
from criproxy.features.pulls.limits import KubeletLimits
from criproxy.features.pulls.notices import PullFinished, Result
from criproxy.features.pulls.policy import Prepull, spec_in
from criproxy.features.pulls.pull import Pull
from criproxy.features.pulls.request import read_request
from criproxy.features.pulls.room import Room
from criproxy.features.pulls.sandboxes import Sandboxes
from criproxy.features.pulls.scheduling.ticket import Need
from criproxy.features.pulls.size_check import SizeCheck
from criproxy.features.pulls.transfer import LAYERS_ONLY, image_id
from criproxy.features.pulls.view import PullView
from criproxy.features.pulls.watchers import Watchers, frame_seconds
from criproxy.node import pressure
from criproxy.policy.load import PolicySet
from criproxy.relay.call import Call, Forward, ForwardStream, Metadata, Method, Reply, Sink

REPORT_SECONDS = 0.3


class PullFeature(Feature):
    name = "pulls"
    repeatable = ("PullImage", *images.METHODS)

    def __init__(self, context: Context) -> None:
        self._context = context
        self._reports = ClusterReports(context.notices, context.pods, partial(image_id, context))
        self._gate = gate = Gate(context, self._reports)
        self._held = HeldPulls(context.notices)
        self._access = access = Access(context)
        self._limits = KubeletLimits(gate.scheduler, context.settings.listen)
        self._room = room = Room(context, gate, self._limits)
        self._layers = Layers(
            context, access, room, self._limits, gate, partial(self._in_background, Need.PREFETCH)
        )
        self._prefetcher = Prefetcher(context, self._layers)
        self._stager = Stager(context, self._layers)
        self.prepuller = Prepuller(context, access, room, partial(self._in_background, Need.PREPULL))
        self._size_check = SizeCheck(gate, context.runtimes, room)
        self._images = images.Images(context.runtimes, room)
        self._sandboxes = Sandboxes(context, gate)
        self.watchers = Watchers(self.pulls, gate.clock.busy, self._held.any, self.prepuller.any_waits)
        context.notices.subscribe(PullFinished, lambda _: self.watchers.ended(gate.recent[-1]))

    def wants(self, method: Method) -> bool:
        return method.name in ("PullImage", "RunPodSandbox", *images.METHODS)

    def configure(self, policies: PolicySet) -> None:
        self._reports.settings = spec_in(policies).progress
        self._gate.configure(spec_in(policies))
        self._layers.switch(on=spec_in(policies).prefetch)
        self.prepuller.configure(policies.of(Prepull))

    async def unary(self, call: Call, forward: Forward) -> Reply:
        if call.method.name in images.METHODS:
            return await self._images.unary(call, forward)
        if call.method.name == "RunPodSandbox":
            return await self._sandboxes.start(call, forward)
        if (request := read_request(call, await self._context.runtimes.current())) is None:
            return await forward(call)
        self._prefetcher.kubelet_asks(request)
        return await self._gate.pull(request, call, forward)

    async def stream(self, call: Call, sink: Sink, forward: ForwardStream) -> Metadata:
        return await self._images.stream(call, sink, forward)

    async def _in_background(self, need: Need, call: Call) -> Reply:
        """Past the chain: it is no call of the kubelet's, to be journalled, explained or hit by a fault."""
        request = read_request(call, await self._context.runtimes.current())
        assert request
        if (await self._limits.read()).goes_past and LAYERS_ONLY in call.notes:
            raise verdicts.kubelet_goes_past()
        return await self._gate.pull(request, call, self._context.runtime.route(call.method).unary, need)

    async def run(self) -> None:
        for part in (self._size_check, self._room, self._layers, self.prepuller):
            self._context.scope.start(part.run())
        if self._context.settings.kubeconfig:
            self._context.scope.start(self._report_to_pods())
        await self._gate.clock.run()

    async def _report_to_pods(self) -> None:
        while await self._gate.clock.busy.wait():
            await asyncio.sleep(REPORT_SECONDS)
            self._reports.report(self._views)

    def begin_shutdown(self) -> None:
        self._gate.shutting_down = True
        self._reports.close()
        self._stager.close()
        self._layers.switch(on=False)

    def counts(self) -> dict[str, int]:
        """Background work that waits is no backlog."""
        waiting = [ticket for ticket in self._gate.scheduler.waiting if not ticket.need]
        paused = sum(bool(ticket.pauses) for ticket in waiting)
        return {
            "running": len(self._gate.scheduler.running),
            "queued": len(waiting) - paused,
            "paused": paused,
        }

    def report(self) -> Report:
        gate, runtimes, now = self._gate, self._context.runtimes.known.values(), time.monotonic()
        spec, registries = gate.scheduler.spec, gate.scheduler.registries
        facts = {
            **self.counts(),
            "callers": len(gate.callers),
            "keptLeases": sum(runtime.kept_pulls.pulls for runtime in runtimes),
            "inheritedLeases": sum(runtime.kept_pulls.inherited for runtime in runtimes),
            "watchers": len(self.watchers.inboxes),
        }
        warnings = [
            *self.prepuller.warnings(),
            *(
                f"{each} is rate-limiting pulls, so prefetches and Prepulls from it wait; "
                "log in to it, or use a mirror"
                for each in registries.cooling(now)
            ),
            *(
                f"resuming a pull from {each} lost bytes, so pulls from it aren't paused; "
                "let it serve Range requests"
                for each in registries.lossy(now)
            ),
            *(
                f"pulls show no bytes and aren't paused, because {each.pull_problem}; see the runtime's log"
                for each in runtimes
                if each.pull_problem
            ),
        ]
        if spec.max_io_pressure is not None and pressure.read_percent("io") is None:
            warnings.append(
                f"maxIOPressure has no effect, because {pressure.FOLDER / 'io'} can't be read; "
                "boot with psi=1, or remove it"
            )
        if spec.progress.pod_condition and self._context.settings.kubeconfig is None:
            warnings.append(
                "progress.podCondition has no effect without --kubeconfig; "
                "run `criproxy install --use-kubeconfig`"
            )
        return Report(
            facts, warnings, "{running} running, {queued} waiting, {paused} paused".format_map(facts)
        )

    # For the admin API

    def pulls(self, *, recent: bool = False) -> list[PullView]:
        """Those that have ended, if asked for; then those at the runtime; then the others, in order."""
        ended = [*self.prepuller.views(present=True), *self._gate.recent] if recent else []
        unsent = [*self._held.views.values(), *self.prepuller.views(present=False)]
        return [*ended, *self._views().values(), *unsent]

    async def cancel(self, pull_id: str) -> PullView:
        if (pull := self._gate.pulls.get(pull_id)) is None:
            raise UserError(
                f'no pull "{safe(pull_id, 80)}" is queued or running; `criproxy pulls` lists them'
            )
        callers = len(pull.callers)
        pull.abort(Result.CANCELLED, verdicts.cancelled_by_operator())
        await asyncio.wait([pull.task])
        return replace(self._find_recent(pull_id) or pull.view(time.monotonic()), callers=callers)

    async def pull_ahead(
        self, images: Sequence[str], *, serial: bool, if_not_present: bool
    ) -> AsyncGenerator[list[PullView]]:
        """Frames with each image's pull, until all have ended. Closing it cancels them."""
        batch = Batch(self._context, self._access, images, self._find_recent)
        work = asyncio.create_task(batch.run(serial=serial, if_not_present=if_not_present))
        try:
            done: set[asyncio.Task[None]] = set()
            while not done:
                done, _ = await asyncio.wait([work], timeout=frame_seconds(len(images)))
                yield batch.views(
                    {
                        view.id or view.image: view for view in self.pulls(recent=True) if not view.background
                    }.get
                )
            work.result()
        finally:
            work.cancel()

    def _views(self) -> dict[Pull, PullView]:
        return listing.views(self._gate.pulls.values(), self._gate.scheduler)

    def _find_recent(self, pull_id: str) -> PullView | None:
        return next((view for view in reversed(self._gate.recent) if view.id == pull_id), None)
