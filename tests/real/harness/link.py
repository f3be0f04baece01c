"""The link between the node and its registries: one shared bandwidth, switches for bad days, and counters."""

import math
import os
import select
import socket
import threading
import time
from collections import Counter
from dataclasses import dataclass, field

# Four names for one set of images, each with weather of its own.
REGISTRY = "127.0.0.1:5000"
OTHER_REGISTRY = "127.0.0.1:5001"
PRIVATE_REGISTRY = "127.0.0.1:5002"  # needs USERNAME and PASSWORD
THIRD_REGISTRY = "127.0.0.1:5010"
REGISTRIES = (REGISTRY, OTHER_REGISTRY, PRIVATE_REGISTRY, THIRD_REGISTRY)
USERNAME, PASSWORD = "tester", "open-sesame"

MIB = 2**20
TICK_SECONDS = 0.01
CATCH_UP_SECONDS = 0.1  # keeps a rate true when this process, or the runtime, is scheduled late


@dataclass(slots=True)
class Weather:
    """How one registry behaves. Rates are in MiB/s, and None is unlimited."""

    latency_seconds: float = 0  # before each answer
    rate: float | None = None
    connection_rate: float | None = None
    #: Where it falls silent until this is unset: at any "request", at the "manifest" of a tag that it has
    #: resolved, at the "config", or halfway through each "layer".
    hang: str | None = None
    ignore_range: bool = False  # a resumed download gets the whole blob again
    auth: str | None = None  # "basic" or "bearer"
    password: str = PASSWORD  # change it, and the old one and its tokens have expired
    anonymous: int = 401  # with "bearer", the status for a caller without an account: 200, 401 or 429
    accounts: dict[str, str] = field(default_factory=dict)  # the passwords of others than USERNAME
    #: How many more manifests an account, or None for callers without one, may GET. A HEAD is free.
    quotas: dict[str | None, int] = field(default_factory=dict)


@dataclass(eq=False)
class Request:
    registry: str
    method: str
    repository: str
    kind: str  # "manifests" or "blobs"; empty for a token
    reference: str  # a tag or a digest
    range: str | None
    account: str | None = None  # once its password or token was accepted
    status: int = 0
    bytes_sent: int = 0
    offset: int = 0  # in the blob, of the first byte sent
    claimed: str | None = None  # the account that it named, with the right password or a wrong one
    scope: str = ""  # of a token: the repository that it is for


def hung_up(connection, wait_seconds=0.0):
    poller = select.poll()
    poller.register(connection, select.POLLRDHUP)
    return bool(poller.poll(wait_seconds * 1000))


@dataclass
class _Allowance:
    """The bytes that a rate lets through just now."""

    bytes: float = 0.0

    def refill(self, rate, seconds):
        if rate is None:
            self.bytes = math.inf
        else:
            saved = 0 if self.bytes == math.inf else self.bytes
            self.bytes = min(saved + rate * MIB * seconds, rate * MIB * CATCH_UP_SECONDS)


@dataclass(eq=False)
class _Transfer:
    request: Request
    connection: socket.socket
    file: int
    offset: int
    size: int
    allowance: _Allowance = field(default_factory=_Allowance)
    ended: threading.Event = field(default_factory=threading.Event)


