"""The process that outlives a node and clears up after it: `python -m ...keeper FOLDER COMMAND...`.

COMMAND is the node's PID 1. It ends when its standard input does, which the kernel sees to however the
node's owner dies, and takes every process and mount of the node with it. What remains is the cgroups
and the folder. The keeper inherits a lock on the folder, so a folder that isn't locked is a dead node's.
"""

import contextlib
import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.real.harness import cgroups

PREFIX = "criproxy-node-"
CGROUP_LIST = "cgroups"


def lock(folder):
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def clear(folder):
    listed = map(Path, (folder / CGROUP_LIST).read_text().splitlines())
    cgroups.remove(
        [path for path in listed if path.name == folder.name and path.is_relative_to(cgroups.ROOT)]
    )
    shutil.rmtree(folder)


def sweep():
    """Clear up after nodes whose keeper was killed too."""
    for listing in Path(tempfile.gettempdir()).glob(f"{PREFIX}*/{CGROUP_LIST}"):  # written once locked
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            if listing.parent.lstat().st_uid == os.geteuid():
                stack.callback(os.close, lock(listing.parent))
                clear(listing.parent)


def keep(folder, command):
    with subprocess.Popen(command):
        os.close(sys.stdout.fileno())  # so that the owner sees the end of it if PID 1 fails to start
        sys.stdin.buffer.read()
        # PID 1 can't finish dying before the owner has reaped its children, so don't wait for it first.
        for attempts_left in reversed(range(50)):
            try:
                return clear(folder)
            except OSError:  # a dying process may still be writing there
                if not attempts_left:
                    raise
                time.sleep(0.1)


if __name__ == "__main__":
    keep(Path(sys.argv[1]), sys.argv[2:])
