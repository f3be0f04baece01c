"""What is remembered about registries: rate limits, and how pausing has gone."""

from dataclasses import dataclass, field

from criproxy.core.backoff import Backoff, doubling
from criproxy.core.recent import Recent

COOL_DOWNS = doubling(10, 160)
#: How long a result stands. A registry's mirror, or the way to it, may change.
LOSSY_SECONDS = 6 * 3600.0
#: How long after a rate limit nothing is prefetched from that registry.
SPARED_SECONDS = 3600.0
MAX_KNOWN = 256

_NEVER = float("-inf")


@dataclass(slots=True)
class Record:
    #: A paused pull was seen to go on from its bytes.
    resumes: bool = False
    #: One was seen to lose them.
    lossy_until: float = _NEVER
    spared_until: float = _NEVER


@dataclass(slots=True)
class _CoolDown:
    backoff: Backoff = field(default_factory=lambda: Backoff(COOL_DOWNS))
    until: float = _NEVER


class Registries:
    def __init__(self) -> None:
        self._records = Recent[str, Record](MAX_KNOWN)
        #: By registry and account, since a registry counts each account's requests apart.
        self._cool_downs = Recent[tuple[str, int], _CoolDown](MAX_KNOWN)

    def __getitem__(self, registry: str) -> Record:
        self._records[registry] = record = self._records.get(registry) or Record()
        return record

    def lossy(self, now: float) -> list[str]:
        return [registry for registry, record in self._records.items() if now < record.lossy_until]

    def cool_down(self, registry: str, account: int, now: float) -> float | None:
        """Start a cool-down, twice as long as the last, and return its seconds. None if one is under way."""
        last = self._cool_downs.get((registry, account))
        if last is None or now > last.until + COOL_DOWNS[-1]:
            self._cool_downs[registry, account] = last = _CoolDown()
        if now < last.until:
            return None
        last.until = now + (seconds := last.backoff.miss())
        return seconds

    def served(self, registry: str, account: int) -> None:
        if last := self._cool_downs.get((registry, account)):
            last.backoff.reset()

    def cooling_seconds(self, registry: str, account: int, now: float) -> float:
        last = self._cool_downs.get((registry, account))
        return max(last.until - now, 0) if last else 0

    def cooling(self, now: float) -> list[str]:
        return sorted({registry for (registry, _), last in self._cool_downs.items() if now < last.until})
