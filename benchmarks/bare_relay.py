"""The least that grpc.aio can relay with: no metadata, deadline or error. This is grpcio's own cost."""

import sys

import grpc
import uvloop


async def main(listen: str, runtime: str) -> None:
    channel = grpc.aio.insecure_channel(f"unix:{runtime}", [("grpc.enable_retries", 0)])

    def relay(name: str) -> grpc.RpcMethodHandler:
        invoke = channel.unary_unary(f"/runtime.v1.RuntimeService/{name}")

        async def handle(request: bytes, context: object) -> bytes:
            return await invoke(request)

        return grpc.unary_unary_rpc_method_handler(handle)

    handlers = {name: relay(name) for name in ("Version", "ListContainers")}
    server = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler("runtime.v1.RuntimeService", handlers)]
    )
    server.add_insecure_port(f"unix:{listen}")
    await server.start()
    await server.wait_for_termination()


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
