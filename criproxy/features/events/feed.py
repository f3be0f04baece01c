"""The numbered history that admin clients read. Each has only a position in it, so none can cost memory.

Each run's numbers start from its time in microseconds. So they don't repeat across restarts, even without a
disk, and a number that isn't kept is always recognised as such.

A gap is followed by the state: an entry for each sandbox and container that no later one tells of.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import NamedTuple

from criproxy.core.errors import UserError
from criproxy.core.patterns import pod_filter
from criproxy.core.recent import Recent
from criproxy.core.subject import NOBODY, Subject
from criproxy.core.text import safe
from criproxy.features.events.entries import GAP, RESTART, STAGES, UNKNOWN, Entry, Told
from criproxy.features.events.fuse import Fuse
from criproxy.features.events.values import MAX_NAME, Change, Event, Stage, names_only
from criproxy.notices.bus import FeedNotice

MAX_PATTERNS = 64
MAX_SUMMARY = 512
#: A reader with much history to pass over lets other work run after this many entries.
_BATCH = 256
#: More numbers than a run can have given out without saving them.
_LEAP = 10**6


class Saved(NamedTuple):
    """A feed's newest entries with what it has told, and the entries that were added after that."""

    start: int
    #: The number that comes before the first entry's.
    before: int
    entries: Sequence[Entry]
    latest: Sequence[Entry]
    deleted: dict[str, bool]
    gap: int
    added: Sequence[Entry] = ()


class Feed:
    def __init__(
        self,
        capacity: int,
        started_unix_seconds: float,
        on_entry: Callable[[], None] | None = None,
        saved: Saved | None = None,
    ) -> None:
        #: Each entry, under the number that comes before its own.
        self._ring = Recent[int, Entry](capacity)
        self._grown = asyncio.Event()
        self._on_entry = None
        self.told = Told()
        first = int(started_unix_seconds * 1000) * 1000
        #: The number that comes before all others, and the newest entry's.
        self.start = self.head = first
        if saved:
            self.start, self.head = saved.start, saved.before
            for entry in saved.entries:
                self._ring[self.head], self.head = entry, entry.sequence
            self.told.latest.update((entry.id, entry) for entry in saved.latest)
            self.told.deleted.update(saved.deleted)
            self.told.gap = saved.gap
            for entry in saved.added:
                self._append(entry)
            if first < self.head + _LEAP:  # the clock is behind; two runs from one file must still differ
                first = self.head + _LEAP + first % (1000 * _LEAP)
            self._append(Entry(first, started_unix_seconds, RESTART, "proxy", ""))
        self._first = first
        self._on_entry = on_entry

    def __len__(self) -> int:
        return len(self._ring)

    # Adding

    def add_event(self, event: Event) -> None:
        if (change := event.change) is None:
            self._add(UNKNOWN, event.origin, f"an event of {len(event.body)} bytes that criproxy can't read")
            return
        for step in event.skipped:
            self._add_change(step, "synthetic")
        self._add_change(change, event.origin, may_repeat=event.is_live and change.stage < Stage.STOPPED)

    def add_notice(self, notice: FeedNotice) -> None:
        self._add(notice.name, "proxy", safe(notice.summary(), MAX_SUMMARY), names_only(notice.subject))

    def add_gap(self, reason: str) -> None:
        self._add(GAP, "proxy", reason)

    def lacks(self, any_id: str, stage: Stage) -> bool:
        return self.told.lacks(_shown(any_id), stage)

    def restate(self, untold: Iterable[Change], existing: Iterable[str]) -> None:
        """Add the state that the newest gap is still owed."""
        ids = set(map(_shown, existing))
        for change in sorted(untold, key=lambda change: not change.is_sandbox):
            if _shown(change.id) in ids:
                self._add_change(change, "synthetic", restated=True)
        for entry in self.told.unchanged_since(self.told.gap):
            if entry.id in ids:
                self._append(_restated(entry, self.head + 1))
            else:
                del self.told.latest[entry.id]

    def _add_change(
        self, change: Change, origin: str, *, may_repeat: bool = False, restated: bool = False
    ) -> None:
        any_id = _shown(change.id)
        if not (
            self.told.lacks(any_id, change.stage) or (may_repeat and self.told.stage(any_id) is change.stage)
        ):
            return
        summary = "" if change.exit_code is None else f"exit code {change.exit_code}"
        summary += f" ({change.reason})" if change.reason else ""
        self._append(
            Entry(
                *(self.head + 1, time.time(), change.type, origin, summary, change.subject),
                id=any_id,
                sandbox_id=_shown(change.sandbox_id),
                attempt=change.attempt,
                exit_code=change.exit_code,
                reason=change.reason,
                finished_ns=change.finished_ns,
                restated=restated,
            )
        )

    def _add(self, kind: str, origin: str, summary: str, subject: Subject = NOBODY) -> None:
        self._append(Entry(self.head + 1, time.time(), kind, origin, summary, subject))

    def _append(self, entry: Entry) -> None:
        self.told.add(entry)
        self._ring[self.head], self.head = entry, entry.sequence
        self._grown.set()
        if self._on_entry:
            self._on_entry()

    # Reading

    async def read(self, since: int, wanted: "Filter", *, follow: Fuse | None) -> AsyncIterator[Entry]:
        """What came after `since`: up to now, or until the fuse blows. After 0 comes all that is kept."""
        since, last = since or self.start, self.head
        while True:
            if since == self.head:
                if not follow:
                    return
                self._grown.clear()
                await follow.wait(self._grown)
                continue
            for entry in [kept] if (kept := self._ring.get(since)) else self._bridge(since):
                since = entry.sequence
                if wanted.passes(entry):
                    yield entry
                elif since % _BATCH == 0:
                    await asyncio.sleep(0)
            if not follow and since >= last:
                return

    def _bridge(self, since: int) -> list[Entry]:
        """A gap and the state, for one reader whose number isn't kept. They lead to one that is.

        Only the last bears that number, so a reader that breaks off among them is given them all again.
        """
        to, reason = next(iter(self._ring), self.head), f"event {since} is from before criproxy restarted"
        if self._first <= since < to:
            reason = f"{to - since} events are no longer kept"
        elif to < since < self._first:  # the end of an earlier run, which was never saved
            to = next(entry.sequence for entry in self._ring.values() if entry.sequence > since)
        if (following := self._ring.get(to)) and following.type == GAP:  # one is enough
            return [gap(reason, following.sequence)]
        state = self.told.unchanged_since(to)
        least = min(since + 1, to - 1) if since < to else 0
        numbers = [max(number, least) for number in range(to - len(state), to + 1)]
        return [gap(reason, numbers[0]), *map(_restated, state, numbers[1:])]

    # Saving

    def entries_after(self, sequence: int, most: int) -> list[Entry]:
        """All of them, or none if they aren't all kept or are too many."""
        entries: list[Entry] = []
        while (entry := self._ring.get(sequence)) and len(entries) < most:
            entries.append(entry)
            sequence = entry.sequence
        return entries if sequence == self.head else []

    def saved(self, most: int) -> Saved:
        numbers = [*self._ring][-most:]
        return Saved(
            self.start,
            numbers[0] if numbers else self.head,
            [self._ring[number] for number in numbers],
            [*self.told.latest.values()],
            dict(self.told.deleted),
            self.told.gap,
        )


