import contextlib
import gc
import itertools
import os
import signal
import sys
import tempfile
from pathlib import Path

import hypothesis
import pytest

from criproxy import testing
from tests import forking

pytest_plugins = ["pytester", "tests.no_skips"]

# The tests start many Pythons, and each would compile the package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

# A shell starts a background job with SIGINT ignored, and the commands that we interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# With Python's thresholds, much of the run goes on walking objects that live for good.
gc.set_threshold(20_000, 20, 20)

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture
def folder():
    """Like tmp_path, but short enough for sockets."""
    with tempfile.TemporaryDirectory(prefix="cp") as path:
        yield Path(path)


@pytest.fixture
def runtime(folder):
    with testing.SimulatedRuntime(folder / "runtime.sock") as runtime:
        yield runtime


@pytest.fixture
def start_daemon(folder):
    """`start_daemon(endpoint, *flags, policies=...)`. A bug that a guard absorbed still fails the test."""
    daemons, numbers = [], itertools.count()
    with contextlib.ExitStack() as stack:

        def start(endpoint, *flags, **options):
            options.setdefault("spawn", forking.spawn)
            daemon = testing.Daemon(folder / f"d{next(numbers)}", endpoint, *flags, **options)
            daemons.append(stack.enter_context(daemon))
            return daemon

        yield start
    for daemon in daemons:
        print(daemon.log_path.read_text()[-8000:])
        assert daemon.logs("feature.crashed") == []


@pytest.fixture
def cli():
    """`cli("status", daemon=daemon)` runs the real command, and expects the exit status `code`, if any."""

    def run(*arguments, daemon=None, code=0, **options):
        command = [*forking.COMMAND, *map(str, arguments)]
        command += [f"--admin-socket={daemon.admin_socket}"] if daemon else []
        result = forking.run(command, timeout=120, **options)
        assert code in (None, result.returncode), result.stdout + result.stderr
        return result

    return run
