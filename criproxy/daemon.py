"""Puts the parts together, starts them in order and stops them in order."""

import asyncio
import gc
import os
import signal
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from functools import partial
from itertools import combinations

from criproxy import __version__, features
from criproxy.admin.daemon_service import DaemonService
from criproxy.admin.server import AdminServer
from criproxy.core.backoff import wait_at_most
from criproxy.core.endpoints import is_live
from criproxy.core.errors import UserError
from criproxy.core.objects import ObjectReader
from criproxy.core.report import Report
from criproxy.core.settings import Settings
from criproxy.core.state import StateFolder
from criproxy.core.supervision import WIND_DOWN_SECONDS, keep_running
from criproxy.cri.client import RuntimeClient
from criproxy.cri.methods import METHODS
from criproxy.hosting.pipeline import Pipeline
from criproxy.inventory.inventory import Inventory
from criproxy.kube import metrics as kube_metrics
from criproxy.notices.bus import Notice, Notices
from criproxy.notices.daemon import DaemonStopped, Degraded, Draining, Serving
from criproxy.notices.metrics import Registry
from criproxy.policy import metrics as policy_metrics
from criproxy.policy.lastgood import Start
from criproxy.policy.load import PolicyError
from criproxy.policy.store import PolicyStore
from criproxy.relay import sockets
from criproxy.relay.memory import Trimmer
from criproxy.relay.priority import go_first
from criproxy.relay.server import Relay
from criproxy.relay.upstream import Upstream
from criproxy.service.bypass import is_bypassed, keeping_bypass_out
from criproxy.service.notify import Notifier, held_sockets
from criproxy.telemetry import metrics as daemon_metrics
from criproxy.telemetry.health import health_server, watch_connections
from criproxy.telemetry.logs import Logs

#: What systemd is asked to allow for a stop, beyond the drain.
EXIT_SECONDS = 5.0
#: The calls that a stop doesn't wait for. It does wait for a streamed list.
OPEN_ENDED = frozenset({"PullImage", "GetContainerEvents"})


def check_paths(settings: Settings) -> None:
    """Refuse a socket of ours that is also the runtime's, or our other one."""
    ours = {"--listen": settings.listen, "--admin-socket": settings.admin_socket}
    for flag, path in ours.items():
        for endpoint in (settings.runtime_endpoint, settings.image_endpoint):
            if sockets.same_socket(path, endpoint):
                raise UserError(
                    f"{flag} {path} is the same socket as the runtime's own, {endpoint}; "
                    "give the proxy a path of its own"
                )
    for a, b in combinations(ours, 2):
        if sockets.same_socket(ours[a], ours[b]):
            raise UserError(f"{a} and {b} are the same socket, {ours[a]}; give each its own path")
    if settings.take_over:
        others = (settings.runtime_endpoint, settings.image_endpoint, settings.admin_socket)
        is_listen = os.path.realpath(settings.take_over) == os.path.realpath(settings.listen)
        if is_listen or any(sockets.same_socket(settings.take_over, other) for other in others):
            raise UserError(f"--take-over {settings.take_over} must be a name that only the bypass has")


