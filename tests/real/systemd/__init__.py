"""A private, real systemd inside a node's namespaces, so that the shipped units run with their sandbox."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import threading
import time
import venv
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from criproxy.core.endpoints import DEFAULT_ADMIN_SOCKET, DEFAULT_LISTEN, grpc_target
from criproxy.cri.methods import METHODS
from criproxy.relay.options import CHANNEL_OPTIONS
from criproxy.service.bypass import BYPASS_SOCKET, is_bypassed
from tests.real.harness import cgroups
from tests.real.harness.namespaces import Namespaces
from tests.waiting import wait_for

MANAGER = "/lib/systemd/systemd"
UNITS = "/etc/systemd/system"


def why_no_systemd():
    if os.geteuid() != 0:
        return "a private systemd needs root"
    if not cgroups.usable() or "name=systemd" not in cgroups.own():
        return "a private systemd needs writable cgroup v1 hierarchies, name=systemd among them"
    if not all(map(shutil.which, (MANAGER, f"{MANAGER}-socket-proxyd", "systemctl", "unshare", "nsenter"))):
        return "a private systemd needs the packages systemd and util-linux"
    return None


class Installation:
    """Another Python environment with this criproxy in it, which a test may break."""

    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.python = folder / "bin" / "python"
        (self.packages,) = folder.glob("lib/*/site-packages")
        self.repair()

    def repair(self):
        self.run_first("")

    def run_first(self, code):
        """One line of Python that each start runs before anything else."""
        ours = f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})"
        (self.packages / "ours.pth").write_text(f"{ours}\n{code and f'import os, sys; {code}'}\n")

    def lose_packages(self):
        (self.packages / "ours.pth").unlink()


class Systemd:
    """It ends with the namespaces that it runs in."""

    def __init__(self, namespaces):
        self._namespaces = namespaces
        self.dir = namespaces.dir
        unshare = ["unshare", "--pid", "--mount", "--ipc", "--propagation=slave", "--fork", "--kill-child"]
        command = [*unshare, "sh", Path(__file__).with_name("boot.sh")]
        self._process = namespaces.spawn(command, namespaces.logs / "systemd.log")
        wait_for(self._answers, "systemd to boot")
        assert self.run("findmnt", "--types=cgroup2", check=False).stdout == ""
        self.listen = namespaces.path(DEFAULT_LISTEN)
        self.admin_socket = namespaces.path(DEFAULT_ADMIN_SOCKET)

    def _answers(self):
        assert self._process.poll() is None, self._process.log()
        children = Path(f"/proc/{self._process.pid}/task/{self._process.pid}/children").read_text().split()
        if not (children and self._namespaces.path("/run/systemd/private").exists()):
            return False
        self._pid = int(children[0])
        return self.run("systemctl", "is-active", "multi-user.target", check=False).returncode == 0

    def path(self, inside):
        return Path(f"/proc/{self._pid}/root") / str(inside).lstrip("/")

    def write(self, inside, text):
        self.path(inside).parent.mkdir(parents=True, exist_ok=True)
        self.path(inside).write_text(text)

    def run(self, *command, check=True):
        enter = [
            "nsenter",
            f"--target={self._pid}",
            "--mount",
            "--pid",
            "--net",
            "--ipc",
            "--uts",
            "--cgroup",
        ]
        result = subprocess.run(
            [*enter, *map(str, command)],
            capture_output=True,
            text=True,
            timeout=300,
            env=self._namespaces.env,
        )
        assert not (check and result.returncode), f"{command}: {result.stdout}{result.stderr}"
        return result

    def criproxy(self, *arguments, python=sys.executable, check=True):
        return self.run(python, "-m", "criproxy", *arguments, check=check)

    def systemctl(self, *arguments):
        return self.run("systemctl", *arguments).stdout.strip()

    def show(self, name, unit="criproxy"):
        return self.systemctl("show", "--value", f"--property={name}", unit)

    def main_pid(self, unit="criproxy"):
        return int(self.show("MainPID", unit))

    def signal(self, number, unit="criproxy"):
        self.systemctl("kill", "--kill-who=main", f"--signal={number:d}", unit)

    def journal(self, *arguments):
        return self.run("journalctl", "--no-pager", "--output=short-precise", *arguments).stdout

    def is_bypassed(self):
        return is_bypassed(self.listen, self._namespaces.path(BYPASS_SOCKET))

    def is_proxied(self):
        """By the daemon's lock, since the socket is live whether or not anybody serves it."""
        folder = self.listen.parent.stat()
        name = f"{os.major(folder.st_dev):02x}:{os.minor(folder.st_dev):02x}:{folder.st_ino}"
        locks = [line.split() for line in Path("/proc/locks").read_text().splitlines()]
        return any({"READ", name} <= set(lock) for lock in locks) and not self.is_bypassed()

    def wait_for_proxy(self, after_pid=0):
        """Until a daemon other than `after_pid` serves, and systemd knows it. Returns its pid."""

        def serving():
            if (pid := self.main_pid()) not in (0, after_pid) and self.show("SubState") == "running":
                return self.is_proxied() and pid

        return wait_for(serving, "criproxy to serve", 120)

    def crash(self):
        pid = self.main_pid()
        self.signal(signal.SIGKILL)
        return pid


@dataclass
class Calls:
    count: int = 0
    failures: list = field(default_factory=list)
    longest_seconds: float = 0.0


@contextlib.contextmanager
def steady_caller(listen):
    """Calls all the time on one channel, and never retries: gRPC's own retries are off too."""
    calls, is_over = Calls(), threading.Event()

    def run(version):
        while not is_over.wait(0.005):
            began = time.monotonic()
            try:
                version(b"", timeout=120)
            except grpc.RpcError as error:
                calls.failures.append(error.details())
            calls.count += 1
            calls.longest_seconds = max(calls.longest_seconds, time.monotonic() - began)

    with grpc.insecure_channel(grpc_target(listen), CHANNEL_OPTIONS) as channel:
        thread = threading.Thread(target=run, args=[channel.unary_unary(METHODS["Version"].path)])
        thread.start()
        try:
            wait_for(lambda: calls.count)
            yield calls
            before = calls.count
            wait_for(lambda: calls.count > before + 1)
        finally:
            is_over.set()
            thread.join()


@contextlib.contextmanager
def machine():
    """A systemd with no node around it."""
    with contextlib.closing(
        Namespaces("machine", "10.213.0.1", os.environ["PATH"], disk=False)
    ) as namespaces:
        yield Systemd(namespaces)
