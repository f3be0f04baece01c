"""The least that grpc.aio can relay with: no metadata, deadline or error text. This is grpcio's own cost."""

import sys
from functools import cache

import grpc
import uvloop


async def main(listen: str, runtime: str) -> None:
    channel = grpc.aio.insecure_channel(f"unix:{runtime}", [("grpc.enable_retries", 0)])

    @cache
    def relay(path: str) -> grpc.RpcMethodHandler:
        invoke = channel.unary_unary(path)

        async def handle(request: bytes, context: grpc.aio.ServicerContext) -> bytes:
            try:
                return await invoke(request)
            except grpc.aio.AioRpcError as error:
                await context.abort(error.code())

        return grpc.unary_unary_rpc_method_handler(handle)

    class AnyMethod(grpc.GenericRpcHandler):
        def service(self, details: grpc.HandlerCallDetails) -> grpc.RpcMethodHandler:
            return relay(details.method)

    server = grpc.aio.server(handlers=[AnyMethod()])
    server.add_insecure_port(f"unix:{listen}")
    await server.start()
    await server.wait_for_termination()


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
