"""A node made of a folder. Every run of the doctor here is confined to it by --root."""

import json
import os
import subprocess
import sys

import pytest
import yaml
from click.testing import CliRunner

from criproxy import testing
from criproxy.cli.doctor import doctor
from tests import forking

PROXY = "unix:///run/criproxy/criproxy.sock"
RUNTIME = "unix:///run/containerd/containerd.sock"
GOOD = {"containerRuntimeEndpoint": PROXY, "serializeImagePulls": False, "registryPullQPS": 0}


class Findings(list):
    def of(self, check):
        [finding] = [finding for finding in self if finding["check"] == check]
        return finding

    @property
    def trouble(self):
        return {f["check"]: f["severity"] for f in self if f["severity"] in ("warning", "error")}


class FolderNode:
    def __init__(self, root):
        self.root = root
        self.processes = []

    def path(self, name):
        path = self.root / name.removeprefix("unix://").lstrip("/")
        path.parent.mkdir(0o755, parents=True, exist_ok=True)
        return path

    def write(self, name, content):
        self.path(name).write_text(content if isinstance(content, str) else yaml.safe_dump(content))
        return self.path(name)

    def start_kubelet(self, *flags):
        """A process with the kubelet's arguments. Returns the option that names it."""
        command = [sys.executable, "-Sc", "import sys; print(flush=True); sys.stdin.read()", *flags]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd="/")
        self.processes.append(process)
        process.stdout.readline()
        return f"--kubelet-pid={process.pid}"

    def run(self, *options):
        arguments = [f"--root={self.root}", *map(str, options)]
        return CliRunner().invoke(
            doctor, arguments, env={"CRIPROXY_ADMIN_SOCKET": None}, catch_exceptions=False
        )

    def doctor(self, *options):
        result = self.run("-ojson", *options)
        findings = Findings(json.loads(result.stdout))
        assert result.exit_code == any(finding["severity"] == "error" for finding in findings)
        return findings


@pytest.fixture
def node(folder):
    node = FolderNode(folder / "node")
    node.write("/var/lib/kubelet/config.yaml", GOOD)
    yield node
    for process in node.processes:
        process.communicate()


@pytest.fixture
def containerd(node):
    with testing.SimulatedRuntime(node.path(RUNTIME)) as runtime:
        yield runtime


@pytest.fixture
def serve(node, containerd):
    """A real daemon. It spells its paths from outside, so a link makes them true inside as well."""

    def serve(*flags):
        own = node.path(str(node.root))
        if not os.path.islink(own):
            own.symlink_to("/")
        daemon = testing.Daemon(node.path("/run/criproxy"), node.path(RUNTIME), *flags, spawn=forking.spawn)
        daemons.append(daemon)
        return daemon.start()

    daemons = []
    yield serve
    for daemon in daemons:
        daemon.kill()
