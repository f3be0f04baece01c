"""Hosts any features as the daemon does, before the simulator, with no socket or thread."""

import asyncio
import collections
import inspect
from contextlib import aclosing, suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

from criproxy import features
from criproxy.core.objects import ObjectReader
from criproxy.core.state import StateFolder
from criproxy.core.subject import Pod
from criproxy.cri.client import RuntimeClient
from criproxy.cri.methods import LIST_OF, METHODS
from criproxy.cri.v1 import cri_pb2 as cri
from criproxy.hosting.pipeline import Pipeline
from criproxy.inventory.facts import PodNeeds
from criproxy.inventory.inventory import Inventory
from criproxy.inventory.pods import PodTable, SeenPod
from criproxy.notices.bus import FeatureCrashed, Notice, Notices
from criproxy.notices.metrics import Registry
from criproxy.relay.call import Call, CallError, Code, Reply
from criproxy.testing import SimulatedRuntime
from criproxy.testing.simulator.routes import headers

SETTINGS = {
    "event_source": "auto",
    "enable_faults": True,
    "kubeconfig": "given",
    "listen": Path("/absent/criproxy.sock"),
    "node_name": "node",
    "slow_start_seconds": 30,
    "take_over": None,
}


class Received:
    def __init__(self):
        self.bodies = []

    @property
    def events(self):
        return [cri.ContainerEventResponse.FromString(body) for body in list(self.bodies)]

    def steps(self):
        """The kinds of event of each ID, in order."""
        steps = collections.defaultdict(list)
        for event in self.events:
            steps[event.container_id].append(event.container_event_type)
        return steps


class Recorder(Received):
    """A subscriber's sink."""

    def __init__(self, frozen=False):
        super().__init__()
        self.started = False
        self._frozen = frozen

    async def start(self, headers):
        self.started = True

    async def send(self, message):
        if self._frozen:
            await asyncio.Future()
        self.bodies.append(message)


class NoState:
    def load(self, *_):
        return None

    save = close = load


class Pods(PodTable):
    """The real table, with a test's shortcuts. A pod's UID is its name."""

    def put(self, uid, **fields):
        seen = self.get(uid) or SeenPod(namespace="default", name=uid, uid=uid, api_uid=uid)
        self.update(replace(seen, **fields))

    def bind(self, uid, *images, **needs):
        """With no images, it has started."""
        self.put(uid, needs=PodNeeds(Pod("default", uid, uid), images, **needs) if images else None)

    def delete(self, uid):
        self.forget(uid, deleted=True)


class LocalRuntime:
    """In the place of an `Upstream`."""

    def __init__(self, **options):
        self._simulator = SimulatedRuntime(Path("/unused.sock"), **options)
        self._simulator._call = lambda function: function()  # there is no thread to hand over to
        self.path = self._simulator.path
        self._routes = self._simulator._server._routes
        self._streams = set()
        self.away = False
        #: Whether its streams lose their messages.
        self.mute = False
        #: By method.
        self.errors = {}

    def exit(self, container_id, code):
        self._simulator._pods.exit(self._simulator._container(container_id), code)

    def leave(self):
        self.away = True
        for stream in self._streams:
            stream.reschedule(0)

    async def _begin(self, call):
        await asyncio.sleep(0.001)
        if self.away:
            raise CallError(Code.UNAVAILABLE, "the runtime is away")
        if code := self.errors.get(call.method.name):
            raise CallError(code, "it failed")
        if (route := self._routes.get(call.method.path)) is None:
            raise CallError(Code.UNIMPLEMENTED, "unknown method")
        headers.set(dict(call.metadata))
        return route.answer(route.request_type.FromString(call.request))

    async def unary(self, call):
        answer = await self._begin(call)
        reply = await answer if inspect.isawaitable(answer) else answer
        return Reply(b"" if reply is None else reply.SerializeToString())

    async def stream(self, call, sink):
        try:
            async with aclosing(await self._begin(call)) as messages, asyncio.timeout(None) as stream:
                self._streams.add(stream)
                try:
                    await sink.start(())
                    async for message in messages:
                        if not self.mute:
                            await sink.send(message)
                finally:
                    self._streams.discard(stream)
        except TimeoutError:
            raise CallError(Code.UNAVAILABLE, "the runtime is away") from None
        return ()


