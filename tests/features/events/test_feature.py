"""CRI subscribers of a real daemon."""

import grpc
import pytest

from criproxy.cri.v1 import cri_pb2 as cri
from criproxy.testing import FakeKubelet, SimulatedRuntime
from tests.features.events.support import ALL_STEPS, DELETED, STOPPED, BareRuntime, Listener, facts
from tests.scraping import metric
from tests.waiting import wait_for

SOURCES = {"broadcast": "runtime", "steal": "runtime", "none": "synthetic", "ends": "synthetic"}


@pytest.fixture
def bare(folder):
    runtime = BareRuntime(folder / "bare.sock").start()
    yield runtime
    runtime.stop()


@pytest.mark.parametrize("mode", SOURCES)
def test_every_subscriber_gets_every_event_through_brief_containers_and_a_restart(folder, start_daemon, mode):
    with SimulatedRuntime(folder / "r.sock", events=mode, containerd_api=mode != "ends") as runtime:
        daemon = start_daemon(runtime.endpoint)
        with (
            Listener(daemon.endpoint) as a,
            Listener(daemon.endpoint) as b,
            FakeKubelet(daemon.endpoint) as kubelet,
        ):
            pod = kubelet.run_pod("web")
            expected = [pod.sandbox_id, pod.container_id]
            for _ in range(10):
                brief = kubelet.create_container(pod, "brief")
                runtime.exit_container(brief, 3)
                kubelet.start_container(brief)
                kubelet.remove_container(brief)
                expected.append(brief)
            a.wait_event(brief, DELETED)
            assert facts(daemon)["source"] == SOURCES[mode]
            assert runtime.event_subscribers == (SOURCES[mode] == "runtime")

            runtime.stop()
            runtime.exit_container(pod.container_id, 9)
            wait_for(lambda: daemon.logs("events.interrupted"))
            runtime.start()
            missed = a.wait_event(pod.container_id, STOPPED)
            kubelet.remove_pod(pod)
            for listener in (a, b):
                listener.wait_event(pod.sandbox_id, DELETED)

    assert a.steps() == dict.fromkeys(expected, ALL_STEPS)
    assert a.bodies == b.bodies
    assert missed.pod_sandbox_status.metadata.uid == pod.uid
    assert [status.exit_code for status in missed.containers_statuses] == [9]


@pytest.mark.parametrize("source", ["auto", "synthetic"])
def test_nothing_is_asked_of_the_runtime_unless_someone_subscribes(runtime, start_daemon, source):
    daemon = start_daemon(runtime.endpoint, f"--event-source={source}")

    def asked():
        looks = ("ListContainers", "ListPodSandbox", "ContainerStatus", "PodSandboxStatus")
        return [call.method for call in runtime.calls() if call.method in looks or "Events" in call.method]

    with FakeKubelet(daemon.endpoint) as kubelet:
        kubelet.remove_pod(kubelet.run_pod("unheard"))
        assert asked() == []
        with Listener(daemon.endpoint):
            # Headers follow the first lists, which may overtake the proxy's own subscription.
            wait_for(lambda: ("GetContainerEvents" in asked()) == (source == "auto"))
        wait_for(lambda: facts(daemon)["source"] == "idle" and runtime.event_subscribers == 0)
        kubelet.call("Version")
        before = asked()
        kubelet.remove_pod(kubelet.run_pod("unheard"))
        assert asked() == before


def test_a_bare_runtimes_bytes_pass_even_if_they_are_no_events(bare, start_daemon):
    daemon = start_daemon(bare.endpoint)
    unordered = b"\x10\x01\x0a\x01c\xfa\x3e\x03new"
    bodies = [unordered, b"\xff\xff", b"", unordered, bytes(5 * 2**20)]
    with Listener(daemon.endpoint) as a, Listener(daemon.endpoint) as b:
        bare.send(*bodies)
        a.wait_count(len(bodies))
        bare.stop()
        bare.start()
        bare.send(b"after")
        bare.send(grpc.StatusCode.PERMISSION_DENIED)
        for listener in (a, b):
            assert listener.wait_end() is grpc.StatusCode.PERMISSION_DENIED
            assert listener.call.details() == "the runtime's own words"
            assert listener.bodies == [*bodies, b"after"]

    with Listener(daemon.endpoint, request=b"\x0a\x06filter", wait=False):
        wait_for(lambda: bare.requests == [b"", b"", b"\x0a\x06filter"])


def test_a_frozen_subscriber_is_ended_and_the_others_go_on(bare, start_daemon):
    daemon = start_daemon(bare.endpoint)
    bodies = [cri.ContainerEventResponse(container_id=f"{n:0262144}").SerializeToString() for n in range(120)]
    with Listener(daemon.endpoint) as healthy, Listener(daemon.endpoint, frozen=True) as frozen:
        for first in range(0, len(bodies), 20):
            bare.send(*bodies[first : first + 20])
            healthy.wait_count(first + 20)
        wait_for(lambda: daemon.logs("events.subscriber_dropped"))
        frozen.thaw()
        assert frozen.wait_end() is grpc.StatusCode.RESOURCE_EXHAUSTED
        assert "8192 events or 16 MiB" in frozen.call.details()
        assert frozen.bodies == bodies[: len(frozen.bodies)]
        assert healthy.bodies == bodies
        assert not healthy.ended
        assert metric(daemon, "criproxy_event_subscribers_dropped_total") == 1
        assert metric(daemon, "criproxy_events_total", origin="runtime", type="container.created") == 120
        assert metric(daemon, "criproxy_event_source", source="runtime") == 1
        wait_for(lambda: metric(daemon, "criproxy_event_subscribers", api="cri") == 1)


def test_with_the_runtime_as_the_source_its_refusal_arrives_as_it_is(folder, start_daemon):
    path = folder / "r.sock"
    daemon = start_daemon(path, "--event-source=runtime")
    for mode, code in [("none", grpc.StatusCode.UNIMPLEMENTED), ("ends", grpc.StatusCode.OK)]:
        with SimulatedRuntime(path, events=mode) as runtime:
            wait_for(lambda: daemon.client.status().runtime.name)
            with Listener(runtime.endpoint) as direct, Listener(daemon.endpoint) as proxied:
                assert direct.wait_end() is proxied.wait_end() is code
                assert direct.call.details() == proxied.call.details()
