"""Records each pod's start, and says where its time went."""

import asyncio
import heapq
import time
from collections.abc import Callable
from dataclasses import replace

from criproxy.admin.v1.starts_pb2 import SumStartsResponse
from criproxy.core.backoff import wait_at_most
from criproxy.core.errors import UserError
from criproxy.core.report import Report
from criproxy.core.subject import Pod
from criproxy.cri.methods import with_streams
from criproxy.features.base import Context, Feature
from criproxy.features.starts import traces
from criproxy.features.starts.annotation import annotations_of
from criproxy.features.starts.calls import METHODS, Calls
from criproxy.features.starts.exits import Exits
from criproxy.features.starts.explanation import Explanation, explain
from criproxy.features.starts.history import History
from criproxy.features.starts.messages import figures, message
from criproxy.features.starts.notices import StartFinished
from criproxy.features.starts.pulls import PullStates
from criproxy.features.starts.record import SUCCESSES, Row, Start
from criproxy.features.starts.speeds import Adviser, Speeds, holdups
from criproxy.features.starts.tracker import Clocks, Followed, Tracker
from criproxy.inventory.changes import PodChanged, Stopped
from criproxy.notices.cluster import ClusterEvent
from criproxy.notices.daemon import Degraded
from criproxy.relay.call import Call, Forward, Method, Reply
from criproxy.runtimes.base import Cures

#: Steps are gathered for this long, so a kill loses no more.
REST_SECONDS = 1.0
#: A start that has made no call for a while is looked at less often, since it may stay so for days.
LIVELY_SECONDS = 30.0
STUCK_SECONDS = 10.0
#: With no start under way, it only has old ones to remove.
IDLE_SECONDS = 3600.0
#: The API server drops an Event an hour after its last change.
RENEW_SECONDS = 1800.0
#: These show that the kubelet goes through us, and it lists every second or two. A pull may be all we get.
_SIGNS_OF_LIFE = with_streams(["ListPodSandbox", *METHODS - {"PullImage"}])

PodTest = Callable[[Pod | None], bool]


