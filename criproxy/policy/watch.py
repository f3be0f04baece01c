"""Telling that a folder's policy files have changed, and that their writer has finished."""

import fcntl
import os
import signal
from pathlib import Path
from typing import NamedTuple

from criproxy.policy.files import MAX_FILES, list_files

#: For how many looks a change must stand still before it is due.
STILL_LOOKS = 1
#: A file that has gone or is empty is often about to be written again.
STILL_LOOKS_AFTER_LOSS = 4
STILL_LOOKS_WHILE_OPEN = 120


class _Stamp(NamedTuple):
    errno: int | None = None
    inode: int = 0
    size: int = 0
    changed_ns: int = 0


def _stamps(path: Path) -> dict[str, _Stamp]:
    """Links are followed, so the stamps change when a ConfigMap volume swaps `..data`."""
    try:
        return {file.name: _stamp(file) for file in list_files(path)[: MAX_FILES + 1]}
    except OSError as error:
        return {"": _Stamp(error.errno)}


def _stamp(file: Path) -> _Stamp:
    try:
        status = file.stat()
    except OSError as error:
        return _Stamp(error.errno)
    return _Stamp(None, status.st_ino, status.st_size, status.st_ctime_ns)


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
    """The first change that is due is the files as they are, since they may have changed before it began."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._seen: dict[str, _Stamp] | None = None
        self._taken: dict[str, _Stamp] | None = None
        self._still_looks = 0

    def look(self) -> bool:
        """Whether a change is due. It stays due until it is taken."""
        before, self._seen = self._seen, _stamps(self._path)
        if self._seen != before or self._seen == self._taken:
            self._still_looks = 0
            return False
        self._still_looks += 1
        lost = (self._taken or {}).keys() - self._seen.keys() or any(not s.size for s in self._seen.values())
        if self._still_looks < (STILL_LOOKS_AFTER_LOSS if lost else STILL_LOOKS):
            return False
        return self._still_looks >= STILL_LOOKS_WHILE_OPEN or not is_being_written(self._path)

    def stood_still(self) -> bool:
        """Whether what was read since the last look is one state of the files."""
        return _stamps(self._path) == self._seen

    def take(self) -> None:
        self._taken = self._seen
