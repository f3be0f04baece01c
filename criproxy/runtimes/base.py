"""What a runtime can do. Features ask this, and never what it is called.

The base class is a runtime that speaks the CRI and nothing else.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

from criproxy.cri.client import LookupFailed, RuntimeClient
from criproxy.relay.call import Code


class TaskEvent(NamedTuple):
    """A hint that a sandbox or container has changed. It may run ahead of what the CRI shows."""

    id: str
    stage: Literal["CREATED", "STARTED", "STOPPED", "DELETED"]
    #: Of one that stopped: its status, and the time in nanoseconds.
    exit: tuple[int, int] | None = None


class Runtime:
    def __init__(self, client: RuntimeClient) -> None:
        self._client = client
        #: As the runtime last gave it, without a leading v.
        self.version = ""

    @property
    def loses_events(self) -> bool:
        """Whether its CRI event stream has to be checked against its lists."""
        return False

    async def follow_tasks(self, hear: Callable[[TaskEvent], None]) -> None:
        """Until the runtime ends the stream. Raises LookupFailed."""
        raise LookupFailed(Code.UNIMPLEMENTED, "this runtime has no events of its own")
