"""The channel to one of the runtime's sockets: the last link of every chain."""

from pathlib import Path
from typing import Any

import grpc

from criproxy.core.endpoints import grpc_target
from criproxy.relay.call import Call, CallError, Code, Metadata, Reply, Shape, Sink
from criproxy.relay.metadata import sendable
from criproxy.relay.options import CHANNEL_OPTIONS, FROM_GRPC


def _failure(error: grpc.aio.AioRpcError) -> CallError:
    return CallError(
        FROM_GRPC[error.code()],
        error.details() or "",
        sendable(error.initial_metadata()),
        sendable(error.trailing_metadata()),
    )


class Upstream:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._channel = grpc.aio.insecure_channel(grpc_target(path), CHANNEL_OPTIONS)
        self._unary: dict[str, grpc.aio.UnaryUnaryMultiCallable[bytes, bytes]] = {}

    def connected(self) -> bool | None:
        """None while a connection is being made. Asking starts one if there is none."""
        state = self._channel.get_state(try_to_connect=True)
        if state in (grpc.ChannelConnectivity.IDLE, grpc.ChannelConnectivity.CONNECTING):
            return None
        return state is grpc.ChannelConnectivity.READY

    async def unary(self, call: Call) -> Reply:
        assert call.method.shape is Shape.UNARY  # so the cache holds only methods that our code names
        path = call.method.path
        invoke = self._unary.get(path) or self._unary.setdefault(path, self._channel.unary_unary(path))
        rpc = invoke(call.request, timeout=call.seconds_left(), metadata=call.metadata)
        try:
            body = await rpc
        except grpc.aio.AioRpcError as error:
            raise _failure(error) from None
        if body is None:
            raise CallError(Code.INTERNAL, "the runtime ended the call without a reply")
        return Reply(body, sendable(await rpc.initial_metadata()), sendable(await rpc.trailing_metadata()))

    async def stream(self, call: Call, sink: Sink) -> Metadata:
        # With stream_stream for a single request, the write would race an early answer into Internal.
        shape: Any = self._channel.unary_stream if call.requests is None else self._channel.stream_stream
        invoke = shape(call.method.path)
        rpc = invoke(call.requests or call.request, timeout=call.seconds_left(), metadata=call.metadata)
        try:
            await sink.start(sendable(await rpc.initial_metadata()))
            async for message in rpc:
                await sink.send(message)
            return sendable(await rpc.trailing_metadata())
        except grpc.aio.AioRpcError as error:
            raise _failure(error) from None
        finally:
            rpc.cancel()

    async def close(self) -> None:
        await self._channel.close()
