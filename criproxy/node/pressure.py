"""Linux's measure of how much tasks wait for a resource."""

import re
from pathlib import Path
from typing import Literal

FOLDER = Path("/proc/pressure")

Resource = Literal["cpu", "memory", "io"]


def read_percent(resource: Resource) -> float | None:
    """The share of the last ten seconds in which some task waited. None if the kernel doesn't tell."""
    try:
        found = re.search(rb"^some avg10=(\d+(?:\.\d+)?)", (FOLDER / resource).read_bytes(), re.MULTILINE)
    except OSError:
        return None
    return float(found[1]) if found else None
