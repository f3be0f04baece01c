"""Cuts a list or a watch into its objects as the bytes arrive, so that only one is in memory at a time."""

import re
from collections.abc import Iterator

#: Up to the next brace that is in no string, or else the quote of a string that goes on in the next chunk.
_TO_BRACE = re.compile(rb'(?:[^"{}]++|"[^"]*+")*+(.?)')


class Pieces:
    """A piece that is longer than `limit` comes cut to one byte more than that."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._piece = bytearray()

    def _add(self, data: bytes) -> None:
        self._piece += data[: self._limit + 1 - len(self._piece)]

    def _take(self) -> bytes:
        piece, self._piece = bytes(self._piece), bytearray()
        return piece


class Lines(Pieces):
    def feed(self, chunk: bytes) -> Iterator[bytes]:
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            self._add(end)
            if self._piece:
                yield self._take()
        self._add(rest)


class Items(Pieces):
    """The objects in the array of a JSON object."""

    def __init__(self, limit: int) -> None:
        super().__init__(limit)
        #: All else, with `{}` in the place of each item.
        self.outline = bytearray()
        self._depth = 0
        self._is_in_item = False
        #: An open quote and a backslash, if the chunk before ended in them.
        self._carried = b""

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        plain = (self._carried + chunk).replace(b"\\\\", b"__").replace(b'\\"', b"__")
        start, shift, self._carried = 0, len(self._carried), b""
        for found in _TO_BRACE.finditer(plain):
            if found[1] == b'"':
                self._carried = b'"\\' if plain.endswith(b"\\") else b'"'
                break
            self._depth += (found[1] == b"{") - (found[1] == b"}")
            end = found.end() - shift
            if (found[1], self._depth) == (b"{", 2):
                self.outline += chunk[start : end - 1]
                start, self._is_in_item = end - 1, self.outline[-256:].rstrip().endswith((b"[", b","))
            elif self._is_in_item and self._depth == 1:
                self._add(chunk[start:end])
                self.outline += b"{}"
                start, self._is_in_item = end, False
                yield self._take()
        if self._is_in_item:
            self._add(chunk[start:])
        else:
            self.outline += chunk[start:]
