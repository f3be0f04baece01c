"""What the scheduler knows of one pull."""

import enum
import math
from dataclasses import dataclass

#: Lower goes first.
Rank = tuple[int, float, int]


class Phase(enum.Enum):
    WAITING = enum.auto()
    RUNNING = enum.auto()
    #: Told to pause or to give up. It keeps its slot until its call has left the runtime.
    STOPPING = enum.auto()
    ENDED = enum.auto()


class Wait(enum.StrEnum):
    """What a queued or paused pull waits for."""

    SLOT = "a free slot"
    LARGE_SLOT = "a slot for large pulls"
    REGISTRY_SLOT = "a slot for its registry"
    COOL_DOWN = "its registry's rate limit to pass"
    DISK = "disk pressure to fall"
    NEWCOMERS = "newer pulls to learn their size"


class Timeout(enum.StrEnum):
    QUEUE = "queue_timeout"
    STALL = "stall_timeout"
    PULL = "pull_timeout"


@dataclass(eq=False, slots=True)
class Ticket:
    """Only the scheduler changes it. Times are on the scheduler's clock."""

    registry: str
    priority: int
    arrival: int
    #: When the phase began. Stopping continues the time of running.
    since: float
    phase: Phase = Phase.WAITING
    #: None until it is sized.
    bytes_left: int | None = None
    large: bool = False
    #: The runtime tells nothing about it, and couldn't resume it.
    opaque: bool = False
    pauses: int = 0
    #: It was overdue when it got its slot, so it doesn't lose that for its size.
    aged: bool = False
    #: When it last got a byte or was sized.
    advanced_at: float = 0.0
    #: When it last advanced, or had an excuse not to.
    alive_at: float = 0.0
    #: Of the phases that are over.
    waited_seconds: float = 0.0
    ran_seconds: float = 0.0
    timeout: Timeout | None = None
    #: Why it was last paused or, if it timed out in the queue, what it was waiting for.
    held_for: Wait | None = None

    @property
    def rank(self) -> Rank:
        # A pull of unknown size is taken to be small, because starting it is how its size is learnt.
        unknown = math.inf if self.large else 0
        return -self.priority, unknown if self.bytes_left is None else self.bytes_left, self.arrival

    @property
    def is_unpacking(self) -> bool:
        return self.bytes_left == 0

    @property
    def needs_large_slot(self) -> bool:
        """Large slots ration the link, so a pull that only unpacks leaves its own to the next."""
        return self.large and not self.is_unpacking

    @property
    def at_runtime(self) -> bool:
        return self.phase in (Phase.RUNNING, Phase.STOPPING)

    def queue_seconds(self, now: float) -> float:
        return self.waited_seconds + (now - self.since if self.phase is Phase.WAITING else 0)

    def pull_seconds(self, now: float) -> float:
        return self.ran_seconds + (now - self.since if self.at_runtime else 0)
