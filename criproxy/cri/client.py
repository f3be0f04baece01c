"""The proxy's own calls to the runtime. They go past the chain, so no feature or journal sees them."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from criproxy.cri.methods import METHODS, STREAM_OF, is_image_call
from criproxy.cri.v1 import cri_pb2 as cri
from criproxy.relay.call import Call, CallError, Code, Metadata, Method, Shape
from criproxy.relay.upstream import Upstream

M = TypeVar("M", bound=Message)
LOOKUP_SECONDS = 5.0


def decode(kind: type[M], data: bytes) -> M | None:
    """A copy of a message to read fields from, or None if the bytes are malformed."""
    try:
        return kind.FromString(data)
    except DecodeError:
        return None


class LookupFailed(Exception):
    """Not a CallError, so that one that escapes a feature can't be taken for its verdict on a call."""

    def __init__(self, code: Code, message: str) -> None:
        super().__init__(f"{code.label}: {message}")
        self.code = code
        self.message = message


class RuntimeClient:
    def __init__(self, runtime: Upstream, images: Upstream) -> None:
        self._runtime = runtime
        self._images = images

    def route(self, method: Method) -> Upstream:
        return self._images if is_image_call(method.path) else self._runtime

    @property
    def socket_path(self) -> Path:
        return self._runtime.path

    @property
    def has_image_service(self) -> bool:
        """Whether image calls go to another program, which may pass them on without their headers."""
        return self._images is not self._runtime

    async def call(
        self,
        method: str,
        request: Message,
        reply: type[M],
        *,
        metadata: Metadata = (),
        timeout_seconds: float = LOOKUP_SECONDS,
    ) -> M:
        """`method` is a CRI method's name, or any `/service/Method` path."""
        call = _call(method, Shape.UNARY, request, metadata, timeout_seconds)
        try:
            body = (await self.route(call.method).unary(call)).body
        except CallError as error:
            if error.code is not Code.RESOURCE_EXHAUSTED or method not in STREAM_OF:
                raise LookupFailed(error.code, error.message) from None
            parts: list[bytes] = []  # the list is too long for one message, which is what its stream is for
            try:
                await self.follow(
                    STREAM_OF[method], request, parts.append, timeout_seconds=call.seconds_left()
                )
            except LookupFailed:
                raise LookupFailed(error.code, error.message) from None
            body = b"".join(parts)
        if (message := decode(reply, body)) is None:
            raise LookupFailed(Code.INTERNAL, f"the reply to {method} can't be decoded")
        return message

    async def follow(
        self,
        method: str,
        request: Message,
        on_message: Callable[[bytes], None],
        *,
        metadata: Metadata = (),
        timeout_seconds: float | None = None,
    ) -> None:
        """Hand over each message of a stream, and return when it ends well."""
        call = _call(method, Shape.STREAM, request, metadata, timeout_seconds)
        try:
            await self.route(call.method).stream(call, CallbackSink(on_message))
        except CallError as error:
            raise LookupFailed(error.code, error.message) from None

    async def version(self, timeout_seconds: float = LOOKUP_SECONDS) -> cri.VersionResponse:
        return await self.call("Version", cri.Empty(), cri.VersionResponse, timeout_seconds=timeout_seconds)

    async def sandbox_status(self, sandbox_id: str) -> cri.PodSandboxStatus:
        request = cri.IdRequest(id=sandbox_id)
        return (await self.call("PodSandboxStatus", request, cri.PodSandboxStatusResponse)).status

    async def container_status(self, container_id: str) -> cri.ContainerStatus:
        request = cri.IdRequest(id=container_id)
        return (await self.call("ContainerStatus", request, cri.ContainerStatusResponse)).status

    async def image(self, name: str) -> cri.Image:
        """Its ID is empty if it is absent."""
        request = cri.ImageStatusRequest(image=cri.ImageSpec(image=name))
        return (await self.call("ImageStatus", request, cri.ImageStatusResponse)).image

    async def images(self) -> list[cri.Image]:
        return list((await self.call("ListImages", cri.Empty(), cri.ListImagesResponse)).images)

    async def sandboxes(self, only: cri.PodSandboxFilter | None = None) -> list[cri.PodSandbox]:
        request = cri.ListPodSandboxRequest(filter=only)
        return list((await self.call("ListPodSandbox", request, cri.ListPodSandboxResponse)).items)

    async def containers(self, only: cri.ContainerFilter | None = None) -> list[cri.Container]:
        request = cri.ListContainersRequest(filter=only)
        return list((await self.call("ListContainers", request, cri.ListContainersResponse)).containers)


def _call(name: str, shape: Shape, request: Message, metadata: Metadata, seconds: float | None) -> Call:
    method = METHODS.get(name) or Method(name, name, shape)
    deadline = None if seconds is None else time.monotonic() + seconds
    return Call(method, request.SerializeToString(), metadata, deadline)


class CallbackSink:
    def __init__(self, on_message: Callable[[bytes], None]) -> None:
        self._on_message = on_message

    async def start(self, headers: Metadata) -> None:
        pass

    async def send(self, message: bytes) -> None:
        self._on_message(message)
