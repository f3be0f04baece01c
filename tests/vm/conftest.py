"""A file's tests share one machine, and each goes on from where the last left it."""

from operator import itemgetter
from pathlib import Path

import pytest

from tests.real.conftest import pytest_runtest_makereport
from tests.vm.machine import SECONDS, Machine, why_no_machine
from tests.waiting import wait_for

__all__ = ["pytest_runtest_makereport"]

DIST = Path(__file__).parents[2] / "dist"


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.timeout(3 * SECONDS))


@pytest.fixture(scope="module")
def machine():
    if reason := why_no_machine() or (not (DIST / "criproxy-image.tar").exists() and "run `make image`"):
        pytest.skip(reason)
    with Machine() as machine:
        assert machine.sh("ls /usr/bin/python* /sys/fs/cgroup/cgroup.controllers", check=False).split() == [
            "/sys/fs/cgroup/cgroup.controllers"
        ]
        machine.create_pod("throughout")
        machine.wait_ready("throughout", timeout=SECONDS)
        machine.stock_files, machine.stock_command = machine.files(), machine.kubelet_command()
        yield machine


@pytest.fixture(autouse=True)
def _one_pod_never_restarts(machine, request):
    """But with the machine."""
    identity = itemgetter("containerID", "restartCount")
    before = identity(machine.container_status("throughout"))
    yield
    if "reboot" in request.node.name:
        wait_for(lambda: identity(machine.container_status("throughout")) != before, "the pod", SECONDS)
        machine.wait_ready("throughout", timeout=SECONDS)
    else:
        assert identity(machine.container_status("throughout")) == before
        assert machine.sh(f"ctr -n k8s.io tasks list | grep {before[0].rpartition('/')[2]}").endswith(
            "RUNNING"
        )
