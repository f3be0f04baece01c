"""What is remembered about registries: rate limits, and whether they resume downloads."""

from collections.abc import Callable
from dataclasses import dataclass

from criproxy.core.recent import Recent

#: For how long after a rate limit a Prepull with the same credentials waits.
COOL_DOWN_SECONDS = 60.0
#: For how long it gets no request that a pod could do without: no prefetch, and no resume.
SPARED_SECONDS = 3600.0
#: How long a loss of bytes stands. A registry's mirror, or the way to it, may change.
LOSSY_SECONDS = 6 * 3600.0
MAX_KNOWN = 256

_NEVER = float("-inf")


@dataclass(slots=True)
class Record:
    #: A paused pull was seen to go on from its bytes.
    resumes: bool = False
    #: One was seen to lose them.
    lossy_until: float = _NEVER
    spared_until: float = _NEVER
    #: How often a pull was paused only to find out.
    probes: int = 0

    def is_in_doubt(self, now: float) -> bool:
        """It has been put to the test, and hasn't passed."""
        return not self.resumes and (self.probes > 0 or now < self.lossy_until)


class Registries:
    def __init__(self) -> None:
        self.records = Recent[str, Record](MAX_KNOWN)
        #: By registry and account, since a registry counts each account's requests apart.
        self._limited_at = Recent[tuple[str, int], float](MAX_KNOWN)
        #: Hears when what is known about resuming has changed.
        self.on_learnt: Callable[[], None] | None = None

    def __getitem__(self, registry: str) -> Record:
        self.records[registry] = record = self.records.get(registry) or Record()
        return record

    def learn(self, registry: str, now: float, *, resumes: bool) -> None:
        record = self[registry]
        if not (resumes and record.resumes):
            record.resumes, record.lossy_until = resumes, _NEVER if resumes else now + LOSSY_SECONDS
            if self.on_learnt:
                self.on_learnt()

    def lossy(self, now: float) -> list[str]:
        return [registry for registry, record in self.records.items() if now < record.lossy_until]

    def note_rate_limit(self, registry: str, account: int, now: float) -> None:
        self._limited_at[registry, account] = now
        self[registry].spared_until = now + SPARED_SECONDS

    def seconds_since_limit(self, registry: str, account: int, now: float) -> float:
        return now - self._limited_at.get((registry, account), _NEVER)

    def cooling(self, now: float) -> list[str]:
        return sorted({name for (name, _), at in self._limited_at.items() if now < at + COOL_DOWN_SECONDS})
