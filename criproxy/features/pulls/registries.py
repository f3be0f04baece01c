"""What has been learnt about registries: which are rate-limiting us, and which can't resume a download."""

import re
from dataclasses import dataclass

FIRST_COOL_DOWN_SECONDS = 10.0
LONGEST_COOL_DOWN_SECONDS = 160.0
#: A registry's mirror or cache may be replaced, so it gets another chance.
LOSSY_SECONDS = 6 * 3600.0
MAX_REGISTRIES = 256

_RATE_LIMIT = re.compile(r"429 Too Many Requests|toomanyrequests", re.IGNORECASE)


def is_rate_limit(message: str) -> bool:
    # Runtimes quote the image and its URLs, and an image's name mustn't be able to cool its registry down.
    words = (word for word in message.split() if "/" not in word)
    return _RATE_LIMIT.search(" ".join(words)) is not None


@dataclass(slots=True)
class _Record:
    cool_down_seconds: float = 0.0
    cool_until: float = float("-inf")
    lossy_until: float = float("-inf")


class Registries:
    def __init__(self) -> None:
        self._records: dict[str, _Record] = {}

    def cool_down(self, registry: str, now: float) -> float | None:
        """Start a cool-down, twice as long as the last, and return its seconds. None if one is under way."""
        record = self._record(registry)
        if now < record.cool_until:
            return None
        if now > record.cool_until + LONGEST_COOL_DOWN_SECONDS:
            record.cool_down_seconds = 0
        seconds = min(2 * record.cool_down_seconds or FIRST_COOL_DOWN_SECONDS, LONGEST_COOL_DOWN_SECONDS)
        record.cool_down_seconds, record.cool_until = seconds, now + seconds
        return seconds

    def served(self, registry: str) -> None:
        if record := self._records.get(registry):
            record.cool_down_seconds = 0

    def lost_bytes(self, registry: str, now: float) -> None:
        self._record(registry).lossy_until = now + LOSSY_SECONDS

    def is_cooling(self, registry: str, now: float) -> bool:
        return registry in self._records and now < self._records[registry].cool_until

    def is_lossy(self, registry: str, now: float) -> bool:
        return registry in self._records and now < self._records[registry].lossy_until

    def cooling(self, now: float) -> list[str]:
        return [registry for registry in self._records if self.is_cooling(registry, now)]

    def lossy(self, now: float) -> list[str]:
        return [registry for registry in self._records if self.is_lossy(registry, now)]

    def _record(self, registry: str) -> _Record:
        self._records[registry] = record = self._records.pop(registry, _Record())
        if len(self._records) > MAX_REGISTRIES:
            del self._records[next(iter(self._records))]
        return record
