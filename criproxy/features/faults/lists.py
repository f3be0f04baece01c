"""A streamed list as one reply, so that a fault counts, holds and changes it as it would the plain list."""

from collections.abc import Awaitable, Callable, Iterator

from criproxy.cri.v1 import cri_pb2 as cri
from criproxy.relay.call import Call, CallError, Code, ForwardStream, Metadata, Sink

MAX_LIST_BYTES = 64 * 2**20
#: A changed list goes on in parts of about this size.
PART_BYTES = 2**20


async def forward_whole(
    forward: ForwardStream, act: Callable[[bytes], Awaitable[bytes]], call: Call, sink: Sink
) -> Metadata:
    """The caller gets nothing until `act` has returned the list. If that is unchanged, so are its parts."""
    gathered = _Gathered()
    trailers = await forward(call, gathered)
    whole = b"".join(gathered.parts)  # messages that are joined decode as one, with all their items
    changed = await act(whole)
    await sink.start(gathered.headers)
    for part in gathered.parts if changed == whole else _parts(changed):
        await sink.send(part)
    return trailers


class _Gathered:
    def __init__(self) -> None:
        self.headers: Metadata = ()
        self.parts: list[bytes] = []
        self._bytes = 0

    async def start(self, headers: Metadata) -> None:
        self.headers = self.headers or headers

    async def send(self, message: bytes) -> None:
        self._bytes += len(message)
        if self._bytes > MAX_LIST_BYTES:
            problem = f"criproxy: a fault can't act on a list of over {MAX_LIST_BYTES >> 20} MiB"
            raise CallError(Code.RESOURCE_EXHAUSTED, problem)
        self.parts.append(message)


def _parts(whole: bytes) -> Iterator[bytes]:
    """None is empty. The first has the fields that aren't items."""
    part, size = cri.AnyList.FromString(whole), 0
    items = list(part.items)
    part.ClearField("items")
    for item in items:
        if size and size + len(item) > PART_BYTES:
            yield part.SerializeToString()
            part, size = cri.AnyList(), 0
        part.items.append(item)
        size += len(item)
    if last := part.SerializeToString():
        yield last
