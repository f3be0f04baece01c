"""Amounts written as Kubernetes writes them."""

import math

_SUFFIXES = (
    *((suffix, 1024**n) for n, suffix in reversed(list(enumerate(("Ki", "Mi", "Gi", "Ti", "Pi"), 1)))),
    *((suffix, 1000**n) for n, suffix in reversed(list(enumerate("kMGTP", 1)))),
)
UNLIMITED = "unlimited"


def format_cpu(cores: float) -> str:
    """`250m`, `2`, `1500m`."""
    if not math.isfinite(cores):
        return UNLIMITED if cores > 0 else str(cores)
    millicores = round(cores * 1000)
    return f"{millicores}m" if millicores % 1000 else str(millicores // 1000)


def format_memory(count: float) -> str:
    """Exact, and as short as it can be: `128Mi`, `1536Mi`, `500M`, `12345`."""
    if not math.isfinite(count):
        return UNLIMITED if count > 0 else str(count)
    whole = round(count)
    spellings = [f"{whole // unit}{suffix}" for suffix, unit in _SUFFIXES if whole and whole % unit == 0]
    return min([*spellings, str(whole)], key=len)


def format_memory_roughly(count: float) -> str:
    """For usage, which is never a round number: `93.4Mi`."""
    for suffix, unit in _SUFFIXES:
        if suffix.endswith("i") and unit <= abs(count) < math.inf:
            return f"{count / unit:.1f}".removesuffix(".0") + suffix
    return format_memory(count)
