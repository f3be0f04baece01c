"""How gRPC spells metadata, deadlines, statuses and compressed messages in HTTP/2. No I/O."""

import base64
import math
import re
import zlib
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from urllib.parse import quote, unquote

from criproxy.relay.call import CallError, Code, Metadata

Fields = list[tuple[bytes, bytes]]

CONTENT_TYPE = "application/grpc"
#: A compressed message that would be larger passes unread.
MAX_INFLATED_BYTES = 128 * 2**20

#: These describe one hop.
_NOT_METADATA = ("te", "content-length", "grpc-timeout")
_STATUS = ("grpc-status", "grpc-message")
_SUCCESS = [(b"grpc-status", b"0")]
_CODES = {str(code.value): code for code in Code}
_UNESCAPED = bytes(range(0x20, 0x7F)).replace(b"%", b"")
_TIMEOUT = re.compile(r"([0-9]{1,8})([numSMH])")
_UNIT_SECONDS = {"n": 1e-9, "u": 1e-6, "m": 1e-3, "S": 1, "M": 60, "H": 3600}
_MAX_TIMEOUT_COUNT = 10**8 - 1
_ZLIB_FORMATS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
#: What an answer without a gRPC status means, by its HTTP status.
_HTTP_CODES = {"400": Code.INTERNAL, "401": Code.UNAUTHENTICATED, "403": Code.PERMISSION_DENIED}
_HTTP_CODES |= {"404": Code.UNIMPLEMENTED} | dict.fromkeys(("429", "502", "503", "504"), Code.UNAVAILABLE)


class Received(tuple[tuple[str, str], ...]):
    """Metadata that remembers its spelling, so that it needn't be spelled again unless it is changed."""

    fields: Fields
    encoding: str | None


class Block:
    """Headers or trailers that have arrived. Values stay as they were spelled, those in base64 too.

    Calls that repeat a block share it, and so the work of reading it.
    """

    def __init__(self, fields: Iterable[tuple[bytes, bytes]]) -> None:
        #: The last value of every field.
        self.values: dict[str, str] = {}
        pairs, spelled = [], []
        for field in fields:
            key, value = _text(field[0]), _text(field[1])
            self.values[key] = value
            if key[:1] != ":" and key not in _NOT_METADATA:
                pairs.append((key, value))
                spelled.append(field)
        self.metadata = Received(pairs)
        self.metadata.fields, self.metadata.encoding = spelled, self.values.get("grpc-encoding")
        self.is_grpc = self.values.get("content-type", "").startswith(CONTENT_TYPE)

    @cached_property
    def timeout_seconds(self) -> float | None:
        if (text := self.values.get("grpc-timeout")) is None:
            return None
        if not (match := _TIMEOUT.fullmatch(text)):
            raise CallError(Code.INTERNAL, "criproxy: the call's grpc-timeout is malformed")
        return int(match[1]) * _UNIT_SECONDS[match[2]]

    @cached_property
    def status(self) -> tuple[Code, str, Metadata]:
        """The code, the text and the trailers.

        A status that the first two can't express, such as code 17 or text that isn't UTF-8, stays among the
        trailers as well, so that it goes on as it came.
        """
        number, escaped = self.values.get("grpc-status"), self.values.get("grpc-message", "")
        if number is None:
            http = self.values.get(":status", "200")
            return _HTTP_CODES.get(http, Code.UNKNOWN), f"the runtime sent no gRPC status (HTTP {http!a})", ()
        code, message = _CODES.get(number, Code.UNKNOWN), unquote(escaped.encode("utf-8", "surrogateescape"))
        is_plain = number in _CODES and (not escaped or (code is not Code.OK and _escape(message) == escaped))
        dropped = ("content-type", *_STATUS) if is_plain else ("content-type",)
        return code, message, tuple(pair for pair in self.metadata if pair[0] not in dropped)


def _text(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")


def fields_of(metadata: Metadata) -> Fields:
    return [
        (
            key.encode("utf-8", "surrogateescape"),
            value.encode("utf-8", "surrogateescape") if isinstance(value, str) else base64.b64encode(value),
        )
        for key, value in metadata
    ]


def opening(first: Fields, metadata: Metadata) -> tuple[Fields, str | bytes | None]:
    """The headers of a request or a reply, and the compression that they announce."""
    if isinstance(metadata, Received):
        return first + metadata.fields, metadata.encoding
    values = dict(metadata)
    if "content-type" not in values:
        metadata = (("content-type", CONTENT_TYPE), *metadata)
    return first + fields_of(metadata), values.get("grpc-encoding")


def timeout_field(seconds: float) -> tuple[bytes, bytes]:
    """Rounded up, in the finest unit that fits."""
    for unit in "umSMH":
        if (count := math.ceil(seconds / _UNIT_SECONDS[unit])) <= _MAX_TIMEOUT_COUNT:
            break
    return b"grpc-timeout", f"{min(count, _MAX_TIMEOUT_COUNT)}{unit}".encode()


def status_fields(code: Code, message: str, trailers: Metadata) -> Fields:
    if not (code or message or trailers):
        return _SUCCESS
    if "grpc-status" in dict(trailers):
        return fields_of(trailers)
    fields = [(b"grpc-status", b"%d" % code)]
    if message:
        fields.append((b"grpc-message", _escape(message).encode()))
    return fields + fields_of(trailers)


def _escape(message: str) -> str:
    return quote(message, _UNESCAPED, errors="replace")


class Inflated(bytes):
    """A message that arrived compressed. It reads as the plain one, and goes on as it came unless changed."""

    encoding: str | None
    #: With its prefix.
    original: bytes


def inflate(original: bytes, encoding: str | None) -> Inflated:
    """One that can't be read stands for itself. Its prefix keeps it from decoding as any protobuf."""
    plain = original
    if encoding in _ZLIB_FORMATS:
        with suppress(zlib.error):
            inflater = zlib.decompressobj(_ZLIB_FORMATS[encoding])
            result = inflater.decompress(memoryview(original)[5:], MAX_INFLATED_BYTES)
            if inflater.eof and not inflater.unused_data:
                plain = result
    message = Inflated(plain)
    message.encoding, message.original = encoding, original
    return message


def framed(message: bytes, encoding: str | bytes | None) -> bytes:
    """A message with its prefix, on a stream whose headers announced `encoding`."""
    if isinstance(message, Inflated) and message.encoding == encoding:
        return message.original
    return len(message).to_bytes(5) + message
