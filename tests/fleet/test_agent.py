"""The pod's decisions, on a folder for a node and a stand-in API server. tests/vm has the rest."""

import contextlib
from pathlib import Path

import pytest

from criproxy.fleet import agent as module
from criproxy.fleet.agent import Agent, Order
from criproxy.fleet.host import Host
from criproxy.installer.setup import Choices
from criproxy.kube.events import Target
from tests.installer.conftest import bare, machine
from tests.kube.apiserver import write_kubeconfig
from tests.kube.conftest import server

__all__ = ["bare", "machine", "server"]


class FolderHost(Host):
    """It notes what systemd would be asked to run."""

    def __init__(self, root):
        super().__init__(root, Path("/opt"))
        self.jobs = []

    def entered(self):
        return contextlib.nullcontext()

    def wait_for_job(self):
        pass

    def run(self, python, arguments, then_delete=()):
        self.jobs.append(arguments[0])
        return ""


@pytest.fixture
def stopped_pod(machine, server, folder, monkeypatch):
    """`stopped_pod(answer for the DaemonSet)` runs a pod that has been told to stop, and returns its jobs."""
    monkeypatch.setattr(module, "ASKING_SECONDS", 0)
    machine.write(
        "/etc/default/kubelet",
        f"KUBELET_EXTRA_ARGS=--kubeconfig={write_kubeconfig(folder / 'k', server.url)}",
    )
    machine.path("/run/systemd/system").mkdir(parents=True)
    (bundle := folder / "bundle").mkdir()
    (bundle / "BUILD").write_text("b1\n")
    server.put("nodes", {"metadata": {"name": "n1", "labels": {"pool": "gpu"}}})
    order = Order(
        pod=Target("Pod", "ops", "p", "uid"),
        daemon_set="criproxy",
        node_name="n1",
        choices=Choices(),
        verify_seconds=1,
        spread_seconds=120,
    )

    def run(answer, python="/opt/criproxy-releases/b1/bin/python"):
        if python:
            machine.write(python)
            machine.installer(python).install(Choices())
        server.answer = lambda request: answer if "daemonsets" in request.path else None
        running = Agent(order, host := FolderHost(machine.root), bundle, machine.said.append)
        running.stop.set()
        running.run()
        return host.jobs

    return run


def daemon_set(selector=None, nodes=1, **metadata):
    spec = {"template": {"spec": {"nodeSelector": selector or {}}}}
    return 200, {"metadata": metadata, "spec": spec, "status": {"desiredNumberScheduled": nodes}}


@pytest.mark.parametrize(
    ("answer", "is_removed"),
    [
        (daemon_set({"pool": "gpu"}), False),
        (daemon_set({"pool": "web"}), True),
        (daemon_set(deletionTimestamp="2026-01-01T00:00:00Z"), True),
        ((404, {}), True),
        ((403, {}), True),
        ((401, {}), False),
        ((500, {}), False),
    ],
)
def test_only_a_node_that_is_surely_unwanted_is_restored(stopped_pod, answer, is_removed):
    assert stopped_pod(answer) == (["uninstall"] if is_removed else [])


def test_an_installation_by_hand_is_not_removed(stopped_pod):
    assert "uninstall" not in stopped_pod((404, {}), python="/opt/criproxy/blue/bin/python")


@pytest.mark.parametrize(("nodes", "seconds"), [(1, 0), (3, 4), (300, 120), (0, 120)])
def test_a_first_install_is_spread_by_the_fleets_size(stopped_pod, machine, monkeypatch, nodes, seconds):
    monkeypatch.setattr(module.random, "uniform", max)
    assert stopped_pod(daemon_set(nodes=nodes), python=None) == []
    assert f"Installing in {seconds} s." in machine.said


def test_a_node_without_systemd_is_left_alone_and_the_pod_says_so(stopped_pod, machine, server):
    machine.path("/run/systemd/system").rmdir()
    before = machine.snapshot()
    assert (stopped_pod(daemon_set(), python=None), machine.snapshot()) == ([], before)
    (event,) = server.writes("/events")
    assert (event.body["involvedObject"]["uid"], "doesn't run systemd" in event.body["message"]) == (
        "uid",
        True,
    )
