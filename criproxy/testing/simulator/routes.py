"""How a part of the simulator offers its methods to the server."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from google.protobuf.message import Message

from criproxy.cri.methods import METHODS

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


def containerd(service: str, **routes: Unary | Stream) -> Routes:
    return {f"/containerd.services.{service.lower()}.v1.{service}/{name}": r for name, r in routes.items()}
