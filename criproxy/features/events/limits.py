"""The bounds that subscribers can count on."""

from dataclasses import dataclass

#: Of the IDs that are kept only to recognise a late repeat.
MAX_REMEMBERED = 10_000


@dataclass(frozen=True, kw_only=True)
class Limits:
    subscribers: int = 1024
    #: How far a subscriber may fall behind. One event of any size always fits.
    behind_events: int = 8192
    behind_bytes: int = 16 * 2**20
    #: Well under those, so that whoever inherits the backlog has room for what follows.
    backlog_events: int = 4096
    backlog_bytes: int = 8 * 2**20
    backlog_seconds: float = 300.0
    #: How long a subscriber whose stream is ending has to read what it is still owed.
    flush_seconds: float = 5.0
    #: How long subscribers may be left uninformed before their streams are ended.
    outage_seconds: float = 60.0
    #: The longest that a lifecycle call is delayed.
    hold_seconds: float = 0.5
    watchers: int = 256
    history_entries: int = 10_000
    #: How long events are recorded after the last admin client has gone.
    resume_seconds: float = 24 * 3600.0
