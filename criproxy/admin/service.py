"""What an admin service is. It knows nothing of the transport."""

from typing import NamedTuple

from google.protobuf.descriptor import ServiceDescriptor

from criproxy.core.errors import UserError
from criproxy.relay.call import Code, Metadata


class Service:
    """Has a method for each in `descriptor`, which takes the request.

    A unary one is a coroutine. A stream is an async generator, which is closed when the client leaves. It
    yields messages or their bytes, and first `Headers` if it has any. A `UserError` fails the call as
    InvalidArgument, and a `Refusal` or `CallError` with its own code.
    """

    descriptor: ServiceDescriptor


class Headers(NamedTuple):
    metadata: Metadata


class Refusal(UserError):
    """A request that can't be met."""

    def __init__(self, code: Code, message: str) -> None:
        super().__init__(message)
        self.code = code