class StartFeature(Feature):
    name = "starts"

    def __init__(self, context: Context) -> None:
        self._context = context
        self._history = History(context.state)
        self._traces = traces.Traces(context.settings.node_name)
        clocks = Clocks(time.monotonic, time.time, lambda: max(map(context.last_arrival, _SIGNS_OF_LIFE)))
        node_name = context.settings.node_name
        self._tracker = Tracker(context.inventory, node_name, clocks, self._changed, self._finished)
        self._exits = Exits(self._tracker, context.runtime, context.scope)
        self._calls = Calls(self._tracker, PullStates(context.notices), self._exits)
        self._speeds = Speeds(context.notices, context.state)
        self._has_api = context.settings.kubeconfig is not None
        self._has_news = asyncio.Event()
        self._finished_count = 0
        context.notices.subscribe(PodChanged, self._tracker.pod_changed)
        context.notices.subscribe(Stopped, self._tracker.stopped)

    def wants(self, method: Method) -> bool:
        return method.name in METHODS

    async def unary(self, call: Call, forward: Forward) -> Reply:
        return await self._calls.unary(call, forward)

    def check(self) -> list[str]:
        problems = self._history.check()
        try:
            if self._traces.is_on:
                traces.exporter_class()
        except UserError as error:
            problems.append(str(error))
        return problems

    async def run(self) -> None:
        """The work is done by other tasks, so that the store is closed last, and nothing interrupts that."""
        scope = self._context.scope
        try:
            scope.guarded(self._restore, "its start")()  # no call is served before the first `await`
            for work in (self._export, self._history.writer.run, self._keep):
                scope.start(work())
            await asyncio.Future()
        finally:
            try:
                self._save_for_the_next()
            finally:
                await self._history.close()

    def report(self) -> Report:
        facts = {
            "underWay": len(self._tracker.under_way()),
            "finished": self._finished_count,
            "unsaved": len(self._history.unsaved),
        }
        warnings = [self._traces.problem] if self._traces.problem else []
        return Report(facts, warnings, "{underWay} under way, {finished} finished".format_map(facts))

    # For the admin API

    @property
    def store_problem(self) -> str | None:
        return self._history.problem

    async def adviser(self) -> Adviser:
        """The runtime is looked at only if a pull was held up."""
        found = list(holdups(self._speeds.pulls, time.time()))
        return Adviser(found, await (await self._context.runtimes.current()).cures() if found else Cures())

    async def latest(self, is_wanted: PodTest, most: int) -> list[Explanation]:
        """The latest start of each pod name that fits, the newest first."""

        def choose(rows: list[Row]) -> list[Row]:
            by_name = {(row.namespace, row.name): row for row in rows}
            return heapq.nlargest(most, by_name.values(), key=lambda row: row.began)

        return await self._find(is_wanted, choose)

    async def slowest(self, is_wanted: PodTest, most: int, after: float) -> list[Explanation]:
        now = {each.start.id: each.now() for each in self._tracker.followed.values()}

        def seconds(row: Row) -> float:
            return (row.ended or now.get(row.id, row.began)) - row.began

        def choose(rows: list[Row]) -> list[Row]:
            return heapq.nlargest(most, (row for row in rows if row.began >= after), key=seconds)

        found = await self._find(is_wanted, choose)
        return sorted(found, key=lambda each: -each.total_seconds)  # some have gone on meanwhile

    async def sums(self, is_wanted: PodTest, by: str, after: float) -> SumStartsResponse:
        """`is_wanted` is shown only a pod's namespace."""
        self._refresh()
        live = await self._history.not_stored([each.as_it_stands() for each in self._tracker.under_way()])
        recent = await self._explained([start for start in live.values() if start.began >= after])
        found = await self._history.sums(
            by, lambda namespace: is_wanted(Pod(namespace, "", "")), after, list(map(figures, recent)), live
        )
        found.node = self._context.settings.node_name
        return found

    async def _find(self, is_wanted: PodTest, choose: Callable[[list[Row]], list[Row]]) -> list[Explanation]:
        tracker = self._tracker
        for each in tracker.under_way():
            if is_wanted(each.start.pod):
                self._exits.look_up(each, each.start.maybe_running())
        await self._exits.wait()
        self._refresh()
        found = await self._history.find(
            lambda rows: choose([row for row in rows if is_wanted(Pod(row.namespace, row.name, ""))]),
            [each.as_it_stands() for each in tracker.followed.values()],
        )
        return await self._explained(found)

    async def _explained(self, starts: list[Start]) -> list[Explanation]:
        explanations = []
        for start in starts:
            followed = self._tracker.followed.get(start.uid)
            explanations.append(explain(start, followed.now() if followed else time.time()))
            await asyncio.sleep(0)  # calls go first
        return explanations

    def _restore(self) -> None:
        starts, alive_at = self._history.recent()
        for start in starts:
            if start.ended is None or (start.until == "started" and not start.is_watched):
                start.is_watched &= self._has_api
                self._tracker.restore(start, alive_at)

    def _changed(self, followed: Followed) -> None:
        self._history.unsaved[followed.start.id] = followed.start
        self._has_news.set()

    def _finished(self, followed: Followed) -> None:
        """One that got nowhere may have ended on a container that crashed."""
        start = followed.start
        unsure = [] if start.until in SUCCESSES else start.maybe_running()
        self._exits.look_up(followed, unsure, self._publish_finish)

    def _publish_finish(self, followed: Followed) -> None:
        self._history.writer.changed()  # at once, or after a kill it would finish again, and later
        # A copy, since the start may yet go on, and a trace is made later.
        explanation, before = explain(replace(start := followed.start), 0), followed.reported_ms
        followed.reported_ms, total = explanation.causes.total(), explanation.total_seconds
        if before == followed.reported_ms:  # a container has only restarted
            return
        self._finished_count += before is None
        self._context.notices.publish(
            StartFinished(
                pod=start.pod,
                until=start.until or "",
                total_seconds=total,
                phases={phase.value: seconds for phase, seconds in explanation.phases(before or 0).items()},
                repositories=explanation.repositories(before or 0),
                continued=before is not None,
            )
        )
        self._traces.send(explanation)
        is_slow = 0 < self._context.settings.slow_start_seconds < total
        if followed.event_seconds or (is_slow and start.until not in ("deleted", "abandoned")):
            self._publish_event(followed, explanation)

    def _review_stuck(self) -> None:
        """One that never ends needs its Event most. With the watch down, it may be Ready unseen."""
        limit = self._context.settings.slow_start_seconds
        for followed in self._tracker.under_way() if limit else ():
            start, last = followed.start, followed.event_seconds or limit
            seconds = followed.now() - start.began
            is_time_to_tell = seconds > last + min(last, RENEW_SECONDS)
            if is_time_to_tell and self._context.pods.specs_in_force(start.pod) is not None:
                followed.event_seconds = seconds
                self._exits.look_up(followed, start.maybe_running(), self._publish_stuck)

    def _publish_stuck(self, followed: Followed) -> None:
        if followed.start.ended is None:
            self._publish_event(followed, explain(followed.start, followed.now()))

    def _publish_event(self, followed: Followed, explanation: Explanation) -> None:
        start, followed.event_seconds = followed.start, explanation.total_seconds
        key = "" if start.since == "binding" else start.id  # a pod is bound once, even if the store is lost
        self._context.notices.publish(
            ClusterEvent(
                pod=start.pod,
                key=key,
                reason="SlowStart",
                message=explanation.breakdown(),
                is_single=True,
                annotations=annotations_of(message(explanation)),
            )
        )

    async def _keep(self) -> None:
        """While a start is under way, each save also marks how long criproxy was there to see it."""
        while True:
            await wait_at_most(self._has_news, self._pause_seconds())
            await asyncio.sleep(REST_SECONDS)
            self._tracker.tick()
            self._save()
            self._review_stuck()

    def _save_for_the_next(self) -> None:
        """The next build, or the next daemon, goes on from what is stored."""
        self._refresh()
        for followed in self._calls.let_go():
            self._changed(followed)
        if self._tracker.under_way() or self._history.unsaved:
            self._history.writer.changed()

    def _save(self) -> None:
        self._refresh()
        self._has_news.clear()
        self._history.writer.changed()

    def _refresh(self) -> None:
        for followed in self._calls.refresh():
            self._changed(followed)

    def _pause_seconds(self) -> float:
        starts = self._tracker.under_way()
        if any(each.now() < each.start.last_activity() + LIVELY_SECONDS for each in starts):
            return 0
        return STUCK_SECONDS if starts else IDLE_SECONDS

    async def _export(self) -> None:
        if self._traces.is_on:
            await self._traces.run()
        if self._traces.problem:
            self._context.notices.publish(Degraded(problem=self._traces.problem))