class Node:
    """`async with Node("pulls", "starts") as node`. Other options are the simulator's.

    `makers` builds a feature with arguments of its own, by its name. `runtime` may be a real `Upstream`.
    """

    def __init__(self, *names, makers=(), cluster=None, state=None, runtime=None, settings=(), **options):
        self.runtime = runtime or LocalRuntime(**options)
        self.state = state or StateFolder(Path("/dev/null"), lambda problem: None)
        self.notices = notices = Notices()
        self.crashes = self.collect(FeatureCrashed)
        notices.subscribe(Notice, lambda notice: notice.log_level)
        self.metrics = Registry(notices)
        self.client = RuntimeClient(self.runtime, self.runtime)
        self.inventory = Inventory(self.client, notices)
        self.pods = self.inventory.pods = Pods(notices)
        settings = SimpleNamespace(**SETTINGS | dict(settings))
        makers = {name: features.part(name, features.entry(name).feature) for name in names} | dict(makers)
        parts = (notices, self.state, self.client, self.inventory, cluster or ObjectReader(), self.metrics)
        self._pipeline = pipeline = Pipeline(makers, settings, *parts, logs_calls=True)
        self.chain, self.journal, self.hosts = pipeline.chain, pipeline.journal, pipeline.hosts
        self.context = pipeline.context
        self._tasks = []

    async def __aenter__(self):
        self._running = asyncio.create_task(self._pipeline.run())
        for _ in range(3):  # until each feature's `run` has begun
            await asyncio.sleep(0)
        return self

    async def __aexit__(self, *_):
        """As at a stop: the calls end first, and then the features."""
        for tasks in (self._tasks, [self._running, *self.notices.scope.tasks]):
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        self.state.close()

    @property
    def features(self):
        """The present build of each, so ask again after a bug."""
        return {name: host.feature for name, host in self.hosts.items()}

    @property
    def feature(self):
        return next(iter(self.hosts.values())).feature

    def collect(self, kind):
        """A list to which each such notice is added."""
        self.notices.subscribe(kind, (heard := []).append)
        return heard

    def start(self, coroutine):
        self._tasks.append(asyncio.create_task(coroutine))
        return self._tasks[-1]

    def enforce(self, policies):
        """As a reload does."""
        for name, host in self.hosts.items():
            with self.notices.guard(name, "configure"):
                host.configure(policies)

    def look(self):
        """As `criproxy status` and a scrape do."""
        list(self.metrics.collect())
        for name, host in self.hosts.items():
            with self.notices.guard(name, "status"):
                host.report()

    async def call(self, name, request=None, *, direct=False):
        """The reply's bytes. `direct` goes behind the proxy's back."""
        call = Call(METHODS[name], (request or cri.Empty()).SerializeToString())
        if name in LIST_OF:
            await self.chain.stream(call.method)(call, sink := Recorder(False))
            return b"".join(sink.bodies)
        return (await (self.runtime.unary if direct else self.chain.unary(call.method))(call)).body

    async def run_pod(self, name="web", labels=None, annotations=None, image=None, **options):
        """The IDs of the sandbox and of its container."""
        metadata = cri.PodSandboxMetadata(name=name, namespace="default", uid=name)
        config = cri.PodSandboxConfig(metadata=metadata, labels=labels, annotations=annotations)
        reply = await self.call("RunPodSandbox", cri.RunPodSandboxRequest(config=config), **options)
        sandbox = cri.IdRequest.FromString(reply).id
        if image is None:
            self.runtime._simulator.define_image(image := "r.example/app:1", present=True)
        app = cri.ContainerConfig(metadata={"name": "app"}, image={"image": image})
        request = cri.CreateContainerRequest(pod_sandbox_id=sandbox, config=app, sandbox_config=config)
        container = cri.IdRequest.FromString(await self.call("CreateContainer", request, **options)).id
        await self.call("StartContainer", cri.IdRequest(id=container), **options)
        return sandbox, container

    def subscribe(self, frozen=False, sink=None):
        """A CRI subscriber's sink, with its `task`."""
        sink, call = sink or Recorder(frozen), Call(METHODS["GetContainerEvents"], b"")
        sink.task = self.start(self.chain.stream(call.method)(call, sink))
        return sink

    async def admin(self, method, request, items=None):
        """None if it fails. A stream's messages go to `items`."""

        async def send(item):
            items.append(item)

        services = (host.service for host in self.hosts.values() if host.service)
        service = next(each for each in services if method in each.descriptor.methods_by_name)
        with suppress(CallError):
            reply = await service.answer(method, request, send)
            return reply if items is None else items
