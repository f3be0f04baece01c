"""A runtime that does whatever a test says, and a relay in front of it, both on the test's loop."""

import contextlib
from dataclasses import dataclass, field

import grpc

from criproxy.core.endpoints import grpc_target
from criproxy.cri.client import RuntimeClient
from criproxy.cri.methods import METHODS
from criproxy.daemon import OPEN_ENDED
from criproxy.relay.call import Interceptor
from criproxy.relay.chain import Chain
from criproxy.relay.guard import Guard
from criproxy.relay.options import CHANNEL_OPTIONS, MAX_PENDING_CALLS
from criproxy.relay.server import Relay
from criproxy.relay.upstream import Upstream
from tests.waiting import until

UNARY = METHODS["ListContainers"].path
STREAM = METHODS["StreamContainers"].path
EVENTS = METHODS["GetContainerEvents"].path
PULL = METHODS["PullImage"].path
UNKNOWN = "/future.v9.Service/Method"
SERVER_OPTIONS = [
    *CHANNEL_OPTIONS,
    ("grpc.server.max_pending_requests", MAX_PENDING_CALLS),
    ("grpc.server.max_pending_requests_hard_limit", MAX_PENDING_CALLS),
    ("grpc.server_max_unrequested_time_in_server", 3600),
]


async def echo(requests, context):
    async for request in requests:
        await context.write(request)


class ScriptedRuntime(grpc.GenericRpcHandler):
    """Answers every method with `script(requests, context)`. With no script, all is Unimplemented."""

    def __init__(self, path):
        self.path = path
        self.script = echo
        self.seen = []

    def service(self, details):
        self.seen.append(details.method)
        return self.script and grpc.stream_stream_rpc_method_handler(self.script)

    async def start(self):
        self._server = grpc.aio.server(handlers=[self], options=SERVER_OPTIONS)
        self._server.add_insecure_port(grpc_target(self.path))
        await self._server.start()

    async def stop(self):
        await self._server.stop(None)

    async def __aenter__(self):
        await self.start()
        return self

    async def __aexit__(self, *exception):
        await self.stop()


def connect(path):
    return grpc.aio.insecure_channel(grpc_target(path), CHANNEL_OPTIONS)


class Watching(Interceptor):
    name = "watching"

    def wants(self, method):
        return True


@dataclass
class Proxy:
    relay: Relay
    chain: Chain
    channel: grpc.aio.Channel
    crashes: list = field(default_factory=list)

    def wire(self, links):
        """Returns their guards."""
        guards = [
            Guard(each, lambda *bug, name=each.name: self.crashes.append((name, *bug))) for each in links
        ]
        for guard in guards:
            self.chain.put(guard)
        return guards

    async def take(self, route):
        """Have unary calls pass by the chain, which needs an open connection, or through it."""
        if route == "through":
            self.wire([Watching()])
        else:
            await until(self.chain._route(METHODS["Version"]).connected)

    async def ask(self, path, request=b"ping", **options):
        """The reply's messages, whatever the method's shape."""
        return [message async for message in self.channel.unary_stream(path)(request, **options)]


@contextlib.asynccontextmanager
async def relay_before(runtime_path, listen, image_path=None, observers=(lambda *_: None,) * 2):
    crashes = []
    upstreams = Upstream(runtime_path), Upstream(image_path or runtime_path)
    chain = Chain(RuntimeClient(*upstreams).route, *observers)
    relay = Relay(chain, METHODS.values(), OPEN_ENDED)
    await relay.start(listen)
    try:
        async with connect(listen) as channel:
            yield Proxy(relay, chain, channel, crashes)
    finally:
        await relay.stop(0)
        for upstream in upstreams:
            await upstream.close()
