"""A call as interceptors see it: bytes, metadata and a deadline, with no trace of the transport."""

import enum
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from dataclasses import dataclass, field
from typing import Any, Protocol

Metadata = tuple[tuple[str, str | bytes], ...]


class Code(enum.IntEnum):
    OK = 0
    CANCELLED = 1
    UNKNOWN = 2
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    ALREADY_EXISTS = 6
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    ABORTED = 10
    OUT_OF_RANGE = 11
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    DATA_LOSS = 15
    UNAUTHENTICATED = 16

    @property
    def label(self) -> str:
        """Go's spelling, as in the kubelet's logs: `OK`, `Canceled`, `NotFound`."""
        return _GO_SPELLING.get(self) or self.name.title().replace("_", "")

    @classmethod
    def named(cls, text: str) -> "Code | None":
        """By Go's spelling or gRPC's, or by number: `NotFound`, `NOT_FOUND`, `5`."""
        plain = text.replace("_", "").lower()
        for code in cls:
            if plain in (code.name.replace("_", "").lower(), code.label.lower(), str(code.value)):
                return code
        return None


_GO_SPELLING = {Code.OK: "OK", Code.CANCELLED: "Canceled"}
TOO_LATE = Code.DEADLINE_EXCEEDED, "context deadline exceeded"


class Shape(enum.Enum):
    UNARY = enum.auto()
    STREAM = enum.auto()
    #: Not a method that we know. It is handled as a stream, which on the wire covers a single reply too.
    UNKNOWN = enum.auto()


@dataclass(frozen=True, slots=True)
class Method:
    path: str
    #: The short name, or the whole path if the method is unknown.
    name: str
    shape: Shape


@dataclass(slots=True)
class Call:
    """To forward something else, pass on a `dataclasses.replace` of it and leave the original alone."""

    method: Method
    request: bytes = field(repr=False)
    metadata: Metadata = field(default=(), repr=False)
    #: On the `time.monotonic` clock.
    deadline: float | None = None
    #: Remarks for the journal, such as `fault: flaky-pull`. Copies of the call share them.
    notes: dict[str, str] = field(default_factory=dict)
    #: Set only for an unknown method, which may stream its requests. Yields all of them.
    requests: AsyncIterator[bytes] | None = None
    #: What each interceptor has decided, by its name: an error, or None to forward. It stands after a bug.
    verdicts: "dict[str, CallError | None]" = field(default_factory=dict, repr=False)
    #: The request, by the types that it has been decoded as. A copy of the call starts with none.
    decoded: dict[type, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    def seconds_left(self) -> float | None:
        return None if self.deadline is None else max(self.deadline - time.monotonic(), 0.0)


@dataclass(slots=True)
class Reply:
    body: bytes = field(repr=False)
    headers: Metadata = ()
    trailers: Metadata = ()


class CallError(Exception):
    """A call's failure, the runtime's or a feature's verdict. The caller receives exactly this."""

    def __init__(self, code: Code, message: str, headers: Metadata = (), trailers: Metadata = ()) -> None:
        super().__init__(f"{code.label}: {message}")
        self.code = code
        self.message = message
        self.headers = headers
        self.trailers = trailers


class Sink(Protocol):
    """The caller's end of a stream. Both methods wait while it isn't reading, and can be cancelled."""

    async def start(self, headers: Metadata) -> None:
        """Send the headers, if nothing has been sent yet."""

    async def send(self, message: bytes) -> None: ...


Forward = Callable[[Call], Awaitable[Reply]]
#: Returns the trailers when the stream ends well.
ForwardStream = Callable[[Call, Sink], Awaitable[Metadata]]


class Interceptor:
    """A part of the chain. A caller's cancellation or deadline arrives as the task's cancellation.

    Raise CallError to fail the call. Any other exception counts as a bug. The caller then gets the
    runtime's answer if there is one. If not, its entry in `call.verdicts` decides, or `after_bug`.
    """

    name: str
    #: The methods that may be sent again if a bug in this strikes while the runtime has the call.
    repeatable: Collection[str] = ()

    def wants(self, method: Method) -> bool:
        """Asked when the chain is wired, not for each call."""
        return False

    def after_bug(self, call: Call) -> CallError | None:
        """The error that fails a call after a bug, or None to forward it.

        Until it is built anew, this is asked about every call. After a bug in this, the call is forwarded.
        """
        return None

    async def unary(self, call: Call, forward: Forward) -> Reply:
        return await forward(call)

    async def stream(self, call: Call, sink: Sink, forward: ForwardStream) -> Metadata:
        return await forward(call, sink)
