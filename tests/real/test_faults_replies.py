"""The scenarios in policies/faults/ in which the runtime lies, and the manual's test of a real kubelet."""

import json
import sys

import pytest

from criproxy.cri.v1 import cri_pb2 as cri
from criproxy.testing import FakeKubelet
from tests.features.faults.test_docs import blocks
from tests.real.faults import PATIENCE_SECONDS, attached, scenario, wait_for_event
from tests.real.harness import NEWEST_CONTAINERD
from tests.real.harness.pods import BUSYBOX
from tests.waiting import wait_for

STATS_PORT = 10255
#: By default the kubelet looks at an unchanged pod once a minute.
KUBELET = {"syncFrequency": "2s", "readOnlyPort": STATS_PORT}


def memory(amount):
    return {"requests": {"memory": amount}, "limits": {"memory": amount}}


@pytest.fixture(scope="module")
def node(make_node):
    with make_node(NEWEST_CONTAINERD) as node:
        yield node


@pytest.fixture(scope="module")
def daemon(node):
    daemon = node.start_proxy("--enable-faults")
    node.start_kubelet(daemon.endpoint, config=KUBELET)
    names = ("looks-dead", "missing", "frozen", "inflated", "neighbour")
    for name in names:
        node.create_pod(name, resources=memory("128Mi"))
    for name in names:
        node.wait_ready(name)
    return daemon


@pytest.fixture
def proxy(node, daemon):
    with attached(daemon) as proxy:
        yield proxy
    neighbour = node.container_status("neighbour")
    assert (neighbour["ready"], neighbour["restartCount"]) == (True, 0)


def true_states(node, pod):
    """By attempt, from the runtime itself."""
    request = cri.ListContainersRequest(filter={"label_selector": {"io.kubernetes.pod.name": pod}})
    with FakeKubelet(node.runtime_endpoint) as runtime:
        return {
            each.metadata.attempt: each.state for each in runtime.call("ListContainers", request).containers
        }


def last_end(node, pod):
    def ended():
        return node.container_status(pod).get("lastState", {}).get("terminated")

    return wait_for(ended, f"the end of {pod}'s container", PATIENCE_SECONDS)


def test_a_container_that_looks_dead_gets_a_second_copy_and_then_a_back_off(node, proxy):
    with scenario(proxy, "looks-dead"):
        end = last_end(node, "looks-dead")
        assert (end["exitCode"], end["reason"]) == (137, "OOMKilled")
        (second,) = proxy.wait_calls("CreateContainer", pod="default/looks-dead", code="OK")
        assert (second.request.attempt, second.request.memory_limit_bytes) == (1, 128 * 2**20)
        wait_for_event(node, "looks-dead", "BackOff", "restarting failed container")
        assert true_states(node, "looks-dead")[1] == cri.CONTAINER_RUNNING
        # The first copy shows as exited while it is being removed.
        wait_for(lambda: set(true_states(node, "looks-dead").values()) == {cri.CONTAINER_RUNNING})
        # The first copy was never stopped, and ran on until it was cleared away as a dead one.
        changes = proxy.wait_calls(
            "StartContainer", "StopContainer", "RemoveContainer", pod="looks-dead", count=2
        )
        assert [call.method for call in changes] == ["StartContainer", "RemoveContainer"]
    node.delete_pod("looks-dead", wait=False)


def test_a_container_that_is_missing_from_the_lists_is_taken_for_dead_and_doubled(node, proxy):
    with scenario(proxy, "container-missing"):
        end = last_end(node, "missing")
        assert (end["exitCode"], end["reason"]) == (137, "ContainerStatusUnknown")
        proxy.wait_calls("StartContainer", pod="missing", code="OK", timeout_seconds=PATIENCE_SECONDS)
        assert true_states(node, "missing") == {0: cri.CONTAINER_RUNNING, 1: cri.CONTAINER_RUNNING}
        assert node.pod_condition("missing", "Ready")["status"] == "False"
    node.wait_ready("missing")


