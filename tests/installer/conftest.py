import os
import stat
from pathlib import Path

import pytest

from criproxy.installer.procedures import Installer
from criproxy.installer.setup import Choices
from criproxy.node.launch import Launch
from criproxy.node.root import Root
from criproxy.node.units import environment, expand_command, in_force, read_service

DROP_IN = Launch().drop_in
PROXY = "unix:///run/criproxy/criproxy.sock"
ENDPOINTS = [f"--container-runtime-endpoint={PROXY}", f"--image-service-endpoint={PROXY}"]
OUR_FLAGS = [*ENDPOINTS, "--serialize-image-pulls=false", "--registry-qps=0"]


class Machine:
    """A machine's files in a folder."""

    def __init__(self, folder):
        self.folder = folder
        self.root = Root(folder)
        self.said = []

    def path(self, inside):
        return self.folder / str(inside).lstrip("/")

    def write(self, inside, text=""):
        self.path(inside).parent.mkdir(parents=True, exist_ok=True)
        self.path(inside).write_text(text)
        return self.path(inside)

    def read(self, inside):
        return self.path(inside).read_text()

    def installer(self, python="/opt/criproxy/bin/python", dry_run=False):
        self.said.clear()
        return Installer(self.root, dry_run, self.said.append, Path(python))

    def install(self, **choices):
        self.installer().install(Choices(**choices))

    def command(self, unit):
        lines = read_service(self.root, f"{unit}.service", {})
        (start,) = in_force(lines, "ExecStart")
        return expand_command(self.root, lines, start.value)

    def start_kubelet(self):
        """What systemd would run, after our step before it."""
        self.installer().follow_kubelet()
        return self.command("kubelet")

    def setting(self, name):
        """One of the daemon's, or None."""
        words, lines = self.command("criproxy"), read_service(self.root, "criproxy.service", {})
        variable = "CRIPROXY_" + name.upper().replace("-", "_")
        return (
            words[words.index(f"--{name}") + 1]
            if f"--{name}" in words
            else environment(self.root, lines).get(variable)
        )

    def snapshot(self):
        def content(path):
            return os.readlink(path) if path.is_symlink() else path.is_dir() or path.read_bytes()

        return {path: (content(path), stat.S_IMODE(path.lstat().st_mode)) for path in self.folder.rglob("*")}


@pytest.fixture
def bare(tmp_path):
    return Machine(tmp_path)


@pytest.fixture
def machine(bare):
    """With a kubelet as kubeadm's packages set it up."""
    bare.write("/usr/lib/systemd/system/kubelet.service", "[Service]\nExecStart=/usr/bin/kubelet\n")
    bare.write(
        "/usr/lib/systemd/system/kubelet.service.d/10-kubeadm.conf",
        '[Service]\nEnvironment="CONFIG=--config=/var/lib/kubelet/config.yaml"\n'
        "EnvironmentFile=-/etc/default/kubelet\n"
        "ExecStart=\nExecStart=/usr/bin/kubelet $CONFIG $KUBELET_EXTRA_ARGS\n",
    )
    bare.write("/var/lib/kubelet/config.yaml", "kind: KubeletConfiguration\n")
    bare.write("/run/containerd/containerd.sock")
    return bare
