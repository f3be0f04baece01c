"""Metadata that grpcio has received, in a form that it will send.

It accepts more than it sends, and a refusal to send a trailer would fail a call that the runtime carried out.
"""

import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote

from criproxy.relay.call import Metadata

_KEY = re.compile(r"[0-9a-z_.-]+")
_UNPRINTABLE = re.compile(r"[^ -~]+")


def sendable(received: Iterable[Any] | None) -> Metadata:
    """Percent-encodes text that isn't printable ASCII, and leaves out keys that gRPC doesn't allow."""
    if not received:
        return ()
    return tuple([(key, _value(value)) for key, value in received if _KEY.fullmatch(key)])


def _value(value: str | bytes) -> str | bytes:
    return value if isinstance(value, bytes) else _UNPRINTABLE.sub(lambda run: quote(run[0]), value)