class Link:
    """Set the switches at any time; transfers under way obey them too.

    Connections share the link, and their registry's rate, equally. What one can't use goes to the others.
    """

    __slots__ = (
        *("_lock", "_pumping", "_transfers"),
        *("held", "peak", "peak_repositories", "rate", "rate_limited", "requests", "stops", "weather"),
    )

    def __init__(self):
        self._lock = threading.Lock()
        self._transfers = []
        self._pumping = False
        self.reset()

    def reset(self):
        """Put the switches back and zero the counters."""
        self.rate = None  # MiB/s over all registries; 0 freezes layers; None is unlimited
        self.held = set()  # repositories, and digests of layers, that are frozen
        self.stops = {}  # by a layer's digest, the offset at which it freezes
        self.rate_limited = set()  # registries and repositories that answer 429
        self.weather = {
            name: Weather(auth="basic" if name == PRIVATE_REGISTRY else None) for name in REGISTRIES
        }
        self.requests = []
        self.peak = Counter()  # the most layer downloads at once, by repository
        self.peak_repositories = 0  # the most repositories downloading layers at once

    def bytes_sent(self, repository=None, digest=None):
        """Bytes of blobs (layers and configs) sent, in all or for one repository or blob."""
        with self._lock:  # what the runtime has already is then counted
            return sum(
                request.bytes_sent
                for request in self.requests
                if request.kind == "blobs"
                and repository in (None, request.repository)
                and digest in (None, request.reference)
            )

    def resolves(self, repository):
        """One request for each pull of it that the runtime began, or two where it had to log in."""
        return [each for each in self.requests if (each.method, each.repository) == ("HEAD", repository)]

    @property
    def unanswered(self):
        """How many requests have had no answer."""
        return sum(not request.status for request in self.requests)

    @property
    def in_flight(self):
        """Layer downloads under way, by repository."""
        with self._lock:
            return self._in_flight()

    def _in_flight(self):
        # Ask the sockets: the pump may notice a cancellation after the next download has begun.
        return Counter(each.request.repository for each in self._transfers if not hung_up(each.connection))

    def carry(self, request, connection, file, offset, size):
        """Send that part of a layer's file at the link's pace, and return when it has gone."""
        transfer = _Transfer(request, connection, file.fileno(), offset, size)
        connection.setblocking(False)
        with self._lock:
            self._transfers.append(transfer)
            in_flight = self._in_flight()
            self.peak |= in_flight
            self.peak_repositories = max(self.peak_repositories, len(in_flight))
            if not self._pumping:
                self._pumping = True
                threading.Thread(target=self._pump, daemon=True).start()
        transfer.ended.wait()
        connection.setblocking(True)
        if request.bytes_sent < size:
            raise ConnectionError("the runtime hung up")

    def _pump(self):
        """One thread sends for all, without copying, so that the link takes little of the node's CPU."""
        link, registries = _Allowance(), {name: _Allowance() for name in REGISTRIES}
        before = time.monotonic()
        while True:
            unlimited = select.poll()
            with self._lock:
                if not self._transfers:
                    self._pumping = False
                    return
                seconds = time.monotonic() - before
                before += seconds
                link.refill(self.rate, seconds)
                for name, allowance in registries.items():
                    allowance.refill(self.weather[name].rate, seconds)
                for each in self._transfers:
                    each.allowance.refill(self.weather[each.request.registry].connection_rate, seconds)
                self._share(link, registries)
                for each in self._transfers:
                    limit = min(link.bytes, registries[each.request.registry].bytes, each.allowance.bytes)
                    if limit == math.inf and self._wanted(each):
                        unlimited.register(each.connection, select.POLLOUT)
            unlimited.poll(TICK_SECONDS * 1000)

    def _share(self, link, registries):
        """Those that can take least go first, and the rest divide what they leave."""
        for each in [each for each in self._transfers if hung_up(each.connection)]:
            self._end(each)
        sending = [each for each in self._transfers if self._wanted(each)]
        rivals = Counter(each.request.registry for each in sending)

        def most(transfer):
            registry = transfer.request.registry
            share = registries[registry].bytes / rivals[registry]
            return min(self._wanted(transfer), transfer.allowance.bytes, share)

        for served, each in enumerate(sorted(sending, key=most)):
            sent = self._send(each, int(min(most(each), link.bytes / (len(sending) - served))))
            rivals[each.request.registry] -= 1
            for allowance in (link, registries[each.request.registry], each.allowance):
                allowance.bytes -= sent

    def _wanted(self, transfer):
        request = transfer.request
        if self.held & {request.repository, request.reference}:
            return 0
        left = transfer.size - request.bytes_sent
        if (stop := self.stops.get(request.reference)) is not None:
            return max(0, min(left, stop - transfer.offset - request.bytes_sent))
        if self.weather[request.registry].hang == "layer":
            return max(0, left - (transfer.offset + transfer.size) // 2)
        return left

    def _send(self, transfer, size):
        request, sent = transfer.request, 0
        try:
            if size:
                offset = transfer.offset + request.bytes_sent
                sent = os.sendfile(transfer.connection.fileno(), transfer.file, offset, size)
        except BlockingIOError:
            pass
        except OSError:
            self._end(transfer)
        request.bytes_sent += sent
        if request.bytes_sent == transfer.size:
            self._end(transfer)
        return sent

    def _end(self, transfer):
        self._transfers.remove(transfer)
        transfer.ended.set()
