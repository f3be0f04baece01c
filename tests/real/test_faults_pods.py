"""The scenarios in policies/faults/ that concern single pods, loaded as policy files on a real node.

Their pods are all made at the start, so that the kubelet's back-offs overlap.
"""

import shutil
from datetime import datetime

import pytest

from tests.features.faults.documents import document
from tests.real.faults import PATIENCE_SECONDS, SCENARIOS, arrived_seconds, attached, wait_for_event
from tests.waiting import wait_for

FILES = (
    *("pull-fails", "pull-delayed", "registry-unavailable", "resize-fails-twice"),
    *("first-start-fails", "sandbox-reply-lost", "one-pod-only"),
)


def memory(amount):
    return {"requests": {"memory": amount}, "limits": {"memory": amount}}


@pytest.fixture(scope="module")
def client(node):
    daemon = node.start_proxy("--enable-faults")
    for name in FILES:
        shutil.copy(SCENARIOS / f"{name}.yaml", daemon.policies_dir)
    daemon.client.reload()
    assert [fault.name for fault in daemon.client.faults.list()] == sorted(FILES)
    node.start_kubelet(daemon.endpoint)
    for name in ("broken", "slow", "unreachable"):
        node.create_pod(name, node.push_image(name))
    node.create_pod("resized", resources=memory("64Mi"))
    node.create_pod("false-start")
    node.create_pod("lost-reply")
    node.create_pod("picked-on", labels={"chaos": "target"})
    node.create_pod("neighbour", labels={"chaos": "none"})
    with attached(daemon) as proxy:
        yield proxy.client


def codes(client, method, pod):
    return [call.code for call in client.calls(method, pod=pod) if call.code]


def test_registry_unavailable_becomes_the_waiting_reason(node, client):
    def waiting():
        state = node.container_status("unreachable").get("state", {}).get("waiting", {})
        return state if state.get("reason") == "RegistryUnavailable" else None

    assert "registry is unavailable" in wait_for(waiting, "the reason", PATIENCE_SECONDS)["message"]


def test_a_resize_that_fails_twice_shows_error_and_then_completes(node, client):
    node.wait_ready("resized")
    # The error shows only until the third try, a second later. So hold that until the error was seen.
    client.faults.apply(
        document("third-try", "UpdateContainerResources", match={"pods": ["resized"]}, hold=True)
    )
    node.resize("resized", memory("128Mi"))
    client.faults.wait("third-try", timeout_seconds=PATIENCE_SECONDS)

    def shown():
        condition = node.pod_condition("resized", "PodResizeInProgress")
        return condition if condition.get("reason") == "Error" else None

    assert "the cgroup is busy" in wait_for(shown, "the resize's error", PATIENCE_SECONDS)["message"]
    client.faults.delete("third-try")
    wait_for(lambda: not node.pod_condition("resized", "PodResizeInProgress"), "the resize", PATIENCE_SECONDS)
    assert node.container_cgroup("resized", "memory.limit_in_bytes") == 128 * 2**20
    assert codes(client, "UpdateContainerResources", "resized") == ["Internal", "Internal", "OK"]
    assert node.container_status("resized")["restartCount"] == 0


def test_a_pod_whose_pull_is_delayed_runs_later(node, client):
    pod = node.wait_ready("slow")
    (pull,) = client.calls(fault="pull-delayed")
    assert (pull.pod, pull.code) == ("slow", "OK")
    assert pull.duration_seconds >= 5
    started = pod["status"]["containerStatuses"][0]["state"]["running"]["startedAt"]
    assert datetime.fromisoformat(started).timestamp() >= pull.started_at.seconds + 5


def test_a_pod_whose_first_start_fails_still_runs(node, client):
    node.wait_ready("false-start")
    wait_for_event(node, "false-start", "Failed", "the shim went away")
    assert codes(client, "StartContainer", "false-start") == ["Internal", "OK"]


def test_a_pod_whose_sandbox_reply_is_lost_still_runs_in_that_sandbox(node, client):
    node.wait_ready("lost-reply")
    wait_for_event(node, "lost-reply", "FailedCreatePodSandBox", "context deadline exceeded")
    # Had the runtime not acted, the kubelet would have had to ask again.
    assert codes(client, "RunPodSandbox", "lost-reply") == ["DeadlineExceeded"]


def test_a_failed_pull_shows_in_an_event_and_is_retried_after_a_back_off(node, client):
    wait_for_event(node, "broken", "Failed", "the registry fell over")
    wait_for_event(node, "broken", "BackOff", "Back-off pulling image")
    client.faults.wait("pull-fails", 3, timeout_seconds=PATIENCE_SECONDS)
    first, second, third = map(arrived_seconds, client.calls(fault="pull-fails")[:3])
    assert second - first >= 10
    assert third - second >= 20
    assert node.link.bytes_sent("broken") == 0


def test_a_fault_for_one_pod_leaves_its_neighbour_alone(node, client):
    wait_for_event(node, "picked-on", "Failed", "this pod was picked on")
    node.wait_ready("neighbour")
    assert {call.pod for call in client.calls(fault="one-pod-only")} == {"picked-on"}
    assert codes(client, "StartContainer", "neighbour") == ["OK"]
    assert node.pod_condition("picked-on", "Ready")["status"] == "False"

    client.faults.delete("one-pod-only")
    node.wait_ready("picked-on")