def test_a_container_that_exits_behind_a_frozen_status_stays_ready_and_is_not_restarted(node, proxy):
    with scenario(proxy, "status-frozen") as fault:
        fault.wait(timeout_seconds=PATIENCE_SECONDS)
        node.crash_container("frozen")
        wait_for(lambda: true_states(node, "frozen") == {0: cri.CONTAINER_EXITED})
        # The kubelet reads the pod's sandbox and statuses once it has seen the list change.
        proxy.wait_calls("PodSandboxStatus", pod="frozen", code="OK", timeout_seconds=PATIENCE_SECONDS)
        # A later death is acted on, so the kubelet has had its chance.
        node.run_pod("later")
        node.crash_container("later")
        wait_for(lambda: node.container_status("later")["restartCount"] == 1, timeout=PATIENCE_SECONDS)
        status = node.container_status("frozen")
        assert (list(status["state"]), status["ready"], status["restartCount"]) == (["running"], True, 0)
        assert proxy.calls("CreateContainer", pod="frozen") == []
        assert fault.hits >= 2


def test_an_image_that_looks_absent_is_pulled_again_or_refused(node, proxy):
    image = node.push_image("hidden")
    node.run_pod("first", image)
    found = proxy.kubelet.call("ImageStatus", cri.ImageStatusRequest(image={"image": image.reference})).image
    with scenario(proxy, "image-absent"):
        by_id = proxy.kubelet.call("ImageStatus", cri.ImageStatusRequest(image={"image": found.id}))
        assert (found.size > 0, by_id.HasField("image")) == (True, False)
        node.create_pod("never", image, containers=[{"imagePullPolicy": "Never"}])
        node.run_pod("again", image)
        wait_for_event(node, "never", "ErrImageNeverPull", "is not present")
        assert [call.pod for call in proxy.calls("PullImage", image="*/hidden:*")] == ["first", "again"]
    node.delete_pod("never", wait=False)

    with proxy.fault("PullImage", pods="present", hold=True, required=False) as fault:
        node.run_pod("present", image)
        with pytest.raises(AssertionError, match=r"PullImage was never called .* already present"):
            fault.wait(timeout_seconds=0)


def test_inflated_memory_keeps_the_kubelet_from_lowering_a_limit(node, proxy):
    def limit(pod):
        return node.container_cgroup(pod, "memory.limit_in_bytes") // 2**20

    def refusal():
        return node.pod_condition("inflated", "PodResizeInProgress").get("message")

    with scenario(proxy, "memory-inflated"):
        for name in ("inflated", "neighbour"):
            node.resize(name, memory("64Mi"))
        assert "below current usage" in wait_for(refusal, "the refusal", PATIENCE_SECONDS)
        (resize,) = proxy.wait_calls("UpdateContainerResources", code="OK", timeout_seconds=PATIENCE_SECONDS)
        assert (resize.pod, resize.request.memory_limit_bytes) == ("neighbour", 64 * 2**20)
        assert (limit("inflated"), limit("neighbour")) == (128, 64)


def test_the_second_part_of_the_first_fault_test_passes(node, daemon):
    code = blocks("faults.md", "python")[1]
    assert code.count("docker.io/library/busybox:1") == 1
    (path := node.dir / "test_kubelet.py").write_text(code.replace("docker.io/library/busybox:1", BUSYBOX))
    options = ["-q", "-p", "no:cacheprovider", f"--criproxy-admin-socket={daemon.admin_socket}"]
    assert "2 passed in" in node.run([sys.executable, "-m", "pytest", *options, path], timeout=400).stdout


def test_inflated_memory_shows_in_the_summary_of_a_kubelet_that_takes_it_from_the_cri(node, proxy):
    def working_sets():
        pods = json.loads(node.http_get(STATS_PORT, "/stats/summary"))["pods"]
        found = {
            pod["podRef"]["name"]: [each["memory"]["workingSetBytes"] for each in (pod, *pod["containers"])]
            for pod in pods
            if pod["podRef"]["name"] in ("inflated", "neighbour") and pod.get("containers")
        }
        return found if len(found) == 2 else None

    node.start_kubelet(
        proxy.endpoint, config=KUBELET | {"featureGates": {"PodAndContainerStatsFromCRI": True}}
    )
    with scenario(proxy, "memory-inflated"):
        found = wait_for(working_sets)
    assert found["inflated"] == [64 * 2**30] * 2
    assert max(found["neighbour"] + wait_for(working_sets)["inflated"]) < 64 * 2**20
    node.wait_ready("neighbour")
