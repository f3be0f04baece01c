"""A machine with a release's units and state, under a real system manager."""

import json
import os
import shlex
import shutil
import sys

import pytest

from criproxy.client import Client
from criproxy.testing import FakeKubelet, SimulatedRuntime
from tests.real.systemd import machine, why_no_systemd
from tests.released.record import PYTHON, restore
from tests.released.test_releases import RELEASES


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_its_units_run_this_version_and_then_upgrade_and_uninstall(release):
    if reason := why_no_systemd():
        pytest.skip(reason)
    files = json.loads((release / "installed.json").read_text())["plain"]["after"]
    without_cluster = shutil.ignore_patterns("node.json")  # this node has no kubeconfig
    with machine() as systemd, SimulatedRuntime(systemd.dir / "runtime.sock") as runtime:
        restore(systemd.path("/"), files)
        shutil.copytree(release / "state", systemd.path("/var/lib/criproxy"), ignore=without_cluster)
        systemd.write("/etc/criproxy/policies.d/policy.yaml", "")
        systemd.run("mkdir", "-p", "/run/containerd")
        systemd.run("ln", "-s", runtime.endpoint.removeprefix("unix://"), "/run/containerd/containerd.sock")
        # As after `pip install --upgrade` in the release's environment.
        systemd.write(PYTHON, f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
        systemd.path(PYTHON).chmod(0o755)
        systemd.systemctl("daemon-reload")
        systemd.systemctl("start", "criproxy")
        first = systemd.wait_for_proxy()

        assert "Warning" not in systemd.criproxy("upgrade").stdout
        systemd.wait_for_proxy(after_pid=first)
        assert PYTHON not in systemd.show("ExecStart")
        with FakeKubelet(systemd.listen) as kubelet, Client(systemd.admin_socket) as client:
            kubelet.run_pod("web")
            assert client.calls("RunPodSandbox")

        systemd.criproxy("uninstall")
        assert [name for name in files if os.path.lexists(systemd.path(name))] == []
        assert systemd.show("LoadState") == "not-found"
