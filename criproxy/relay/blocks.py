"""Takes the header blocks out of what a peer sends, and leaves libnghttp2 a stand-in for each.

libnghttp2 refuses two things that gRPC sends, and its binding has no setting for either. A value that begins
or ends with a space resets its stream, and one over 64 KiB ends the whole connection. A runtime's error text
can be both, and may quote a pod's spec.
"""

import struct

import hpack

from criproxy.relay.wire import Block

#: Of one block: headers, or trailers with the error text.
MAX_METADATA_BYTES = 16 * 2**20
#: HTTP/2's default, which we never raise.
MAX_FRAME_BYTES = 2**14
CLIENT_PREFACE_BYTES = 24

_FRAME = struct.Struct(">IBI")  # length and type, flags, stream
_HEADERS, _CONTINUATION = 0x1, 0x9
_END_STREAM, _END_HEADERS, _PADDED, _PRIORITY = 0x1, 0x4, 0x8, 0x20
_STREAM_BITS = 2**31 - 1
#: In HPACK: `POST http://x/`, and `200`. That of trailers is empty.
_REQUEST, _RESPONSE = b"\x83\x86\x84\x01\x01x", b"\x88"
#: Most calls repeat a few short blocks, and decoding is slow.
_KNOWN_BLOCKS, _KNOWN_BLOCK_BYTES = 32, 256


class Malformed(Exception):
    """The connection can't go on."""


class BlockReader:
    def __init__(self, preface_bytes: int) -> None:
        #: Those of the latest `feed`, by their stream and whether they are trailers.
        self.blocks: dict[tuple[int, bool], Block] = {}
        self._preface_bytes = preface_bytes
        self._rest = b""
        #: The stream and the flags of a block whose end is still to come.
        self._open: tuple[int, int] | None = None
        self._encoded = bytearray()
        self._decoder = hpack.Decoder(MAX_METADATA_BYTES)
        self._known: dict[bytes, Block] = {}

    def feed(self, data: bytes) -> bytes:
        """Returns whole frames only: the binding never credits the window for a part of one that is reset."""
        self.blocks.clear()
        data = self._rest + data
        parts: list[bytes] = []
        copied, size = 0, len(data)
        at = self._preface_bytes and min(self._preface_bytes, size)
        self._preface_bytes -= at
        while at + 9 <= size:
            word, flags, stream = _FRAME.unpack_from(data, at)
            kind, end = word & 0xFF, at + 9 + (word >> 8)
            if word >> 8 > MAX_FRAME_BYTES:
                raise Malformed("a frame is too long")
            if end > size:
                break
            if kind == _HEADERS or self._open:
                is_whole = flags & ~_END_STREAM == _END_HEADERS and not self._open
                take = self._replace if is_whole else self._collect
                parts += data[copied:at], take(kind, flags, stream, data[at + 9 : end])
                copied = end
            at = end
        parts.append(data[copied:at])
        self._rest = data[at:]
        return b"".join(parts)

    def _collect(self, kind: int, flags: int, stream: int, payload: bytes) -> bytes:
        """A block that is padded, or comes in several frames."""
        if self._open is None:
            self._open, payload = (stream, flags), _fragment(flags, payload)
        elif kind != _CONTINUATION or stream != self._open[0]:
            raise Malformed("a header block is interrupted")
        self._encoded += payload
        if len(self._encoded) > MAX_METADATA_BYTES:
            raise Malformed("a header block is too long")
        if not flags & _END_HEADERS:
            return b""
        encoded, flags = bytes(self._encoded), self._open[1] & _END_STREAM | _END_HEADERS
        self._encoded.clear()
        self._open = None
        return self._replace(_HEADERS, flags, stream, encoded)

    def _replace(self, kind: int, flags: int, stream: int, encoded: bytes) -> bytes:
        block = self._known.get(encoded) or self._decode(encoded)
        stand_in = _REQUEST if ":path" in block.values else _RESPONSE if ":status" in block.values else b""
        self.blocks.setdefault((stream & _STREAM_BITS, not stand_in), block)
        return _FRAME.pack(len(stand_in) << 8 | kind, flags, stream) + stand_in

    def _decode(self, encoded: bytes) -> Block:
        """The same bytes mean the same for as long as HPACK's table stays as it is."""
        table = self._decoder.header_table
        before = table.maxsize, table.dynamic_entries.copy()
        try:
            block = Block(self._decoder.decode(encoded, raw=True))
        except hpack.HPACKError:
            raise Malformed("a header block is too long, or can't be decoded") from None
        if before != (table.maxsize, table.dynamic_entries) or len(self._known) == _KNOWN_BLOCKS:
            self._known.clear()
        elif len(encoded) <= _KNOWN_BLOCK_BYTES:
            self._known[encoded] = block
        return block


def _fragment(flags: int, payload: bytes) -> bytes:
    start = bool(flags & _PADDED) + 5 * bool(flags & _PRIORITY)
    end = len(payload) - (payload[0] if flags & _PADDED and payload else 0)
    if start > end:
        raise Malformed("a frame is shorter than its padding")
    return payload[start:end]
