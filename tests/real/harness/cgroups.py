"""A node's cgroups: one in each v1 hierarchy, below the caller's, so the caller's limits still apply."""

import contextlib
import os
import signal
import time
from pathlib import Path

ROOT = Path("/sys/fs/cgroup")
CPU_SHARES = 4096  # a node is several busy programs; at the default it would weigh as one
REMOVAL_SECONDS = 120


def own():
    """This process's cgroup folders, by their hierarchy's mount option (`cpu,cpuacct`, `name=systemd`)."""
    folders = {}
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, option, path = line.split(":", 2)
        folder = ROOT / option.removeprefix("name=") / path.lstrip("/")
        if option and folder.is_dir():
            folders[option] = folder
    return folders


def usable():
    folders = own()
    return "memory" in folders and all(os.access(folder, os.W_OK) for folder in folders.values())


def create(folders):
    for folder in folders:
        folder.mkdir()
        for setting in ("cpuset.cpus", "cpuset.mems"):  # empty in a new cgroup, which then admits nobody
            if (folder / setting).exists():
                (folder / setting).write_text((folder.parent / setting).read_text())
        if (folder / "cpu.shares").exists():
            (folder / "cpu.shares").write_text(str(CPU_SHARES))


def kill_members(folder):
    for pid in map(int, (folder / "cgroup.procs").read_text().split()):
        if pid > 0:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


def remove(folders):
    """Remove these cgroups, with everything below and in them."""
    deadline = time.monotonic() + REMOVAL_SECONDS
    while left := [folder for folder in folders if folder.exists()]:
        if time.monotonic() > deadline:
            raise TimeoutError(f"cgroups still in use: {', '.join(map(str, left))}")
        for folder in left:
            for path, _, _ in os.walk(folder, topdown=False):
                with contextlib.suppress(OSError):  # busy until its last process is gone
                    kill_members(Path(path))
                    os.rmdir(path)
        time.sleep(0.02)
