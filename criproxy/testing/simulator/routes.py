"""How a part of the simulator offers its methods to the server."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

from google.protobuf.message import Message

from criproxy.cri.methods import METHODS, STREAM_OF
from criproxy.cri.v1.cri_pb2 import AnyList

#: The metadata of the call that is being answered.
headers: ContextVar[Mapping[str, str | bytes]] = ContextVar("headers")


@dataclass(frozen=True, slots=True)
class Unary:
    request_type: type[Message]
    #: Returns None for an empty reply, and raises CallError to fail the call.
    answer: Callable[[Any], Message | Awaitable[Message] | None]


@dataclass(frozen=True, slots=True)
class Stream:
    request_type: type[Message]
    answer: Callable[[Any], AsyncGenerator[bytes]]


#: By the method's full path.
Routes = dict[str, Unary | Stream]


def cri(**routes: Unary | Stream) -> Routes:
    return {METHODS[name].path: route for name, route in routes.items()}


def streamed_lists(routes: Routes) -> Routes:
    """The stream of each list among `routes`. Each part has one item, so that a short list has several."""

    async def parts(answer: Callable[[Any], Any], request: Message) -> AsyncGenerator[bytes]:
        for item in AnyList.FromString(answer(request).SerializeToString()).items:
            yield AnyList(items=[item]).SerializeToString()

    return {
        METHODS[stream].path: Stream(route.request_type, partial(parts, route.answer))
        for name, stream in STREAM_OF.items()
        if (route := routes.get(METHODS[name].path))
    }


def containerd(service: str, **routes: Unary | Stream) -> Routes:
    return {f"/containerd.services.{service.lower()}.v1.{service}/{name}": r for name, r in routes.items()}
