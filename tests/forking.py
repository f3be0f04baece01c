"""Starts `python -m criproxy` as a fork of a process that has its libraries loaded, in a tenth of the time.

It is still a process of its own. The tests of packaging, of the demo and on a real node start it from cold.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

COMMAND = [sys.executable, "-m", "criproxy"]
_PYTHONPATH = os.environ.get("PYTHONPATH")
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.preloaded"])


def _main(arguments, environment, folder, files):
    from criproxy.cli.main import main

    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    for fd, path in enumerate(files):
        with open(path, "ab" if fd else "rb") as file:
            os.dup2(file.fileno(), fd)
    sys.stdin = open(0)  # noqa: SIM115
    sys.argv = ["criproxy", *arguments]
    main()


class Fork:
    """What `Daemon` needs of a `Popen`. `files` are the paths of standard input, output and error."""

    def __init__(self, command, environment, files, cwd=None):
        arguments = command[len(COMMAND) :], dict(environment), cwd or os.getcwd(), files
        self._process = _context.Process(target=_main, args=arguments, daemon=True)
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(COMMAND, timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)


def _can_fork(command):
    return command[: len(COMMAND)] == COMMAND and os.environ.get("PYTHONPATH") == _PYTHONPATH


def spawn(command, log):
    """For `Daemon(spawn=...)`."""
    environment = {key: value for key, value in os.environ.items() if not key.startswith("CRIPROXY_")}
    with log.open("ab") as output:
        if _can_fork(command):
            return Fork(command, environment, (os.devnull, log, log))
        return subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment
        )


def run(command, timeout, **options):
    """Like `subprocess.run`, with the output captured as text."""
    if not _can_fork(command) or options.keys() - {"input", "cwd"}:
        return subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    with tempfile.TemporaryDirectory() as folder:
        files = given, out, errors = [Path(folder, name) for name in ("in", "out", "errors")]
        given.write_text(options.get("input") or "")
        process = Fork(command, os.environ, files, options.get("cwd"))
        try:
            return subprocess.CompletedProcess(
                command, process.wait(timeout), out.read_text(), errors.read_text()
            )
        finally:
            process.send_signal(9)
