"""What happens to leases."""

from criproxy.notices.bus import Level, Notice
from criproxy.relay.call import Code


class LeasesFailing(Notice):
    """Pulls go on without leases, so with no byte counts or pauses."""

    name = "pulls.without_leases"

    code: Code
    error: str

    @property
    def log_level(self) -> Level:
        return "info" if self.code is Code.UNIMPLEMENTED else "warning"


class LeasesSwept(Notice):
    name = "pulls.leases_swept"

    count: int
