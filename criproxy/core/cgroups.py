"""Where a cgroup is, by the name that the kubelet or a runtime gives it."""

from pathlib import PurePosixPath


def relative_path(name: str) -> PurePosixPath | None:
    """From a path; from a systemd slice, which spells out its ancestors; or from `slice:prefix:id`."""
    name, *scope = name.split(":")
    parts = [part for part in name.split("/") if part]
    if len(parts) == 1 and parts[0].endswith(".slice"):
        words = parts[0].removesuffix(".slice").split("-")
        parts = ["-".join(words[: count + 1]) + ".slice" for count in range(len(words))]
    path = PurePosixPath(*parts, *(["-".join(scope) + ".scope"] if scope else []))
    return path if parts and not path.is_absolute() and ".." not in path.parts else None