def gap(reason: str, sequence: int) -> Entry:
    """A marker for one reader alone. It bears the number to resume from."""
    return Entry(sequence, time.time(), GAP, "proxy", reason)


def _restated(entry: Entry, sequence: int) -> Entry:
    return replace(entry, sequence=sequence, unix_seconds=time.time(), origin="synthetic", restated=True)


def _shown(any_id: str) -> str:
    return any_id if any_id.isalnum() and len(any_id) < MAX_NAME else safe(any_id, MAX_NAME)


class Filter:
    """Each list that isn't empty must have a pattern that matches. Gaps always pass."""

    def __init__(self, namespaces: Sequence[str], pods: Sequence[str], types: Sequence[str]) -> None:
        patterns = [*namespaces, *pods, *types]
        if len(patterns) > MAX_PATTERNS or any(len(pattern) > MAX_NAME for pattern in patterns):
            raise UserError(f"a filter takes at most {MAX_PATTERNS} patterns of {MAX_NAME} characters each")
        self._is_wanted = pod_filter(pods, namespaces)
        self._types = {name for pattern in types for name in _types_matching(pattern)}

    def passes(self, entry: Entry) -> bool:
        if entry.type in (GAP, RESTART):
            return entry.type == GAP
        return (not self._types or entry.type in self._types) and self._is_wanted(entry.subject.pod)


def known_types() -> list[str]:
    return sorted({*STAGES, *_notice_names(FeedNotice), GAP, UNKNOWN})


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
