"""What a check concludes."""

from dataclasses import dataclass
from typing import Literal

#: `note`: a limit to know of. `skipped`: it couldn't be checked.
Severity = Literal["ok", "note", "skipped", "warning", "error"]


@dataclass(frozen=True)
class Finding:
    #: Scripts may rely on these names.
    check: str
    severity: Severity
    message: str
    cure: str = ""

    def __post_init__(self) -> None:
        assert bool(self.cure) == (self.severity != "ok"), "all but good news comes with its cure"
