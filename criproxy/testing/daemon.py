"""A real daemon in a child process, with all its files in one folder."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol, Self

from criproxy.client import Client
from criproxy.core.endpoints import is_live

START_SECONDS = 60.0
STOP_SECONDS = 30.0


class Process(Protocol):
    @property
    def pid(self) -> int: ...
    def poll(self) -> int | None: ...
    def wait(self, timeout: float | None = None) -> int: ...
    def send_signal(self, number: int, /) -> None: ...


#: Takes the command and the file that its output is appended to.
Spawn = Callable[[Sequence[str], Path], Process]


def _spawn(command: Sequence[str], log: Path, stdin: int = subprocess.DEVNULL) -> Process:
    # The flags say everything; an operator's own settings mustn't leak into a test's daemon.
    environment = {key: value for key, value in os.environ.items() if not key.startswith("CRIPROXY_")}
    with log.open("ab") as output:
        return subprocess.Popen(command, stdin=stdin, stdout=output, stderr=output, env=environment)


#: Like `python -m`, but it stops when its standard input is closed.
_TIED = """
import os, runpy, signal, sys, threading
threading.Thread(target=lambda: os.read(0, 1) or os.kill(os.getpid(), signal.SIGTERM), daemon=True).start()
runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
"""


@contextmanager
def tied_spawn() -> Iterator[Spawn]:
    """Its daemons stop when this process ends, even if it is killed."""
    theirs, ours = os.pipe()
    with open(theirs), open(ours, "w"):
        yield lambda command, log: _spawn([command[0], "-c", _TIED, *command[2:]], log, theirs)


class Daemon:
    """Runs `criproxy serve` before `runtime_endpoint`. Keep `folder` short: it holds sockets."""

    def __init__(
        self,
        folder: str | os.PathLike[str],
        runtime_endpoint: str | os.PathLike[str],
        *flags: str,
        policies: str | None = None,
        spawn: Spawn | None = None,
    ) -> None:
        folder = Path(folder).absolute()
        self.listen = folder / "criproxy.sock"
        self.endpoint = f"unix://{self.listen}"
        self.admin_socket = folder / "admin.sock"
        self.policies_dir = folder / "policies.d"
        self.state_dir = folder / "state"
        self.log_path = folder / "criproxy.log"
        self.command = [
            *(sys.executable, "-m", "criproxy", "serve"),
            f"--listen={self.endpoint}",
            f"--runtime-endpoint={os.fspath(runtime_endpoint)}",
            f"--admin-socket={self.admin_socket}",
            f"--policies={self.policies_dir}",
            f"--state-dir={self.state_dir}",
            "--metrics-address=127.0.0.1:0",
            "--log-format=json",
            *flags,
        ]
        self._spawn = spawn or _spawn
        self._process: Process | None = None
        self._client: Client | None = None
        self.policies_dir.mkdir(parents=True, exist_ok=True)
        if policies is not None:
            self.write_policy(policies)

    @property
    def pid(self) -> int:
        if self._process is None:
            raise RuntimeError("the daemon isn't running")
        return self._process.pid

    @property
    def client(self) -> Client:
        if self._client is None:
            self._client = Client(self.admin_socket)
        return self._client

    def start(self) -> Self:
        """Returns once the daemon serves. Raises RuntimeError, with its log, if it doesn't."""
        self._process = process = self._spawn(self.command, self.log_path)
        deadline = time.monotonic() + START_SECONDS
        while not is_live(self.listen):
            if process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise RuntimeError(f"criproxy didn't start:\n{self.log_path.read_text()[-4000:]}")
            time.sleep(0.01)
        return self

    def stop(self) -> int | None:
        """SIGTERM, and wait. Returns the exit status, or None if it wasn't running."""
        try:
            return self._end(signal.SIGTERM)
        except subprocess.TimeoutExpired:
            self.kill()
            raise

    def kill(self) -> None:
        self._end(signal.SIGKILL)

    def restart(self) -> Self:
        self.stop()
        return self.start()

    def write_policy(self, text: str, name: str = "policy.yaml") -> Path:
        """Replace a policy file in one step. The daemon notices soon, or at once on `client.reload()`."""
        path = self.policies_dir / name
        temporary = self.policies_dir.with_name(f".{name}.new")
        temporary.write_text(text)
        return temporary.replace(path)

    def logs(self, event: str | None = None) -> list[dict[str, Any]]:
        """The log lines so far, over all restarts, or only those of one event such as `pull.started`."""
        lines = []
        for line in self.log_path.read_text().splitlines():
            with suppress(ValueError):  # not all of it is written yet, or it is an error message
                lines.append(json.loads(line))
        return [line for line in lines if event in (None, line["event"])]

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def _end(self, number: int) -> int | None:
        if self._client is not None:
            self._client.close()
            self._client = None
        if self._process is None:
            return None
        if self._process.poll() is None:
            self._process.send_signal(number)
        status = self._process.wait(STOP_SECONDS)
        self._process = None
        return status
