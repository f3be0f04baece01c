"""The link between the node and its registry: one shared bandwidth, switches for bad days, and counters."""

import select
import threading
import time
from collections import Counter
from dataclasses import dataclass

# Three names for one set of images.
REGISTRY = "127.0.0.1:5000"
OTHER_REGISTRY = "127.0.0.1:5001"
PRIVATE_REGISTRY = "127.0.0.1:5002"  # needs USERNAME and PASSWORD
REGISTRIES = (REGISTRY, OTHER_REGISTRY, PRIVATE_REGISTRY)
USERNAME, PASSWORD = "tester", "open-sesame"

UNMETERED_BYTES = 16 * 1024  # manifests and configs pass at once, even on a frozen link
TURN_SECONDS = 0.005  # how long one connection has the link before the next
CATCH_UP_SECONDS = 0.1  # keeps the rate true when this process is scheduled late


@dataclass(eq=False)
class Request:
    registry: str
    method: str
    repository: str
    kind: str  # "manifests" or "blobs"
    reference: str  # a tag or a digest
    range: str | None
    status: int = 0
    bytes_sent: int = 0


def hung_up(connection, wait_seconds=0.0):
    poller = select.poll()
    poller.register(connection, select.POLLRDHUP)
    return bool(poller.poll(wait_seconds * 1000))


class Link:
    """Set the switches at any time; transfers under way obey `rate` and `held` too."""

    def __init__(self):
        self._lock = threading.Lock()
        self._free_at = 0.0
        self._transfers = {}
        self.reset()

    def reset(self):
        """Put the switches back and zero the counters."""
        self.rate = None  # MiB/s over all connections; 0 freezes layers; None is unlimited
        self.held = set()  # repositories whose layers are frozen
        self.rate_limited = set()  # registries and repositories that answer 429
        self.ignore_range = False  # a resumed download gets the whole blob again
        self.requests = []
        self.peak = Counter()  # the most layer downloads at once, by repository
        self.peak_repositories = 0  # the most repositories downloading layers at once

    def bytes_sent(self, repository=None, digest=None):
        """Bytes of blobs (layers and configs) sent, in all or for one repository or blob."""
        return sum(
            request.bytes_sent
            for request in self.requests
            if request.kind == "blobs"
            and repository in (None, request.repository)
            and digest in (None, request.reference)
        )

    @property
    def in_flight(self):
        """Layer downloads under way, by repository."""
        with self._lock:
            return self._in_flight()

    def _in_flight(self):
        # Ask the sockets: a transfer's own thread may notice a cancellation after the next has begun.
        return Counter(request.repository for request, peer in self._transfers.items() if not hung_up(peer))

    def carry(self, request, source, size, connection):
        """Copy `size` bytes from the file `source` to the socket, at the link's pace."""
        metered = request.kind == "blobs" and size > UNMETERED_BYTES
        if metered:
            self._begin(request, connection)
        try:
            while left := size - request.bytes_sent:
                piece = source.read(self._take_turn(request, left, connection) if metered else left)
                if not piece:
                    raise ConnectionError("the registry hung up")
                # Count first: once the runtime has these bytes, a test may already be looking.
                request.bytes_sent += len(piece)
                if len(piece) == left:
                    self._end(request)
                connection.sendall(piece)
        finally:
            self._end(request)

    def _begin(self, request, connection):
        with self._lock:
            self._transfers[request] = connection
            in_flight = self._in_flight()
            self.peak |= in_flight
            self.peak_repositories = max(self.peak_repositories, len(in_flight))

    def _end(self, request):
        with self._lock:
            self._transfers.pop(request, None)

    def _take_turn(self, request, left, connection):
        """Wait for the link, and say how many bytes may go."""
        while (rate := self.rate) == 0 or request.repository in self.held:
            if hung_up(connection, 0.05):
                raise ConnectionError("the runtime hung up")
        if rate is None:
            return min(left, 2**20)
        bytes_per_second = rate * 2**20
        size = min(left, 2**20, max(1024, int(bytes_per_second * TURN_SECONDS)))
        with self._lock:
            now = time.monotonic()
            self._free_at = due = max(self._free_at, now - CATCH_UP_SECONDS) + size / bytes_per_second
        if hung_up(connection, max(0.0, due - now)):
            raise ConnectionError("the runtime hung up")
        return size
