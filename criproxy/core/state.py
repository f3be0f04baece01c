"""The state folder: small versioned JSON documents, written atomically, off the event loop.

Trouble with the folder is reported and never raised, because the node must run without it. A file that
can't be understood is moved aside, not overwritten. What can't be written is tried again until it is.
"""

import errno
import fcntl
import json
import os
import stat
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from criproxy.core.errors import UserError

T = TypeVar("T")
CLOSE_SECONDS = 2.0
#: The writer rests this many times as long as its last encoding took. A large document that changes with
#: every call would otherwise cost the square of its size.
REST_FACTOR = 30
MAX_REST_SECONDS = 0.25
RETRY_SECONDS = 1.0


class UnreadableState(Exception):
    pass


def read_document(path: Path, version: int, decode: Callable[[Any], T]) -> T | None:
    """The decoded content, or None if there is no file. Changes nothing on disk."""
    try:
        envelope = json.loads(path.read_bytes())
        if envelope["version"] != version:
            raise UnreadableState(f"it has format version {envelope['version']!r}, and we read {version}")
        return decode(envelope["data"])
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise UnreadableState(f"it is damaged ({type(error).__name__}: {error})") from error


def read_start(path: Path, most_bytes: int) -> bytes:
    """One byte more than `most_bytes` shows that it is too large. Raises OSError, also for a pipe."""
    if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for a writer
        raise OSError(errno.EINVAL, "Not a regular file")
    with path.open("rb") as file:
        return file.read(most_bytes + 1)


def write_atomically(path: Path, data: bytes, mode: int = 0o600) -> None:
    temporary = path.with_name(f".{path.name}.new")
    try:
        with open(temporary, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            os.fchmod(file.fileno(), mode)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError:
        with suppress(OSError):
            temporary.unlink()
        raise


class StateFolder:
    def __init__(self, path: Path, report: Callable[[str], None]) -> None:
        """`report` hears of each new problem, possibly on another thread."""
        self.path = path
        self._report = report
        self._problems: dict[str, str] = {}
        self._lock_fd: int | None = None
        self._writer = ThreadPoolExecutor(1, "state")
        self._mutex = threading.Lock()
        self._unwritten: dict[str, tuple[object, Future[None]]] = {}
        self._rest_until = 0.0
        #: The newest text of each document whose write failed. Only the writer's thread uses these two.
        self._failed: dict[str, bytes] = {}
        self._retry_timer: threading.Timer | None = None

    @property
    def problems(self) -> list[str]:
        return list(self._problems.values())

    def lock(self) -> None:
        """Make the folder and own it until `close`. Only a second daemon is an error."""
        try:
            self._own()
        except BlockingIOError:
            raise UserError(
                f"another criproxy owns the state folder {self.path}; stop it, or choose another --state-dir"
            ) from None
        except OSError as error:
            self._trouble("", f"can't use the state folder {self.path}: {error.strerror}")

    def load(self, name: str, version: int, decode: Callable[[Any], T]) -> T | None:
        """Read a document at start-up. `decode` raises ValueError or the like if the shape is wrong."""
        path = self.path / f"{name}.json"
        try:
            return read_document(path, version, decode)
        except UnreadableState as error:
            aside = path.with_suffix(".unreadable")
            with suppress(OSError):
                path.replace(aside)
            self._trouble(name, f"{path} was set aside as {aside.name}: {error}")
            return None

    def save(self, name: str, version: int, data: object) -> Future[None]:
        """Write soon; of several waiting writes only the newest happens. The future never fails.

        `data` is encoded later and on another thread, so it must not change.
        """
        with self._mutex:
            waiting = self._unwritten.get(name)
            written = waiting[1] if waiting else self._writer.submit(self._write, name)
            self._unwritten[name] = ({"version": version, "data": data}, written)
        # Each caller gets a future of its own, so that giving up on it can't cancel the write.
        done: Future[None] = Future()
        done.set_running_or_notify_cancel()
        written.add_done_callback(lambda _: done.set_result(None))
        return done

    def note(self, name: str, problem: str | None) -> None:
        """For a file that a feature writes by itself: what is wrong with it, or None once nothing is."""
        if problem is None:
            self._problems.pop(name, None)
        else:
            self._trouble(name, problem)

    def close(self) -> None:
        wait([self._writer.submit(self._finish)], CLOSE_SECONDS)
        self._release()

    def _own(self) -> None:
        """Also before each write, since the folder may have been repaired or removed since the start."""
        if self._lock_fd is not None and self.path.is_dir():
            return
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        # Locking the folder itself needs no write, so it holds on a full or read-only disk.
        fd = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            os.close(fd)
            raise
        self._release()
        self._lock_fd = fd
        self._problems.pop("", None)

    def _release(self) -> None:
        if self._lock_fd is not None:
            os.close(self._lock_fd)
            self._lock_fd = None

    def _write(self, name: str) -> None:
        time.sleep(max(self._rest_until - time.monotonic(), 0))
        with self._mutex:
            envelope, _ = self._unwritten.pop(name)
        try:
            began = time.thread_time()
            text = json.dumps(envelope).encode()
            rest_seconds = min(REST_FACTOR * (time.thread_time() - began), MAX_REST_SECONDS)
            self._rest_until = time.monotonic() + rest_seconds
        except (TypeError, ValueError) as error:
            self._failed.pop(name, None)
            self._trouble(name, f"can't write {self.path / name}.json: {type(error).__name__}")
        else:
            self._store(name, text)

    def _store(self, name: str, text: bytes) -> None:
        path = self.path / f"{name}.json"
        try:
            self._own()
            write_atomically(path, text)
        except OSError as error:
            self._failed[name] = text
            self._trouble(name, f"can't write {path}: {error.strerror}")
            if self._retry_timer is None:
                self._retry_timer = threading.Timer(RETRY_SECONDS, self._writer.submit, [self._retry])
                self._retry_timer.daemon = True
                self._retry_timer.start()
        else:
            self._failed.pop(name, None)
            self._problems.pop(name, None)

    def _retry(self) -> None:
        self._cancel_retry()
        for name, text in list(self._failed.items()):
            self._store(name, text)

    def _finish(self) -> None:
        """One last try. The folder may be another daemon's after it."""
        self._retry()
        self._cancel_retry()
        self._failed.clear()

    def _cancel_retry(self) -> None:
        if self._retry_timer is not None:
            self._retry_timer.cancel()
            self._retry_timer = None

    def _trouble(self, name: str, problem: str) -> None:
        if self._problems.get(name) != problem:
            self._problems[name] = problem
            self._report(problem)
