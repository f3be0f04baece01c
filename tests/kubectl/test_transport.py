"""Reaching the nodes' daemons through kubectl."""

import os
import signal
import subprocess
import sys

import pytest

from criproxy.client import AdminError
from criproxy.kubectl import client as client_module
from criproxy.kubectl.client import NodeClient
from criproxy.kubectl.fanout import ask, ask_open, connected
from criproxy.kubectl.selection import Selection
from tests.waiting import wait_for

FAULT = """{apiVersion: criproxy/v1, kind: Fault, metadata: {name: f},
  spec: {match: {methods: [Version]}, error: {}}}"""
OLD = "Usage: criproxy [OPTIONS]\nTry 'criproxy -h' for help.\n\nError: No such command 'dial-stdio'.\n"
HOLDER = f"""
import time
from criproxy.kubectl.fanout import connected
from criproxy.kubectl.selection import Selection
with connected(Selection().nodes()) as clients, clients.values["a"].faults.lease({FAULT!r}):
    time.sleep(600)
"""


def test_each_node_answers_for_itself(add_node):
    pids = {name: add_node(name).pid for name in "ab"}
    assert ask(Selection().nodes(), lambda client: client.status().pid).values == pids
    with connected(Selection().nodes()) as clients:
        assert ask_open(clients.values.values(), lambda client: client.status().pid).values == pids
        refused = ask_open(clients.values.values(), lambda client: client.starts.explain("web"))
    assert [error.code for error in refused.failures.values()] == ["NotFound"] * 2


def test_nodes_that_fail_are_named_and_the_others_answer(cluster, add_node):
    add_node("good")
    cluster.add_node("down", conditions=[{"type": "Ready", "status": "Unknown"}])
    cluster.add_node("cut", error="Error from server: error dialing backend: no route to host\x1b[2J")
    cluster.add_node("dead")
    cluster.add_node("old-1", error=OLD)
    cluster.add_node("old-2", error=OLD)
    terms = {"nodeSelectorTerms": [{"matchFields": [{"values": ["new"]}]}]}
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}}
    cluster.add_node("new").update(spec={"hostPID": True, "affinity": affinity}, status={"phase": "Pending"})
    left = {"type": "criproxy/Serving", "status": "False", "reason": "Unsupported", "message": "it is Talos"}
    cluster.add_node("talos", conditions=[left])
    cluster.add("Node", "windows")
    result = cluster.run("status", code=1)
    assert "good" in result.stdout
    for text in (
        "criproxy has no pod on windows.",
        "7 of 8 nodes failed",
        "down: it is down",
        "cut: error dialing backend: no route to host\\x1b[2J",
        "dead: criproxy doesn't answer at",
        "old-1, old-2: its criproxy is older than 0.3.0",
        "new: its criproxy pod is Pending",
        "talos: Unsupported: it is Talos",
    ):
        assert text in result.stderr
    assert cluster.asked() == ["cut", "dead", "good", "old-1", "old-2"]
    errors = cluster.run("status", "--node=windows", "--node=typo", code=1).stderr
    assert "windows: it has no criproxy pod" in errors
    assert "typo: there is no such node" in errors


def test_a_slow_node_is_given_up(cluster):
    cluster.add_node("slow", delay_seconds=600)
    assert "slow: it didn't answer in 1s" in cluster.run("status", "--request-timeout=1s", code=1).stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_leaves_no_kubectl(cluster, number):
    cluster.add_node("slow", delay_seconds=600)
    with cluster.start("status", "--request-timeout=10m") as plugin:
        wait_for(cluster.asked)
        plugin.send_signal(number)
        assert "Traceback" not in plugin.communicate(timeout=60)[1]
    assert plugin.returncode
    assert cluster.running() == []


def test_a_killed_caller_ends_its_lease(cluster, add_node):
    daemon = add_node("a", "--enable-faults")
    with subprocess.Popen([sys.executable, "-c", HOLDER]) as holder:
        try:
            wait_for(daemon.client.faults.list)
        finally:
            holder.kill()
    wait_for(lambda: not daemon.client.faults.list() and not cluster.running())


def test_a_caller_that_falls_silent_ends_its_lease(add_node, monkeypatch):
    daemon = add_node("a", "--enable-faults")
    monkeypatch.setattr(client_module, "HEARTBEAT_SECONDS", 0.3)
    monkeypatch.setattr(NodeClient, "_beat", lambda self: None)
    with NodeClient(*Selection().nodes()) as client, client.faults.lease(FAULT):
        wait_for(lambda: not daemon.client.faults.list())
        with pytest.raises(AdminError, match="the connection was cut"), client.explained():
            client.status()
        assert client._process.poll() is not None


def test_a_node_that_falls_silent_ends_its_streams(cluster, add_node, monkeypatch):
    add_node("a")
    monkeypatch.setattr(client_module, "HEARTBEAT_SECONDS", 0.3)
    with NodeClient(*Selection().nodes()) as client:
        client.connection.timeout_seconds = 1
        next(frames := client.pulls.watch())
        os.kill(*cluster.running(), signal.SIGSTOP)
        with pytest.raises(AdminError), client.explained():
            list(frames)


def test_a_tenants_pod_with_our_label_is_not_asked(cluster, add_node):
    add_node("a")
    cluster.add_pod("criproxy-z", "a", "tenant", {"app.kubernetes.io/name": "criproxy"})
    cluster.run("status")
    assert cluster.asked() == ["a"]


def test_every_kubectl_is_told_which_cluster_to_ask_and_as_whom(cluster, add_node):
    add_node("a")
    cluster.run("--context=prod", "status", "--kubeconfig=/my/config", "--as", "web", "--as-group=shop")
    login = {"context": "prod", "kubeconfig": "/my/config", "as": "web", "as-group": "shop"}
    assert {line["verb"] for line in cluster.log()} >= {"get", "exec"}
    assert all(login.items() <= line["flags"].items() for line in cluster.log())


def test_rights_in_the_charts_namespace_are_enough(cluster, add_node):
    add_node("a")
    cluster.settings["only_namespace"] = "kube-system"
    cluster.save()
    assert [each["node"] for each in cluster.json("status")] == ["a"]


def test_a_prompt_to_log_in_is_shown_while_kubectl_waits(cluster):
    cluster.add_node("a", findings=[])
    cluster.settings["must_log_in"] = True
    cluster.save()
    with cluster.start("doctor") as plugin:
        try:
            assert plugin.stderr.readline() == "Open the login page\n"
        finally:
            cluster.settings["must_log_in"] = False
            cluster.save()
        plugin.communicate(timeout=60)
    assert plugin.returncode == 0
