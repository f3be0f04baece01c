"""What a pod's cgroup allows, read from the node."""

from pathlib import Path, PurePosixPath

from criproxy.features.resize.sizes import DEFAULT_PERIOD_MICROSECONDS

ROOT = Path("/sys/fs/cgroup")
#: The kernel takes no smaller quota.
MIN_QUOTA_MICROSECONDS = 1000
_CPU_HIERARCHIES = ("cpu", "cpu,cpuacct", "cpuacct,cpu")


def relative_path(cgroup_parent: str) -> PurePosixPath | None:
    """From a path, or from the name of a systemd slice, which spells out its ancestors."""
    parts = [part for part in cgroup_parent.split("/") if part]
    if not parts or ".." in parts:
        return None
    if len(parts) == 1 and parts[0].endswith(".slice"):
        words = parts[0].removesuffix(".slice").split("-")
        parts = ["-".join(words[: count + 1]) + ".slice" for count in range(len(words))]
    return PurePosixPath(*parts)


def largest_quota(root: Path, cgroup_parent: str, period: int) -> float | None:
    """The most that a container in this cgroup can have in each `period`, or None if it can't be read.

    Only cgroup v1 has these files, and only v1 refuses a child more than its parent has.
    """
    if (path := relative_path(cgroup_parent)) is None:
        return None
    for hierarchy in _CPU_HIERARCHIES:
        try:
            quota, own_period = (
                int((root / hierarchy / path / f"cpu.cfs_{name}_us").read_text())
                for name in ("quota", "period")
            )
        except (OSError, ValueError):
            continue
        if quota < 0 or own_period <= 0:
            return float("inf")
        return max(quota * (period or DEFAULT_PERIOD_MICROSECONDS) // own_period, MIN_QUOTA_MICROSECONDS)
    return None
