"""The guide's tests, run from outside a cluster of real nodes with `pytest --criproxy-cluster`."""

import sys

import pytest

from tests.features.faults.documents import document, text
from tests.features.faults.test_docs import blocks
from tests.real.harness import BUSYBOX
from tests.waiting import wait_for

PYTEST = (sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--criproxy-cluster")
KILLED = """
import time

def test_killed(criproxy):
    with criproxy.fault("PullImage", labels={"app": "web"}, force_pull=True, hold=True):
        time.sleep(600)
"""


@pytest.fixture(scope="module")
def cluster(make_cluster):
    with make_cluster(proxy_flags=["--enable-faults"]) as cluster:
        cluster.start_agents()  # which brings the image of all these pods to each node
        yield cluster


def pytest_on(cluster, code):
    (path := cluster.dir / "test_theirs.py").write_text(code.replace("docker.io/library/busybox:1", BUSYBOX))
    return [*PYTEST, path]


def pulls(cluster):
    return [
        call for node in cluster.nodes for call in node.proxy.client.calls("PullImage", namespace="default")
    ]


def test_a_killed_test_lets_go_of_the_pulls_that_it_forced_and_no_other_pod_noticed(cluster):
    def faults():
        return [fault for node in cluster.nodes for fault in node.proxy.client.faults.list()]

    theirs = cluster.spawn("pytest", pytest_on(cluster, KILLED), cluster.environment())
    wait_for(lambda: len(faults()) == 2, "the fault on both nodes")
    cluster.create_workload("Deployment", "web", wait=False)
    cluster.create_workload("DaemonSet", "beside")
    wait_for(lambda: sum(fault.held for fault in faults()) == 2, "each replica's pull")
    theirs.kill()
    cluster.wait_rolled_out("Deployment", "web")
    wait_for(lambda: not faults(), "the fault to go, also where no replica is")
    assert [(call.pod[:4], call.code) for call in pulls(cluster)] == [("web-", "OK")] * 2


def test_a_fault_on_exec_can_be_deleted_through_exec(cluster):
    fault, options = ["kubectl", "criproxy", "fault"], {"env": cluster.environment()}
    cluster.run([*fault, "apply", "-f", "-"], stdin=text(document("no-exec", "Exec", error={})), **options)
    assert "deleted on node-1, node-2" in cluster.run([*fault, "delete", "no-exec"], **options).stdout


def test_a_deployments_pull_fails_and_a_test_for_one_node_runs_unchanged(cluster):
    _, for_one_node, for_a_cluster = blocks("faults.md", "python")
    code = for_one_node.replace("socket.gethostname()", '"node-2"') + for_a_cluster
    command = [*pytest_on(cluster, code), "-k", "deployment or grace_period"]
    assert "2 passed" in cluster.run(command, env=cluster.environment(), timeout=400).stdout
    assert {call.pod[:5] for call in pulls(cluster) if call.code == "NotFound"} == {"shop-"}
