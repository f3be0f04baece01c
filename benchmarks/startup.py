"""How soon the daemon serves and `--help` answers, beside a Python that does nothing. Needs no root."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

from benchmarks.features_on import POLICIES
from criproxy.testing import Daemon, FakeKubelet, SimulatedRuntime

ROUNDS = 15


def command(*argv: object) -> Callable[[], float]:
    def measure() -> float:
        started = time.monotonic()
        subprocess.run(list(map(str, argv)), check=True, stdout=subprocess.DEVNULL)
        return time.monotonic() - started

    return measure


def first_call(daemon: Daemon) -> Callable[[], float]:
    def measure() -> float:
        started = time.monotonic()
        with daemon, FakeKubelet(daemon.endpoint) as kubelet:
            kubelet.call("Version")
            return time.monotonic() - started

    return measure


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, SimulatedRuntime(f"{folder}/runtime.sock") as runtime:
        cases = {
            "python -c pass": command(sys.executable, "-c", "pass"),
            "criproxy --help": command(Path(sys.executable).with_name("criproxy"), "--help"),
            "serve, to a first call": first_call(Daemon(folder, runtime.endpoint, policies=POLICIES)),
        }
        rounds = [{name: measure() for name, measure in cases.items()} for _ in range(ROUNDS)]
    medians = {name: median(times[name] for times in rounds) for name in cases}
    for name, seconds in medians.items():
        print(f"{name:24}{seconds * 1000:6.0f} ms{seconds / medians['python -c pass']:7.1f} times Python's")


if __name__ == "__main__":
    main()
