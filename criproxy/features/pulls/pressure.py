"""Linux's measure of how much tasks wait for the disk."""

import re
from pathlib import Path

PATH = Path("/proc/pressure/io")
#: Pressure falls as soon as pulls are held back, so it must fall well below the limit to release them.
RELEASE_SHARE = 0.8


def read_percent() -> float | None:
    """The share of the last ten seconds in which some task waited. None if the kernel doesn't tell."""
    try:
        found = re.search(rb"^some avg10=(\d+(?:\.\d+)?)", PATH.read_bytes(), re.MULTILINE)
    except OSError:
        return None
    return float(found[1]) if found else None


def is_busy(percent: float | None, limit: float | None, was_busy: bool) -> bool:
    if percent is None or limit is None:
        return False
    return percent > (limit * RELEASE_SHARE if was_busy else limit)
