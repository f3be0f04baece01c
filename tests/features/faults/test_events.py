"""Stream faults on container events, through a real daemon."""

import pytest

from criproxy.cri.v1 import cri_pb2 as pb
from tests.features.faults.documents import failure
from tests.waiting import wait_for

EVENTS = "GetContainerEvents"


@pytest.fixture
def events(kubelet, daemon, simulator):
    """A stream that is open, and has nothing left to read."""
    with kubelet.events(timeout=120) as events:
        wait_for(lambda: simulator.event_subscribers and daemon.client.status().calls_in_flight == 1)
        read_up_to_marker(kubelet, events)
        yield events
    wait_for(lambda: daemon.client.status().calls_in_flight == 0)


def read_up_to_marker(kubelet, events):
    marker, seen = kubelet.run_sandbox("marker").sandbox_id, []
    for event in events:
        if event.container_id != marker:
            seen.append((event.container_id, event.container_event_type))
        elif event.container_event_type == pb.CONTAINER_STARTED_EVENT:
            return seen
    raise AssertionError("the stream ended")


def test_a_rule_armed_later_cuts_an_idle_stream(arm, events, daemon):
    arm("cut", EVENTS, times=1, stream={"action": "Fail"}, error={"code": "DataLoss", "message": "snip"})
    assert failure(next, events) == ("DATA_LOSS", "snip")
    assert [(call.method, call.code) for call in daemon.client.calls(fault="cut")] == [(EVENTS, "DataLoss")]


def test_a_stream_fails_after_so_many_messages(arm, events, kubelet):
    arm("third", EVENTS, stream={"action": "Fail", "afterMessages": 3})
    kubelet.run_pod("web")
    assert len(events.take(3)) == 3
    assert failure(next, events)[0] == "UNAVAILABLE"


@pytest.mark.parametrize("match", [{"containers": ["side"]}, {"images": ["*/side:*"]}], ids=str)
def test_one_containers_events_are_dropped_up_to_its_deletion(arm, events, kubelet, faults, match):
    arm("drop", EVENTS, match=match, stream={"action": "Drop"})
    pod = kubelet.run_pod("web")
    side = kubelet.create_container(pod, "side", image="r.example/side:1")
    kubelet.start_container(side)
    faults.wait("drop", 2)
    kubelet.stop_container(side)
    kubelet.remove_container(side)
    assert {seen for seen, _ in read_up_to_marker(kubelet, events)} == {pod.sandbox_id, pod.container_id}
    assert faults.get("drop").hits == 4


def test_one_namespaces_events_are_duplicated(arm, events, kubelet):
    arm("twice", EVENTS, match={"namespaces": ["echo"]}, stream={"action": "Duplicate"})
    doubled, single = kubelet.run_pod("a", namespace="echo"), kubelet.run_pod("b")
    seen = read_up_to_marker(kubelet, events)
    assert seen.count((doubled.container_id, pb.CONTAINER_STARTED_EVENT)) == 2
    assert seen.count((single.container_id, pb.CONTAINER_STARTED_EVENT)) == 1


def test_one_pods_events_are_held_while_the_others_flow(arm, events, kubelet, faults):
    arm("late", EVENTS, match={"pods": ["late"]}, hold=True, stream={"action": "Delay"})
    late = kubelet.run_sandbox("late").sandbox_id
    assert read_up_to_marker(kubelet, events) == []
    assert faults.release("late") == 2
    assert [(event.container_id, event.container_event_type) for event in events.take(2)] == [
        (late, pb.CONTAINER_CREATED_EVENT),
        (late, pb.CONTAINER_STARTED_EVENT),
    ]
