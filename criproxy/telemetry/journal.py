"""Recent calls and their totals. Bodies and error texts are never kept, since either can hold a secret.

This runs for every call, so it keeps plain counters and leaves all formatting to whoever asks.
"""

import asyncio
import math
import time
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain
from operator import attrgetter

from criproxy.core.subject import NOBODY, Subject
from criproxy.cri.client import LookupFailed
from criproxy.cri.methods import LIST_OF, SANDBOX_ID_METHODS
from criproxy.cri.requests import numbers_in
from criproxy.cri.subjects import ABOUT_SOMEONE, id_in, subject_in
from criproxy.inventory.inventory import Inventory
from criproxy.notices.bus import Notice, Notices
from criproxy.relay.call import Call, Code, Shape

#: Kept of successful polls, and as many again of all other calls, so that polling can't flush those out.
MAX_ENTRIES = 2048
DURATION_BUCKETS_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 60.0, 300.0)
#: The metric label of every method that we don't know.
OTHER_METHOD = "other"
MAX_METHOD_LENGTH = 256
_SURVEY_SECONDS = 1.0


@dataclass(slots=True)
class JournalEntry:
    sequence: int
    method: str
    subject: Subject
    target_id: str | None
    started_unix: float
    started_monotonic: float
    #: Calls of this method in flight when it arrived, itself included.
    concurrent: int
    notes: dict[str, str]
    #: A few numbers from the request.
    request: Mapping[str, int] | None
    #: Those of its method.
    totals: "Totals"
    #: None while in flight.
    code: Code | None = None
    duration_seconds: float = 0.0


@dataclass(slots=True)
class Totals:
    in_flight: int = 0
    arrived_monotonic: float = -math.inf
    seconds: float = 0.0
    codes: Counter[Code] = field(default_factory=Counter)
    buckets: list[int] = field(default_factory=lambda: [0] * (len(DURATION_BUCKETS_SECONDS) + 1))


class CallFinished(Notice):
    name = "call.finished"
    level = "debug"

    method: str
    subject: Subject
    code: Code
    duration_seconds: float


@lru_cache(maxsize=128)
def _is_poll(name: str) -> bool:
    is_list = LIST_OF.get(name, name).startswith("List")
    return is_list or name.endswith(("Status", "Stats", "Version", "FsInfo", "ExecSync"))


class Journal:
    def __init__(self, inventory: Inventory, notices: Notices | None = None) -> None:
        """With `notices`, each finished call is also published."""
        self.totals = defaultdict[str, Totals](Totals)
        self.last_sequence = 0
        self._inventory = inventory
        self._notices = notices
        #: By the identity of the call.
        self._in_flight: dict[int, JournalEntry] = {}
        self._watchers: list[Callable[[JournalEntry], None]] = []
        self._polls = deque[JournalEntry](maxlen=MAX_ENTRIES)
        self._others = deque[JournalEntry](maxlen=MAX_ENTRIES)

    @property
    def in_flight(self) -> int:
        return len(self._in_flight)

    def last_arrival(self, method: str) -> float:
        return totals.arrived_monotonic if (totals := self.totals.get(method)) else -math.inf

    def noted_in_flight(self) -> list[JournalEntry]:
        return [entry for entry in self._in_flight.values() if entry.notes]

    async def entries(self) -> list[JournalEntry]:
        """In order of arrival. IDs from before the proxy started are named now, if the runtime can."""
        entries = sorted(
            chain(self._polls, self._others, self._in_flight.values()), key=attrgetter("sequence")
        )
        if unnamed := [entry for entry in entries if entry.target_id and entry.subject.pod is None]:
            with suppress(LookupFailed, TimeoutError):
                everyone = await asyncio.wait_for(self._inventory.survey(), _SURVEY_SECONDS)
                for entry in unnamed:
                    entry.subject = everyone.get(entry.target_id or "", NOBODY).brief()
        return entries

    async def identify(self, entry: JournalEntry) -> None:
        """Name one entry's ID. Unlike `entries`, this leaves the later calls with that ID named too."""
        if entry.target_id and entry.subject.pod is None:
            find = (
                self._inventory.sandbox if entry.method in SANDBOX_ID_METHODS else self._inventory.container
            )
            with suppress(LookupFailed, TimeoutError):
                entry.subject = (await asyncio.wait_for(find(entry.target_id), _SURVEY_SECONDS)).brief()

    @contextmanager
    def watching(self, watcher: Callable[[JournalEntry], None]) -> Iterator[None]:
        """Tell `watcher` of each call as it arrives, and as it ends."""
        self._watchers.append(watcher)
        try:
            yield
        finally:
            self._watchers.remove(watcher)

    def begin(self, call: Call, arrived_monotonic: float) -> None:
        method, subject, target_id, numbers = call.method, NOBODY, None, None
        if method.name in ABOUT_SOMEONE:
            if not (target_id := id_in(call)):
                subject = named if (named := subject_in(call, labels=False)) is NOBODY else named.brief()
            elif item := self._inventory.items.get(target_id):
                subject = item.brief
            numbers = numbers_in(call)
        totals = self.totals[OTHER_METHOD if method.shape is Shape.UNKNOWN else method.name]
        self.last_sequence += 1
        entry = self._in_flight[id(call)] = JournalEntry(
            self.last_sequence,
            method.name[:MAX_METHOD_LENGTH],
            subject,
            target_id,
            time.time(),
            arrived_monotonic,
            totals.in_flight + 1,
            call.notes,
            numbers,
            totals,
        )
        totals.in_flight += 1
        totals.arrived_monotonic = arrived_monotonic
        for watcher in self._watchers:
            watcher(entry)

    def end(self, call: Call, code: Code) -> None:
        if (entry := self._in_flight.pop(id(call), None)) is None:
            return
        totals, entry.code = entry.totals, code
        totals.in_flight -= 1
        entry.duration_seconds = seconds = time.monotonic() - entry.started_monotonic
        routine = code is Code.OK and not entry.notes and _is_poll(entry.method)
        (self._polls if routine else self._others).append(entry)
        totals.codes[code] += 1
        totals.seconds += seconds
        totals.buckets[bisect_left(DURATION_BUCKETS_SECONDS, seconds)] += 1
        for watcher in self._watchers:
            watcher(entry)
        if self._notices is not None:
            self._notices.publish(
                CallFinished(method=entry.method, subject=entry.subject, code=code, duration_seconds=seconds)
            )
