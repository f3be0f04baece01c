"""The node, as the pod reaches it: its root is mounted, and its systemd runs what has to outlive the pod."""

import os
import shutil
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from criproxy.core.errors import UserError
from criproxy.installer.systemctl import RUNTIME_UNITS
from criproxy.node.root import Root
from criproxy.node.units import quote

#: Set in the chart's pod, to where the node's root is.
ROOT_VARIABLE = "CRIPROXY_HOST_ROOT"
ENVIRONMENT = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "SYSTEMD_IGNORE_CHROOT": "1"}
_JOB = "criproxy-job.service"
_OUTPUT = Path("/run/criproxy-job.out")


class Host:
    def __init__(self, root: Root, folder: Path) -> None:
        self.root = root
        #: One copy of the program in each of its folders. Nothing else is in it.
        self.releases = folder / "criproxy-releases"

    def check(self) -> None:
        if not self.root.locate(RUNTIME_UNITS).is_dir():
            raise UserError("this node doesn't run systemd, so nothing was changed")

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Paths are the node's meanwhile, so nothing can be imported."""
        way_back = os.open("/", os.O_RDONLY)
        try:
            os.chroot(self.root.folder)
            os.chdir("/")
            yield
        finally:
            os.fchdir(way_back)
            os.chroot(".")
            os.close(way_back)

    def copy(self, bundle: Path, name: str) -> None:
        """Whole or not at all, even if the power fails."""
        target = self.root.locate(self.releases / name)
        if target.exists():
            return
        partial = target.with_name(".partial")
        try:
            shutil.rmtree(partial, ignore_errors=True)
            shutil.copytree(bundle, partial, symlinks=True, copy_function=shutil.copy)
            os.sync()
            partial.rename(target)
        except OSError as error:
            cause = error.strerror or "is its disk full?"
            raise UserError(
                f"can't copy criproxy to {self.releases}: {cause}; see the value hostFolder"
            ) from None

    def names(self) -> set[str]:
        return {path.name for path in self.root.locate(self.releases).glob("*")}

    def delete(self, names: set[str]) -> None:
        for name in names:
            shutil.rmtree(self.root.locate(self.releases) / name, ignore_errors=True)
        if not self.names():
            shutil.rmtree(self.root.locate(self.releases), ignore_errors=True)

    def wait_for_job(self) -> None:
        """An earlier pod's may still run."""
        while self._run("systemctl", "show", "--value", "-p", "ActiveState", _JOB).stdout == "activating\n":
            time.sleep(1)

    def run(self, python: Path, arguments: Sequence[str], *, then_delete: Sequence[Path] = ()) -> str:
        """`criproxy` as a unit of the node's, which goes on to its end whatever becomes of us."""
        output = self.root.locate(_OUTPUT)
        properties = ["Type=oneshot", f"StandardOutput=append:{_OUTPUT}", "OOMScoreAdjust=-999"]
        # We may be gone by then: a kubelet that restarts kills a pod that no longer selects its node.
        properties.append("ExecStartPost=/bin/rm -rf " + " ".join(map(quote, (*then_delete, _OUTPUT))))
        options = ["--quiet", "--collect", f"--unit={_JOB}", *(f"--property={each}" for each in properties)]
        try:
            with output.open("w+", errors="replace") as file:
                result = self._run("systemd-run", *options, str(python), "-P", "-m", "criproxy", *arguments)
                said = file.read().strip()
        finally:
            output.unlink(missing_ok=True)
        if result.returncode:
            print(said, flush=True)
            raise UserError(said.rpartition("Error: ")[2][-2000:] or result.stderr.strip())
        return said

    def _run(self, *command: str) -> subprocess.CompletedProcess[str]:
        try:
            with self.entered():
                return subprocess.run(command, env=ENVIRONMENT, capture_output=True, encoding="utf-8")
        except OSError as error:
            raise UserError(f"can't run {command[0]} on the node: {error.strerror}") from None
