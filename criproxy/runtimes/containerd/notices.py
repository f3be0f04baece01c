"""What happens to leases."""

from dataclasses import dataclass

from criproxy.notices.bus import Level, Notice
from criproxy.relay.call import Code


@dataclass(frozen=True, kw_only=True)
class LeasesFailing(Notice):
    """Pulls go on without leases, so with no byte counts or pauses."""

    name = "pulls.without_leases"

    code: Code
    error: str

    @property
    def log_level(self) -> Level:
        return "info" if self.code is Code.UNIMPLEMENTED else "warning"


@dataclass(frozen=True, kw_only=True)
class LeasesSwept(Notice):
    name = "pulls.leases_swept"

    count: int