class Daemon:
    """Make it on the event loop."""

    def __init__(self, settings: Settings, logs: Logs, rehearsal: StateFolder | None = None) -> None:
        """With `rehearsal` for a state folder, it is made to `rehearse` beside a daemon that serves."""
        check_paths(settings)
        self._held = held_sockets()
        #: If someone has deleted the socket that systemd holds, we make our own.
        self._own_path = None if self._held and is_live(settings.listen) else settings.listen
        if rehearsal is None:
            if self._own_path:
                sockets.check_free(self._own_path)
            sockets.check_free(settings.admin_socket)
        self._systemd = Notifier()
        self._settings = settings
        self._serving = False
        self._problems: list[str] = []
        self._notices = notices = Notices()
        notices.subscribe(Notice, logs.notice)
        registry = Registry(notices)

        self._state = state = rehearsal or StateFolder(
            settings.state_dir, lambda problem: notices.publish(Degraded(problem=problem))
        )
        state.lock()
        self._policies = policies = PolicyStore(
            settings.policies,
            state,
            notices,
            features.loader(settings),
            settings.policy_origin,
            settings.node_name if settings.kubeconfig else None,
        )

        self._upstreams = {
            path: Upstream(path) for path in {settings.runtime_endpoint, settings.image_endpoint}
        }
        runtime = RuntimeClient(
            self._upstreams[settings.runtime_endpoint], self._upstreams[settings.image_endpoint]
        )
        inventory = Inventory(runtime, notices)
        self._kube = None
        kube_metrics.register(
            registry, inventory.pods, lambda: self._kube.writes_queued() if self._kube else {}
        )
        if settings.kubeconfig:
            from criproxy.kube.link import KubeLink

            self._kube = KubeLink(settings, notices, policies, inventory.pods)
        makers = {
            name: features.part(name, features.entry(name).feature) for name in features.running(settings)
        }
        cluster = self._kube.objects if self._kube else ObjectReader()
        self._pipeline = Pipeline(
            makers,
            settings,
            notices,
            state,
            runtime,
            inventory,
            cluster,
            registry,
            logs_calls=logs.enabled("debug"),
        )
        self._hosts = list(self._pipeline.hosts.values())
        self._journal = journal = self._pipeline.journal

        self._relay = Relay(self._pipeline.chain, METHODS.values(), OPEN_ENDED)
        self._http = health_server(registry, runtime, lambda: self._serving)
        daemon_metrics.register(
            registry, journal.totals, lambda: logs.writer.dropped, lambda: len(state.problems)
        )
        policy_metrics.register(registry)
        own = DaemonService(
            notices.scope, settings, runtime, policies, journal, self._reports, lambda: self._http.address
        )
        services = [partial(getattr, host, "service") for host in self._hosts if host.service]
        self._admin = AdminServer([lambda: own, *services])

    def rehearse(self) -> tuple[Start, list[str]]:
        """Load what a start loads, and say what is lacking. Configuring is left out: it starts plugins."""
        start = self._policies.start()
        problems = (problem for host in self._hosts for problem in host.feature.check())
        return start, [*self._policies.current.lacks(self._policies.loader.unused), *problems]

    async def run(self) -> None:
        """Serve until SIGTERM or SIGINT. The kubelet's socket is served last and left first."""
        stop = asyncio.Event()
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, stop.set)
        loop.add_signal_handler(signal.SIGINT, stop.set)
        async with AsyncExitStack() as stack:
            stack.callback(self._state.close)
            # Faults come last: going back to the old set can't undo the release of a held call.
            for host in reversed(self._hosts):
                self._policies.subscribe(host.configure, host.name)
            self._policies.start()
            loop.add_signal_handler(signal.SIGHUP, self._background, "policies", self._reload)

            stack.push_async_callback(self._stop_background)
            self._background("watchdog", self._systemd.feed_watchdog)
            self._background("state", self._state.run)
            self._background("policies", self._policies.run)
            self._background("memory", Trimmer().run)
            self._background("health", partial(watch_connections, self._upstreams.values(), self._notices))
            self._background("features", self._pipeline.run)
            if self._kube:
                self._background("kube", self._kube.run)

            stack.callback(self._http.close)
            await self._start_http()
            stack.push_async_callback(self._admin.stop)
            await self._admin.start(self._settings.admin_socket)
            gc.freeze()  # what exists by now lives for good, so later collections needn't walk it
            await self._hold_back(stop)
            if not stop.is_set():
                lock = keeping_bypass_out(self._settings.listen, self._settings.take_over)
                await stack.enter_async_context(lock)
                stack.push_async_callback(self._relay.stop, self._settings.drain_seconds)
                go_first()
                await self._relay.start(self._own_path, self._held)
                self._announce()
                await stop.wait()
            self._begin_shutdown()
        self._notices.publish(DaemonStopped())

    async def _start_http(self) -> None:
        if (address := self._settings.metrics_address) is None:
            return
        try:
            await self._http.start(*address)
        except OSError as error:  # the node needs us more than it needs our metrics
            problem = (
                f"no metrics or health checks: can't listen on {address[0]}:{address[1]}: {error.strerror}; "
                "choose another --metrics-address"
            )
            self._problems.append(problem)
            self._notices.publish(Degraded(problem=problem))

    async def _hold_back(self, stop: asyncio.Event) -> None:
        """After a crash loop the bypass stays a while, so that the kubelet has a steady connection."""
        seconds = self._settings.take_over_delay_seconds
        if not (seconds and is_bypassed(self._settings.listen, self._settings.take_over)):
            return
        problem = (
            f"the bypass serves the kubelet for the first {seconds:g} s, and no policy applies; "
            "wait, and look in the log for why criproxy crashed"
        )
        self._problems.append(problem)
        self._notices.publish(Degraded(problem=problem))
        self._systemd.ready(problem)  # the kubelet's own start must not wait for this
        await wait_at_most(stop, seconds)
        self._problems.remove(problem)

    def _announce(self) -> None:
        self._serving = True
        self._systemd.ready("serving")
        self._notices.publish(
            Serving(
                version=__version__,
                listen=str(self._settings.listen),
                runtime_endpoint=str(self._settings.runtime_endpoint),
                image_endpoint=str(self._settings.image_endpoint),
                admin_socket=str(self._settings.admin_socket),
                metrics_address=self._http.address,
            )
        )

    def _begin_shutdown(self) -> None:
        self._serving = False
        self._systemd.stopping(2 * self._settings.drain_seconds + EXIT_SECONDS)
        self._notices.publish(
            Draining(calls_in_flight=self._journal.in_flight, grace_seconds=self._settings.drain_seconds)
        )
        for host in self._hosts:
            host.begin_shutdown()

    async def _reload(self) -> None:
        with suppress(PolicyError):  # the store reports it
            await self._policies.reload()

    def _reports(self) -> dict[str, Report]:
        stored = [f"{each}; check the state folder's disk and files" for each in self._state.problems]
        reports = {"daemon": Report(warnings=[*self._problems, *stored])}
        reports |= dict.fromkeys(features.FEATURES, Report(summary="off; --features leaves it out"))
        parts = {host.name: host.report for host in self._hosts}
        for name, report in (parts | ({"kube": self._kube.report} if self._kube else {})).items():
            reports[name] = Report(warnings=[f"a bug in criproxy hides the status of {name}"])
            with self._notices.guard(name, "status"):
                reports[name] = report()
        return reports

    def _background(self, name: str, work: Callable[[], Awaitable[None]]) -> None:
        self._notices.scope.start(keep_running(work, partial(self._notices.crashed, name, "background work")))

    async def _stop_background(self) -> None:
        tasks = self._notices.scope.tasks
        for task in tasks:
            task.cancel()
        if tasks:
            await asyncio.wait(tasks, timeout=WIND_DOWN_SECONDS)
