"""What an admin service is. It knows nothing of the transport."""

import math
from typing import Any, Generic, NamedTuple, TypeVar

from google.protobuf.descriptor import ServiceDescriptor

from criproxy.core.errors import UserError
from criproxy.relay.call import Code, Metadata

DEFAULT_WAIT_SECONDS = 30.0
F = TypeVar("F")


class Service:
    """Has a method for each in `descriptor`, which takes the request.

    A unary one is a coroutine. A stream is an async generator, which is closed when the client leaves. It
    yields messages or their bytes, and first `Headers` if it has any. A `UserError` fails the call as
    InvalidArgument, and a `Refusal` or `CallError` with its own code.
    """

    descriptor: ServiceDescriptor


class FeatureService(Service, Generic[F]):
    def __init__(self, feature: F) -> None:
        self._feature = feature


class Headers(NamedTuple):
    metadata: Metadata


class Refusal(UserError):
    """A request that can't be met."""

    def __init__(self, code: Code, message: str) -> None:
        super().__init__(message)
        self.code = code


def wait_seconds(request: Any) -> float:
    """A request's optional `timeout_seconds`, checked."""
    seconds: float = request.timeout_seconds if request.HasField("timeout_seconds") else DEFAULT_WAIT_SECONDS
    if not 0 <= seconds < math.inf:
        raise UserError(f"a timeout is 0 or more seconds, and finite; not {seconds}")
    return seconds
