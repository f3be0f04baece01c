"""A mapping that forgets its oldest keys."""

from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


def remember(entries: dict[K, V], key: K, value: V, limit: int) -> None:
    """Make `key` the newest, and drop the oldest beyond `limit`."""
    entries.pop(key, None)
    entries[key] = value
    if len(entries) > limit:
        del entries[next(iter(entries))]
