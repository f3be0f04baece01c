"""Serves routes on a socket, and remembers the calls that arrive."""

import inspect
from collections import deque
from collections.abc import Mapping
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.message import DecodeError, Message

from criproxy.cri.methods import METHODS
from criproxy.relay.call import CallError, Code
from criproxy.relay.options import MAX_PENDING_CALLS, TO_GRPC
from criproxy.relay.sockets import BoundSocket, bind
from criproxy.testing.simulator.routes import Routes, Stream, Unary, headers

MAX_CALLS = 10_000
MAX_MESSAGE_BYTES = 16 * 2**20  # containerd's limit
NAMESPACE = "k8s.io"

_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.server.max_pending_requests", MAX_PENDING_CALLS),
    ("grpc.server.max_pending_requests_hard_limit", MAX_PENDING_CALLS),
)
_SHORT_NAMES = {method.path: name for name, method in METHODS.items()}


@dataclass(frozen=True, slots=True)
class ReceivedCall:
    #: A CRI method's short name, such as `PullImage`, or any other method's full path.
    method: str
    request: bytes = field(repr=False)
    metadata: Mapping[str, str | bytes] = field(repr=False)


class Server(grpc.GenericRpcHandler):
    def __init__(self, path: Path, routes: Routes) -> None:
        self.calls: deque[ReceivedCall] = deque(maxlen=MAX_CALLS)
        self._path = path
        self._routes = routes
        self._serving: tuple[grpc.aio.Server, BoundSocket] | None = None

    @property
    def is_serving(self) -> bool:
        return self._serving is not None

    async def start(self) -> None:
        server = grpc.aio.server(handlers=[self], options=_OPTIONS)
        socket = bind(server, self._path)
        self._serving = server, socket
        await server.start()
        socket.publish()

    async def stop(self) -> None:
        if self._serving is not None:
            (server, socket), self._serving = self._serving, None
            socket.remove()
            await server.stop(None)

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> "grpc.RpcMethodHandler[Any, Any]":
        path = handler_call_details.method
        route = self._routes.get(path)
        if isinstance(route, Stream):
            return grpc.unary_stream_rpc_method_handler(partial(self._stream, path, route))
        return grpc.unary_unary_rpc_method_handler(partial(self._unary, path, route))

    async def _unary(self, path: str, route: Unary | None, body: bytes, context: Any) -> bytes:
        self._record(path, body, context)
        try:
            if route is None:
                raise CallError(Code.UNIMPLEMENTED, f"unknown method {path}")
            answer = route.answer(_decode(path, route, body))
            reply = await answer if inspect.isawaitable(answer) else answer
        except CallError as error:
            await context.abort(TO_GRPC[error.code], error.message)
        return b"" if reply is None else reply.SerializeToString()

    async def _stream(self, path: str, route: Stream, body: bytes, context: Any) -> None:
        self._record(path, body, context)
        try:
            async with aclosing(route.answer(_decode(path, route, body))) as messages:
                async for message in messages:
                    await context.write(message)
        except CallError as error:
            await context.abort(TO_GRPC[error.code], error.message)

    def _record(self, path: str, body: bytes, context: Any) -> None:
        metadata = dict(tuple(context.invocation_metadata() or ()))
        headers.set(metadata)
        self.calls.append(ReceivedCall(_SHORT_NAMES.get(path, path), body, metadata))


def _decode(path: str, route: Unary | Stream, body: bytes) -> Message:
    namespaced = path.startswith("/containerd.") and not path.endswith("/Subscribe")
    if namespaced and headers.get().get("containerd-namespace") != NAMESPACE:
        raise CallError(Code.FAILED_PRECONDITION, f"namespace is required, and only {NAMESPACE} is simulated")
    try:
        return route.request_type.FromString(body)
    except DecodeError as error:
        raise CallError(Code.INTERNAL, f"error unmarshalling request: {error}") from None
