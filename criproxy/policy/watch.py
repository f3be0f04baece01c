"""Telling that a folder's policy files have changed, and that their writer has finished."""

import fcntl
import os
import signal
from pathlib import Path

from criproxy.policy.files import MAX_FILES, list_files

#: Looks at a file that stays open for writing, before it is taken as it is.
MAX_LOOKS_AT_OPEN_FILE = 120

Fingerprint = tuple[object, ...]


def fingerprint(path: Path) -> Fingerprint:
    """Links are followed, so it changes when a ConfigMap volume swaps `..data`."""
    try:
        return tuple(_stamp(file) for file in list_files(path)[: MAX_FILES + 1])
    except OSError as error:
        return (error.errno,)


def _stamp(file: Path) -> object:
    try:
        status = file.stat()
    except OSError as error:
        return (file.name, error.errno)
    return (file.name, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def is_being_written(path: Path) -> bool:
    """Whether a process has one of the files open for writing, as `slow-command > file` does."""
    try:
        return any(_has_writer(file) for file in list_files(path)[:MAX_FILES] if file.is_file())
    except OSError:
        return False


def _has_writer(file: Path) -> bool:
    """Linux refuses a read lease on such a file. Where there are no leases, we can't tell."""
    descriptor = os.open(file, os.O_RDONLY | os.O_NONBLOCK)
    try:
        # A writer that arrives during the lease signals us. The default, SIGIO, kills; SIGURG is ignored.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    finally:
        os.close(descriptor)
    return False


class Watch:
    """A change is due when two looks in a row agree on it and no writer is at work."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._seen: Fingerprint | None = None
        self._taken: Fingerprint | None = None
        self._looks_at_open_file = 0

    def look(self) -> bool:
        """Whether a change is due."""
        before, self._seen = self._seen, fingerprint(self._path)
        if self._seen != before or self._seen == self._taken:
            self._looks_at_open_file = 0
            return False
        self._looks_at_open_file += 1
        return self._looks_at_open_file > MAX_LOOKS_AT_OPEN_FILE or not is_being_written(self._path)

    def take(self) -> bool:
        """Call after reading the files: whether they stood still since the last look."""
        if fingerprint(self._path) != self._seen:
            return False
        self._taken = self._seen
        return True
