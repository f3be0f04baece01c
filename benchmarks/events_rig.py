"""What the benchmarks of events share."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from criproxy.testing import Daemon, FakeKubelet, SimulatedRuntime


@contextmanager
def proxied(**runtime_options: Any) -> Iterator[tuple[SimulatedRuntime, Daemon, FakeKubelet]]:
    """A simulated runtime, a real daemon before it, and a client that goes straight to the runtime."""
    with (
        tempfile.TemporaryDirectory(prefix="cp") as folder,
        SimulatedRuntime(f"{folder}/runtime.sock", **runtime_options) as runtime,
        Daemon(folder, runtime.endpoint) as daemon,
        FakeKubelet(runtime.endpoint) as direct,
    ):
        yield runtime, daemon, direct


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def rss_mib(pid: int) -> float:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def percentile(values: Sequence[float], share: float) -> float:
    return sorted(values)[min(int(share * len(values)), len(values) - 1)]
