"""What a scene has to work with. Whatever it claims, it checks: with `expect`, `wait_for` or `shows`."""

import os
import shlex
import signal
import subprocess
import sys
import textwrap
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self, TypeVar

import grpc

from criproxy.demo.screen import Screen
from criproxy.testing.daemon import Daemon
from criproxy.testing.kubelet import FakeKubelet
from criproxy.testing.simulator import SimulatedRuntime

PATIENCE_SECONDS = 60.0  # only a scene that fails waits this long

_Value = TypeVar("_Value")


class SceneError(Exception):
    """A scene didn't see what it shows."""


class Stage:
    """Each scene starts with an empty `runtime` and no policies. `kubelet` talks to the `daemon`."""

    def __init__(self, folder: Path, screen: Screen) -> None:
        self.folder = folder
        self.runtime = SimulatedRuntime(folder / "runtime.sock")
        self.daemon = Daemon(folder, self.runtime.endpoint, "--enable-faults")
        self.kubelet = FakeKubelet(self.daemon.endpoint)
        self.heading = screen.heading
        self.say = screen.say
        self.show = screen.output
        self._screen = screen
        self._runtime_life = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(self._runtime_life).enter_context(self.runtime)
            stack.callback(self.daemon.kill)  # nothing of its state is kept, so it needn't drain
            self.daemon.start()
            stack.enter_context(self.kubelet)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def reset(self, **runtime_options: Any) -> None:
        """Drop the policy files, and put a new SimulatedRuntime with these options in the old one's place."""
        for path in self.daemon.policies_dir.iterdir():
            path.unlink()
        self.daemon.client.reload()
        self._runtime_life.close()
        self.runtime = self._runtime_life.enter_context(
            SimulatedRuntime(self.runtime.path, **runtime_options)
        )
        self.wait_for(self._runtime_answers, "the runtime to answer through the proxy")

    def expect(self, holds: object, fact: str) -> None:
        """Show `fact` with a tick if it holds, and otherwise end the demo."""
        if not holds:
            raise SceneError(f"this didn't hold: {fact}")
        self._screen.seen(fact)

    def wait_for(self, condition: Callable[[], _Value | None], what: str) -> _Value:
        """Return the condition's first truthy value. Shows nothing."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not (value := condition()):
            if time.monotonic() > deadline:
                raise SceneError(f"waited {PATIENCE_SECONDS:g} s for {what}")
            time.sleep(0.01)
        return value

    def write_policy(self, text: str, name: str = "policy.yaml", *, reload: bool = True) -> None:
        """Write and show a file in the daemon's policy folder. With `reload` it is in force on return."""
        text = _dedent(text)
        self.daemon.write_policy(text, name)
        self._screen.yaml(f"{self.daemon.policies_dir.name}/{name}", text)
        if reload:
            self.daemon.client.reload()

    def write_file(self, text: str, name: str) -> None:
        """Write and show a YAML file that commands can name, and that the daemon doesn't watch."""
        (self.folder / name).write_text(_dedent(text))
        self._screen.yaml(name, _dedent(text))

    def run(self, *arguments: str, shows: Sequence[str] = (), code: int = 0) -> str:
        """Run `criproxy ...` against the daemon, and show and return its output, which must hold `shows`."""
        with self._command(arguments, subprocess.PIPE) as process:
            try:
                output: str = process.communicate(timeout=PATIENCE_SECONDS)[0]
            except subprocess.TimeoutExpired:
                raise SceneError(f"`criproxy {shlex.join(arguments)}` didn't end") from None
        self._show_output(output)
        if process.returncode != code:
            raise SceneError(
                f"`criproxy {shlex.join(arguments)}` exited with {process.returncode}, not {code}"
            )
        if missing := [text for text in shows if text not in output]:
            raise SceneError(f"`criproxy {shlex.join(arguments)}` didn't show {missing[0]!r}")
        return output

    @contextmanager
    def follow(self, *arguments: str, live: bool = False) -> Iterator[list[str]]:
        """Run `criproxy ...` beside the block, and interrupt it after. Its lines are shown as they come.

        Yields the growing list of those lines. A `live` command gets the terminal, if there is one, to draw
        on by itself; the list then stays empty.
        """
        lines: list[str] = []
        with self._command(
            arguments, None if live and self._screen.is_terminal else subprocess.PIPE
        ) as process:

            def copy() -> None:
                for line in process.stdout or ():
                    self._show_output(line)
                    lines.append(line.rstrip("\n"))

            copier = threading.Thread(target=copy, daemon=True)
            copier.start()
            try:
                yield lines
                if process.poll():
                    raise SceneError(f"`criproxy {shlex.join(arguments)}` exited with {process.returncode}")
            finally:
                process.send_signal(signal.SIGINT)  # as Ctrl-C would, so that it gives the cursor back
                self.wait_for(lambda: process.poll() is not None, f"`criproxy {arguments[0]}` to end")
                copier.join()

    @contextmanager
    def _command(self, arguments: Sequence[str], stdout: int | None) -> Iterator["subprocess.Popen[str]"]:
        self._screen.command(f"criproxy {shlex.join(arguments)}")
        ignored = ("CRIPROXY_", "FORCE_COLOR")
        environment = {key: value for key, value in os.environ.items() if not key.startswith(ignored)}
        environment |= {"CRIPROXY_ADMIN_SOCKET": str(self.daemon.admin_socket), "PYTHONUNBUFFERED": "1"}
        with subprocess.Popen(
            [sys.executable, "-m", "criproxy", *arguments],
            cwd=self.folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=subprocess.STDOUT,
            text=True,
        ) as process:
            try:
                yield process
            finally:
                process.kill()

    def _show_output(self, text: str) -> None:
        self.show(text.replace(f"unix://{self.folder}/", "").replace(f"{self.folder}/", ""))

    def _runtime_answers(self) -> bool:
        try:
            return bool(self.kubelet.call("Version").runtime_name)
        except grpc.RpcError:
            return False


def _dedent(text: str) -> str:
    return textwrap.dedent(text).strip("\n") + "\n"
