"""What happens to pods' starts."""

from collections.abc import Mapping
from dataclasses import dataclass

from criproxy.core.subject import Pod
from criproxy.notices.bus import Notice


@dataclass(frozen=True, kw_only=True)
class StartFinished(Notice):
    name = "start.finished"

    pod: Pod
    until: str
    total_seconds: float
    #: The seconds of each phase that no earlier notice has told of.
    phases: Mapping[str, float]
    #: It had seemed finished before, and then went on.
    continued: bool
