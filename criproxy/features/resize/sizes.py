"""Sizes in Kubernetes units, and how they are read from the cgroup values in CRI messages."""

import math
import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from pydantic import PlainSerializer

from criproxy.cri.v1.cri_pb2 import LinuxContainerResources
from criproxy.policy.quantities import format_cpu, format_memory

DEFAULT_PERIOD_MICROSECONDS = 100_000
_MIN_SHARES, _MAX_SHARES = 2, 262_144
_MIN_MILLICORES = 10
#: cgroup v1 has no word for "no limit", and shows a number just under 2**63.
_NO_MEMORY_LIMIT = 2**62

#: JSON has no infinity, so the state folder gets "inf".
Amount = Annotated[float, PlainSerializer(lambda amount: "inf" if amount == math.inf else amount)]

_NAMES = {"memory_limit": "memory limit", "cpu_request": "CPU request", "cpu_limit": "CPU limit"}
FIELDS = tuple(_NAMES)
LIMITS = ("memory_limit", "cpu_limit")


@dataclass(frozen=True, slots=True)
class Size:
    """In cores and bytes. No limit is infinity, no request is 0, and None is unknown."""

    cpu_request: Amount | None = None
    cpu_limit: Amount | None = None
    memory_limit: Amount | None = None

    def __getitem__(self, field: str) -> float | None:
        value: float | None = getattr(self, field)
        return value

    def known(self) -> dict[str, float]:
        return {field: value for field in FIELDS if (value := self[field]) is not None}

    def over(self, other: "Size") -> "Size":
        """With what is unknown filled in from `other`."""
        return Size(**other.known() | self.known())


@dataclass(frozen=True, slots=True)
class Target:
    """What a pod's spec asks for. The runtime is never told the memory request."""

    size: Size
    memory_request: float = 0.0


UNKNOWN = Size()
UNBOUNDED = Size(0.0, math.inf, math.inf)


def changed_fields(old: Size, new: Size) -> tuple[str, ...]:
    return tuple(field for field in FIELDS if old[field] != new[field])


def describe_change(old: Size, new: Size) -> str:
    return ", ".join(
        f"{_NAMES[field]} {_format(field, old[field])} -> {_format(field, new[field])}"
        for field in changed_fields(old, new)
    )


def _format(field: str, value: float | None) -> str:
    if value is None:
        return "unknown"
    return format_memory(value) if field == "memory_limit" else format_cpu(value)


def cores_of_quota(quota: int, period: int) -> float:
    """To the millicore, which undoes the kubelet's rounding."""
    return math.inf if quota <= 0 else round(quota * 1000 / (period or DEFAULT_PERIOD_MICROSECONDS)) / 1000


def _cores_of_shares(shares: int) -> float:
    """The kubelet rounds down (100m is 102 shares), so rounding up finds the request again exactly."""
    return 0.0 if shares <= _MIN_SHARES else -(-shares * 1000 // 1024) / 1000


def as_sent(cpu_request: float, cpu_limit: float, memory_limit: float) -> Size:
    """Amounts from a pod's spec, where 0 is not set, as they come out of the kubelet's cgroup values."""
    shares = min(math.ceil(round(cpu_request * 1000, 6)) * 1024 // 1000, _MAX_SHARES)
    cores = max(math.ceil(round(cpu_limit * 1000, 6)), _MIN_MILLICORES) / 1000 if cpu_limit else math.inf
    memory = float(math.ceil(memory_limit)) if 0 < memory_limit < _NO_MEMORY_LIMIT else math.inf
    return Size(_cores_of_shares(shares), cores, memory)


def is_near(field: str, one: float | None, other: float | None) -> bool:
    """For a pod's totals, which the kubelet rounds after adding, and we before."""
    if one is None or other is None:
        return False
    return math.isclose(one, other, rel_tol=0, abs_tol=1 if field == "memory_limit" else 0.0045)


def takes_quota(resources: LinuxContainerResources) -> bool:
    """A kubelet that enforces no CPU limit sends no period, or a quota of -1."""
    return resources.cpu_quota > 0 or (resources.cpu_quota == 0 and resources.cpu_period > 0)


def is_resize(update: LinuxContainerResources) -> bool:
    """The CPU manager sends updates with a cpuset alone."""
    return any((update.cpu_shares, update.cpu_quota, update.cpu_period, update.memory_limit_in_bytes))


def stated_size(update: LinuxContainerResources) -> Size:
    """What an update says. Zero means unchanged, so it is unknown here."""
    memory = update.memory_limit_in_bytes
    return Size(
        _cores_of_shares(update.cpu_shares) if update.cpu_shares else None,
        cores_of_quota(update.cpu_quota, update.cpu_period) if update.cpu_quota else None,
        (float(memory) if 0 < memory < _NO_MEMORY_LIMIT else math.inf) if memory else None,
    )


def whole_size(resources: LinuxContainerResources) -> Size:
    """From a status or a creation, where zero means that nothing is set."""
    return stated_size(resources).over(UNBOUNDED)


def as_written(size: Size, written: Sequence[Size], *, rounds_quota: bool) -> Size:
    """Undo what the kernel and systemd did to values that were read back from a cgroup.

    A value that is just how one of the `written` sizes reads back is taken to be that size's.
    """
    values = size.known()
    for field, value in values.items():
        for earlier in written if rounds_quota or field != "cpu_limit" else ():
            if (exact := earlier[field]) is not None and value in (exact, _read_back(field, exact)):
                values[field] = exact
                break
    return Size(**values)


def _read_back(field: str, value: float) -> float:
    if field == "memory_limit" and value < math.inf:
        return value - value % mmap.PAGESIZE
    if field == "cpu_limit" and value < math.inf:  # systemd keeps whole percents
        return math.ceil(round(value * 100, 6)) / 100
    if field == "cpu_request":  # cgroup v2 keeps shares as a weight from 1 to 10000
        span = _MAX_SHARES - _MIN_SHARES
        steps = max(round(value * 1000) * 1024 // 1000 - _MIN_SHARES, 0) * 9999 // span
        return _cores_of_shares(steps * span // 9999 + _MIN_SHARES)
    return value
