"""The scenarios in policies/faults/ that need the kubelet set up or restarted, armed as a test would."""

from collections import Counter
from itertools import takewhile

import pytest

from tests.real.faults import PATIENCE_SECONDS, attached, scenario
from tests.real.harness import NEWEST_CONTAINERD
from tests.waiting import wait_for

EVENTED = {"featureGates": {"EventedPLEG": True}}


@pytest.fixture(scope="module")
def node(make_node):
    with make_node(NEWEST_CONTAINERD) as node:  # it has an event stream of its own
        yield node


@pytest.fixture(scope="module")
def daemon(node):
    return node.start_proxy("--enable-faults")


@pytest.fixture
def proxy(daemon):
    with attached(daemon) as proxy:
        yield proxy


def create_pods_that_pull(node, *names):
    for name in names:
        node.create_pod(name, node.push_image(f"held-{name}"))


def test_a_parallel_kubelet_overlaps_held_pulls(node, proxy):
    node.start_kubelet(proxy.endpoint, config={"serializeImagePulls": False})
    with scenario(proxy, "pulls-held") as fault:
        create_pods_that_pull(node, "a", "b")
        fault.wait(2, timeout_seconds=PATIENCE_SECONDS)
        held = sorted((pull.pods[0].pod, pull.summary) for pull in proxy.client.pulls.list())
        assert held == [(name, "held by fault pulls-held") for name in "ab"]
        assert fault.release() == 2
        node.wait_ready("a")
        node.wait_ready("b")
    assert [call.concurrent for call in fault.calls()] == [1, 2]


def test_a_serial_kubelet_does_not_overlap_held_pulls(node, proxy):
    node.start_kubelet(proxy.endpoint, config={"serializeImagePulls": True})
    with scenario(proxy, "pulls-held") as fault:
        create_pods_that_pull(node, "c", "d")
        fault.wait(1, timeout_seconds=PATIENCE_SECONDS)
        for name in "cd":  # the kubelet says this just before it queues a pull
            wait_for(lambda name=name: "Pulling" in [event["reason"] for event in node.pod_events(name)])
        assert fault.release() == 1
        fault.wait(2, timeout_seconds=PATIENCE_SECONDS)
        assert fault.release() == 1
        node.wait_ready("c")
        node.wait_ready("d")
    assert [call.concurrent for call in fault.calls()] == [1, 1]


def test_lists_that_fail_across_a_kubelet_restart_leave_running_pods_untouched(node, proxy):
    node.start_kubelet(proxy.endpoint)
    node.run_pod("steady")
    before = node.container_status("steady")
    node.stop_kubelet()
    restart = proxy.client.status().last_call

    with scenario(proxy, "lists-fail") as fault:
        node.start_kubelet(proxy.endpoint)
        wait_for(lambda: fault.status().state == "Expired")
    lists = proxy.client.calls(["ListPodSandbox", "ListContainers"], after=restart)
    assert lists[0].code == "Unavailable"

    node.run_pod("newcomer")  # so the kubelet has looked at every pod since
    after = node.wait_ready("steady")["status"]["containerStatuses"][0]
    assert [after[key] for key in ("containerID", "restartCount", "state")] == [
        before[key] for key in ("containerID", "restartCount", "state")
    ]
    changes = ["StopContainer", "StopPodSandbox", "RunPodSandbox", "CreateContainer"]
    assert proxy.client.calls(changes, pod="steady", after=restart) == []


def test_a_stream_fault_picks_one_containers_events_out_of_the_runtimes(node, proxy):
    node.start_kubelet(proxy.endpoint)
    with (
        proxy.fault("GetContainerEvents", pods="echo", containers="app", stream="Duplicate"),
        proxy.kubelet.events(timeout=PATIENCE_SECONDS) as events,
    ):
        wait_for(lambda: proxy.client.status().features["events"]["source"] == "runtime")
        for name in ("echo", "plain", "last"):
            node.run_pod(name)
        last = node.container_id("last")
        seen = Counter(event.container_id for event in takewhile(lambda e: e.container_id != last, events))
    # Each was created and started.
    assert (seen[node.container_id("echo")], seen[node.container_id("plain")]) == (4, 2)


def test_a_cut_event_stream_makes_evented_pleg_fall_back_to_polling(node, proxy):
    kubelet = node.start_kubelet(proxy.endpoint, config=EVENTED, flags=["--v=4"])  # to log its fall-back
    node.run_pod("evented")
    (stream,) = proxy.calls("GetContainerEvents")
    assert not stream.HasField("code")

    with scenario(proxy, "event-stream-cut") as fault:
        fault.wait(5, timeout_seconds=PATIENCE_SECONDS)
        wait_for(lambda: "Fall back to Generic PLEG" in kubelet.log_path.read_text())
    assert fault.calls()[0].sequence == stream.sequence

    # With no stream, only polling can tell the kubelet of this; while evented it polls every 300 s.
    node.crash_container("evented")
    wait_for(lambda: node.container_status("evented")["restartCount"] == 1, timeout=PATIENCE_SECONDS)
    assert [call.code for call in proxy.calls("GetContainerEvents")] == ["Unavailable"] * 5
