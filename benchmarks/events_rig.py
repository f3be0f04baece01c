"""What the benchmarks of events share."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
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


def percentile(values: Sequence[float], share: float) -> float:
    return sorted(values)[min(int(share * len(values)), len(values) - 1)]
