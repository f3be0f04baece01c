"""Runs kubectl, which does all the logging in and all the talking to the API server."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

from criproxy.core.errors import UserError
from criproxy.core.text import safe

Object = dict[str, Any]
DEFAULT_TIMEOUT_SECONDS = 20.0


class Forbidden(UserError):
    """The API server denies this user a right."""


def failure(errors: bytes) -> UserError:
    """What a kubectl that failed has written to standard error."""
    noise = r"[IWEF]\d{4} |Usage: |Try '|command terminated with exit code|Warning: "
    lines = [line for line in errors.decode(errors="replace").splitlines() if not re.match(noise, line)]
    text = safe(re.sub(r"^(Error from server( \(\w+\))?|[Ee]rror): ", "", " ".join(lines[-5:]).strip()))
    return (Forbidden if " is forbidden: " in text else UserError)(text or "the connection was cut")


class Kubectl:
    def __init__(
        self, login: Iterable[tuple[str, str]] = (), timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS
    ) -> None:
        """`login` has kubectl's flags and their values. A node may take `timeout_seconds` over one answer."""
        self.timeout_seconds = timeout_seconds
        self._flags = [f"--{name}={value}" for name, value in login if value]
        self._lock = threading.RLock()
        self._running: set[subprocess.Popen[bytes]] = set()
        self._is_stopped = False

    def start(self, *arguments: str, **options: Any) -> "subprocess.Popen[bytes]":
        """`end` must follow. `options` are those of `Popen`."""
        with self._lock:
            if self._is_stopped:
                raise UserError("interrupted")
            try:
                process = subprocess.Popen(["kubectl", *self._flags, *arguments], **options)
            except OSError as error:
                raise UserError(f"can't run kubectl from the PATH: {error.strerror}") from None
            self._running.add(process)
        return process

    def end(self, process: "subprocess.Popen[bytes]") -> None:
        with self._lock:
            self._running.discard(process)
        if process.poll() is None:
            with suppress(OSError):  # if it leads a group: the kubectl on the PATH may be a wrapper
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
        process.wait()

    @contextmanager
    def stopped(self) -> Iterator[None]:
        """End every kubectl, and start none during the block, so that threads that use them return."""
        with self._lock:
            self._is_stopped = True
            running = list(self._running)
        try:
            for process in running:
                self.end(process)
            yield
        finally:
            self._is_stopped = False

    @contextmanager
    def threads(self, count: int) -> Iterator[ThreadPoolExecutor]:
        """For work that runs kubectl. An exception in the block, such as Ctrl-C, ends all of it."""
        with ThreadPoolExecutor(count) as threads:
            try:
                yield threads
            except BaseException:
                with self.stopped():
                    threads.shutdown(cancel_futures=True)
                raise

    def run(self, *arguments: str) -> bytes:
        """Its output. Raises UserError. It has no deadline of ours, since a person may be logging in."""
        pipe, shown = subprocess.PIPE, 0
        process = self.start(*arguments, stdout=pipe, stderr=pipe)
        try:
            while True:
                try:
                    output, errors = process.communicate(timeout=1)
                    break
                except subprocess.TimeoutExpired as waiting:  # what it has written may be a prompt
                    sys.stderr.write((waiting.stderr or b"")[shown:].decode(errors="replace"))
                    sys.stderr.flush()
                    shown = len(waiting.stderr or b"")
        finally:
            self.end(process)
        if process.returncode:
            raise failure(errors)
        return output

    def get(self, *arguments: str) -> list[Object]:
        """The objects that `kubectl get` finds."""
        found = json.loads(self.run("get", "--output=json", *arguments) or '{"items": []}')
        return list(found.get("items", [found]))

    def default_namespace(self) -> str:
        view = self.run("config", "view", "--minify", "--output=jsonpath={..namespace}")
        return view.decode().strip() or "default"
