"""The numbered history that admin clients read. Each has only a position in it, so none can cost memory.

Numbers start from the time of the daemon's start in microseconds. So they never repeat across restarts,
without depending on a disk, and a number from another run is always recognised as such.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from criproxy.core.errors import UserError
from criproxy.core.patterns import pod_filter
from criproxy.core.subject import NOBODY, Subject
from criproxy.core.text import safe
from criproxy.features.events.fuse import Fuse
from criproxy.features.events.values import MAX_NAME, STEPS, Event, names_only, type_name
from criproxy.notices.bus import FeedNotice

GAP = "gap"
UNKNOWN = "unknown"
MAX_PATTERNS = 64
MAX_SUMMARY = 512
#: A reader with much history to pass over lets other work run after this many entries.
_BATCH = 256


@dataclass(frozen=True, slots=True)
class Entry:
    """Names and outcomes only, as safe text: never a label, an annotation or a status message."""

    sequence: int
    unix_seconds: float
    type: str
    #: `runtime`, `synthetic` or `proxy`.
    origin: str
    summary: str
    subject: Subject = NOBODY
    id: str = ""
    exit_code: int | None = None


class Feed:
    def __init__(self, capacity: int, started_unix_seconds: float) -> None:
        self._capacity = capacity
        #: The number that comes before the first entry's.
        self.start = int(started_unix_seconds * 1000) * 1000
        self._ring: list[Entry] = []
        self._grown = asyncio.Event()
        #: The newest entry's number.
        self.head = self.start

    def __len__(self) -> int:
        return len(self._ring)

    def add_event(self, event: Event) -> None:
        if (change := event.change) is None:
            self._add(UNKNOWN, event.origin, f"an event of {len(event.body)} bytes that criproxy can't read")
            return
        summary = "" if change.exit_code is None else f"exit code {change.exit_code}"
        summary += f" ({change.reason})" if change.reason else ""
        any_id = change.id if change.id.isalnum() and len(change.id) < MAX_NAME else safe(change.id, MAX_NAME)
        self._add(change.type, event.origin, summary, change.subject, any_id, change.exit_code)

    def add_notice(self, notice: FeedNotice) -> None:
        self._add(notice.name, "proxy", safe(notice.summary(), MAX_SUMMARY), names_only(notice.subject))

    def add_gap(self, reason: str) -> None:
        self._add(GAP, "proxy", reason)

    def after(self, sequence: int) -> Entry | None:
        """The next entry, or a gap that leads to the oldest one kept. After 0 comes all that is kept."""
        sequence = sequence or self.start
        before_oldest = self.head - len(self._ring)
        if sequence == self.head:
            return None
        if before_oldest <= sequence < self.head:
            return self._ring[(sequence - self.start) % self._capacity]
        reason = f"event {sequence} is from before criproxy restarted"
        if self.start <= sequence < self.head:
            reason = f"{before_oldest - sequence} events are no longer kept"
        return gap(reason, before_oldest)

    async def read(self, since: int, wanted: "Filter", *, follow: Fuse | None) -> AsyncIterator[Entry]:
        """What came after `since`: up to now, or until the fuse blows."""
        last = self.head
        while True:
            if (entry := self.after(since)) is None:
                if not follow:
                    return
                self._grown.clear()
                await follow.wait(self._grown)
                continue
            since = entry.sequence
            if wanted.passes(entry):
                yield entry
            elif since % _BATCH == 0:
                await asyncio.sleep(0)
            if not follow and since >= last:
                return

    def _add(
        self,
        kind: str,
        origin: str,
        summary: str,
        subject: Subject = NOBODY,
        any_id: str = "",
        exit_code: int | None = None,
    ) -> None:
        entry = Entry(self.head + 1, time.time(), kind, origin, summary, subject, any_id, exit_code)
        if len(self._ring) < self._capacity:
            self._ring.append(entry)
        else:
            self._ring[(self.head - self.start) % self._capacity] = entry
        self.head += 1
        self._grown.set()


def gap(reason: str, sequence: int) -> Entry:
    """A marker for one reader alone. It bears the number to resume from."""
    return Entry(sequence, time.time(), GAP, "proxy", reason)


class Filter:
    """Each list that isn't empty must have a pattern that matches. Gaps always pass."""

    def __init__(self, namespaces: Sequence[str], pods: Sequence[str], types: Sequence[str]) -> None:
        patterns = [*namespaces, *pods, *types]
        if len(patterns) > MAX_PATTERNS or any(len(pattern) > MAX_NAME for pattern in patterns):
            raise UserError(f"a filter takes at most {MAX_PATTERNS} patterns of {MAX_NAME} characters each")
        self._is_wanted = pod_filter(pods, namespaces)
        self._types = {name for pattern in types for name in _types_matching(pattern)}

    def passes(self, entry: Entry) -> bool:
        if entry.type == GAP:
            return True
        return (not self._types or entry.type in self._types) and self._is_wanted(entry.subject.pod)


def known_types() -> list[str]:
    steps = [type_name(is_sandbox, stage) for is_sandbox in (True, False) for stage in STEPS.values()]
    return sorted({*steps, *_notice_names(FeedNotice), GAP, UNKNOWN})


def _notice_names(kind: type[FeedNotice]) -> Iterator[str]:
    for subclass in kind.__subclasses__():
        if hasattr(subclass, "name"):
            yield subclass.name
        yield from _notice_names(subclass)


def _types_matching(pattern: str) -> list[str]:
    """`pull` and `stopped` stand for `pull.*` and `*.stopped`."""
    known, wanted = known_types(), pattern.lower()
    if found := [name for name in known if fnmatchcase(name, wanted) or wanted in name.split(".")]:
        return found
    raise UserError(f"no event has the type {safe(pattern)!r}; choose from {', '.join(known)}")
