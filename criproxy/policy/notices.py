"""What happens to the set of policies."""

from collections.abc import Mapping

from criproxy.notices.bus import Notice


class PoliciesLoaded(Notice):
    name = "policies.loaded"

    #: What changed: the path, the external origin, or `last good set`.
    origin: str
    #: By kind.
    counts: Mapping[str, int]
    digest: str
    #: False while the newest state of some origin is refused.
    up_to_date: bool = True


class PoliciesRejected(Notice):
    """The set that was in force stays."""

    name = "policies.rejected"
    level = "error"

    origin: str
    #: One problem on each line.
    error: str


class LastGoodPoliciesUsed(PoliciesRejected):
    """The files were bad at start."""

    name = "policies.last_good_used"

    message: str = "THE POLICY FILES ARE NOT IN FORCE: running on the last good set until they are fixed"


class PolicyWarning(Notice):
    name = "policies.warning"
    level = "warning"

    message: str
