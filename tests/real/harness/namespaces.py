"""Private network, mount, PID, cgroup and UTS namespaces, and the ways into them. There is no route out."""

import ctypes
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.real.harness import cgroups, keeper

HERE = Path(__file__).parent
CHECKOUT = HERE.parents[2]
NOT_INHERITED = re.compile(r"(?i).*_proxy|criproxy_.*|containerd_.*|kubeconfig|notify_socket")
JOIN_CGROUPS = 'while read -r cgroup; do echo 0 >"$cgroup/cgroup.procs" || exit; done <"$0"; exec "$@"'


def tail(path, lines=30):
    with open(path, "rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - 2**16))
        return "\n".join(line[:400] for line in file.read().decode(errors="replace").splitlines()[-lines:])


class Process(subprocess.Popen):
    """A program in the node. `pid` is the program's own, as the host sees it."""

    log_path: Path | None = None

    def log(self):
        return self.log_path.read_text(errors="replace")

    def stop(self, signum=signal.SIGTERM, timeout=60):
        self.send_signal(signum)
        return self.wait(timeout)


class Namespaces:
    def __init__(self, hostname, address, path, disk):
        keeper.sweep()
        self.dir = Path(tempfile.mkdtemp(prefix=keeper.PREFIX))
        self.logs = self.dir / "log"
        self.logs.mkdir()
        inherited = {key: value for key, value in os.environ.items() if not NOT_INHERITED.fullmatch(key)}
        self.env = inherited | {"PATH": path}
        self._processes = []
        self._join = ["sh", "-c", JOIN_CGROUPS, str(self.dir / keeper.CGROUP_LIST)]
        self._keeper = self._start_keeper([hostname, address, "disk" if disk else "memory"])
        try:
            if not (announced := self._keeper.stdout.readline()):
                raise RuntimeError(
                    f"the node's namespaces could not be set up:\n{tail(self.logs / 'init.log')}"
                )
        except BaseException:
            self.close()
            raise
        self.pid = int(announced)

    def _start_keeper(self, settings):
        hierarchies = cgroups.own()
        self.cgroups = [parent / self.dir.name for parent in hierarchies.values()]
        lock = keeper.lock(self.dir)
        try:
            (self.dir / keeper.CGROUP_LIST).write_text("".join(f"{folder}\n" for folder in self.cgroups))
            cgroups.create(self.cgroups)
            unshare = ["unshare", "--net", "--mount", "--pid", "--cgroup", "--uts", "--fork", "--kill-child"]
            init = ["sh", HERE / "init.sh", self.dir, *settings, *hierarchies]
            with open(self.logs / "init.log", "wb") as log:
                return subprocess.Popen(
                    [
                        sys.executable,
                        "-Wignore",
                        "-m",
                        keeper.__name__,
                        self.dir,
                        *self._join,
                        *unshare,
                        *init,
                    ],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    cwd=CHECKOUT,
                    env=self.env,
                    pass_fds=[lock],
                    start_new_session=True,  # a signal to the owner's process group must spare it
                )
        finally:
            os.close(lock)

    def close(self):
        self._keeper.stdin.close()
        for process in self._processes:
            process.kill()
            process.wait()
        self._keeper.wait()
        self._keeper.stdout.close()
        if self.dir.exists():
            keeper.clear(self.dir)

    def path(self, inside):
        """How this process reaches a file that the node knows as `inside`."""
        return Path(f"/proc/{self.pid}/root") / str(inside).lstrip("/")

    @property
    def command_prefix(self):
        """Runs a program in the node by exec alone, so its pid holds: it keeps the host's PID namespace."""
        return [*self._join, *self._enter(), "unshare", "--mount-proc", "--propagation=slave"]

    def _enter(self):
        # nsenter's own --wd would leave the program in the host's view of that folder.
        nsenter = ["nsenter", f"--target={self.pid}", "--net", "--mount", "--uts", "--cgroup"]
        return [*nsenter, "env", f"--chdir={os.getcwd()}", f"PATH={self.env['PATH']}"]

    def popen(self, argv, env=None, join_cgroups=True, **options):
        """`subprocess.Popen`, in the node."""
        command = [*(self._join if join_cgroups else []), *self._enter(), *map(str, argv)]
        options = {"stdin": subprocess.DEVNULL, "env": self.env | (env or {}), **options}
        process = self._within("pid", lambda: Process(command, **options))
        self._processes.append(process)
        return process

    def spawn(self, argv, log_path, env=None):
        with open(log_path, "ab") as log:
            process = self.popen(argv, env, stdout=log, stderr=log)
        process.log_path = Path(log_path)
        return process

    def run(self, argv, stdin="", env=None, check=True, timeout=120):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        with self.popen(argv, env, join_cgroups=False, text=True, **pipes) as process:
            try:
                stdout, stderr = process.communicate(stdin, timeout)
            finally:
                process.kill()
        if check and process.returncode:
            raise RuntimeError(
                f"{' '.join(map(str, argv))} exited with {process.returncode}:\n{stdout}{stderr}"
            )
        return subprocess.CompletedProcess(argv, process.returncode, stdout, stderr)

    def socket(self):
        """A TCP socket that belongs to the node's network, for use in this process."""
        return self._within("net", socket.socket)

    def connect(self, port, timeout=60):
        connection = self.socket()
        try:
            connection.settimeout(timeout)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.connect(("127.0.0.1", port))
        except OSError:
            connection.close()
            raise
        return connection

    def _within(self, kind, function):
        """Entering a namespace changes only the calling thread, so a short-lived one does it."""

        def enter_and_call():
            with open(f"/proc/{self.pid}/ns/{kind}") as namespace:
                if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
                    raise OSError(ctypes.get_errno(), f"could not enter the node's {kind} namespace")
            return function()

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(enter_and_call).result()
