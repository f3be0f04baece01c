"""The admin socket's gRPC server."""

from collections.abc import Sequence
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass
from grpc_reflection.v1alpha import reflection

from criproxy.admin.service import Headers, Refusal, Service
from criproxy.core.errors import UserError
from criproxy.relay import sockets
from criproxy.relay.call import CallError, Code
from criproxy.relay.chain import OnCrash
from criproxy.relay.options import TO_GRPC

MAX_REQUEST_BYTES = 4 * 2**20
MAX_CONCURRENT_CALLS = 2048

Context = grpc.aio.ServicerContext[Any, Any]


class AdminServer:
    def __init__(self, services: Sequence[Service], on_crash: OnCrash) -> None:
        self._server = grpc.aio.server(
            options=[("grpc.max_receive_message_length", MAX_REQUEST_BYTES)],
            maximum_concurrent_rpcs=MAX_CONCURRENT_CALLS,
        )
        self._socket: sockets.BoundSocket | None = None
        self._on_crash = on_crash
        names = [service.descriptor.full_name for service in services]
        for name, service in zip(names, services, strict=True):
            handlers = {method.name: self._handler(service, method) for method in service.descriptor.methods}
            self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, handlers)])
        reflection.enable_server_reflection([*names, reflection.SERVICE_NAME], self._server)

    async def start(self, path: Path) -> None:
        self._socket = sockets.bind(self._server, path)
        await self._server.start()
        self._socket.publish()

    async def stop(self) -> None:
        if self._socket is not None:
            self._socket.remove()
        await self._server.stop(None)

    def _handler(self, service: Service, method: MethodDescriptor) -> Any:
        async def handle(request: Message, context: Context) -> Message | None:
            try:
                answer = getattr(service, method.name)(request)
                reply: Message | None = await (_send(answer, context) if method.server_streaming else answer)
                return reply
            except CallError as error:
                code, message = error.code, error.message
            except UserError as error:
                code, message = (
                    error.code if isinstance(error, Refusal) else Code.INVALID_ARGUMENT,
                    str(error),
                )
            except Exception as error:
                self._on_crash("admin", method.name, error)
                code, message = Code.INTERNAL, "a bug in criproxy ended this call; its log has the place"
            await context.abort(TO_GRPC[code], message)

        streams = method.server_streaming
        shape = grpc.unary_stream_rpc_method_handler if streams else grpc.unary_unary_rpc_method_handler
        return shape(handle, GetMessageClass(method.input_type).FromString, _encode)


async def _send(items: Any, context: Context) -> None:
    # Written, not yielded: gRPC would leave a generator unclosed when the client goes.
    async with aclosing(items):
        with suppress(grpc.aio.BaseError):  # a write can fail just before the client's cancellation arrives
            async for item in items:
                if isinstance(item, Headers):
                    await context.send_initial_metadata(item.metadata)
                else:
                    await context.write(item)


def _encode(item: Message | bytes) -> bytes:
    return item if isinstance(item, bytes) else item.SerializeToString()
