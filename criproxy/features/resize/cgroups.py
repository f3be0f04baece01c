"""What a cgroup allows, read from the node, in v1 or v2."""

import math
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from criproxy.cri.v1.cri_pb2 import LinuxContainerResources
from criproxy.features.resize.sizes import DEFAULT_PERIOD_MICROSECONDS

ROOT = Path("/sys/fs/cgroup")
#: The kernel takes no smaller quota.
MIN_QUOTA_MICROSECONDS = 1000
_CPU_HIERARCHIES = ("cpu", "cpu,cpuacct", "cpuacct,cpu")


class Limits(NamedTuple):
    #: As in an update: -1 is no limit, and 0 couldn't be read. v2 keeps no shares.
    values: LinuxContainerResources
    #: v2 lets a child have more quota than its parent, and caps it in silence. v1 refuses.
    is_v2: bool = False

    def largest_quota(self, period: int) -> float | None:
        """The most that a container in this cgroup gets in each `period`, or None if that is unknown."""
        quota, own_period = self.values.cpu_quota, self.values.cpu_period
        if quota <= 0 or own_period <= 0:
            return math.inf if quota else None
        return max(quota * (period or DEFAULT_PERIOD_MICROSECONDS) // own_period, MIN_QUOTA_MICROSECONDS)


def read_limits(root: Path, path: PurePosixPath | None) -> Limits:
    values = LinuxContainerResources()
    if path is None:
        return Limits(values)

    def numbers(*files: Path) -> list[int]:
        for file in files:
            with suppress(OSError, ValueError):
                return [-1 if word == "max" else int(word) for word in file.read_text().split()] or [0]
        return [0]

    def v1(name: str) -> int:
        return numbers(*(root / hierarchy / path / name for hierarchy in _CPU_HIERARCHIES))[0]

    memory = numbers(root / path / "memory.max", root / "memory" / path / "memory.limit_in_bytes")
    values.memory_limit_in_bytes = memory[0]
    if len(pair := numbers(root / path / "cpu.max")) == 2:
        values.cpu_quota, values.cpu_period = pair
        return Limits(values, is_v2=True)
    values.cpu_quota, values.cpu_period = v1("cpu.cfs_quota_us"), v1("cpu.cfs_period_us")
    values.cpu_shares = v1("cpu.shares")
    return Limits(values)
