"""The admin socket's gRPC server."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import grpc
from grpc_reflection.v1alpha import reflection

from criproxy.relay import sockets

MAX_REQUEST_BYTES = 4 * 2**20
MAX_CONCURRENT_CALLS = 2048


class Service(Protocol):
    #: Such as `criproxy.admin.v1.Daemon`.
    full_name: str

    def add_to(self, server: grpc.aio.Server) -> None: ...


class AdminServer:
    def __init__(self, services: Sequence[Service]) -> None:
        self._server = grpc.aio.server(
            options=[("grpc.max_receive_message_length", MAX_REQUEST_BYTES)],
            maximum_concurrent_rpcs=MAX_CONCURRENT_CALLS,
        )
        self._socket: sockets.BoundSocket | None = None
        for service in services:
            service.add_to(self._server)
        names = [service.full_name for service in services]
        reflection.enable_server_reflection([*names, reflection.SERVICE_NAME], self._server)

    async def start(self, path: Path) -> None:
        self._socket = sockets.bind(self._server, path)
        await self._server.start()
        self._socket.publish()

    async def stop(self) -> None:
        if self._socket is not None:
            self._socket.remove()
        await self._server.stop(None)
