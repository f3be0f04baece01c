"""Subscribers of the proxy, on each real runtime."""

import signal

import grpc
import pytest

from criproxy.cri.v1 import cri_pb2 as cri
from criproxy.testing import FakeKubelet
from tests.features.events.support import ALL_STEPS, CREATED, DELETED, STARTED, STOPPED, Listener, facts
from tests.real.harness import BUSYBOX, CRIO, NEWEST_CONTAINERD
from tests.waiting import wait_for


@pytest.fixture(scope="module")
def proxy(each_node):
    return each_node.start_proxy()


def live_a_pod(node, kubelet, name, *listeners):
    """Every ordinary way for a container to end. Returns the sandbox's ID and each ID's expected events.

    containerd sends events from several goroutines, so each step waits until the listeners have heard of it.
    No container is removed while it runs: containerd may then send DELETED before STOPPED.
    """

    def heard(any_id, kind):
        for listener in listeners:
            listener.wait_event(any_id, kind)
        return any_id

    def create(name):
        return heard(kubelet.create_container(pod, name, image=BUSYBOX), CREATED)

    def run(name):
        kubelet.start_container(container := create(name))
        return heard(container, STARTED)

    def remove(container):
        kubelet.remove_container(container)
        return heard(container, DELETED)

    pod = kubelet.run_sandbox(name)
    heard(pod.sandbox_id, STARTED)
    unstarted = remove(create("unstarted"))
    crashed, stopped, last = map(run, ("crashed", "stopped", "last"))
    node.run(["sh", "-c", f"kill -KILL {node.tasks()[crashed]}"])
    remove(heard(crashed, STOPPED))
    kubelet.stop_container(stopped)
    remove(heard(stopped, STOPPED))
    kubelet.stop_pod(pod)
    heard(last, STOPPED)
    heard(pod.sandbox_id, STOPPED)
    kubelet.remove_pod(pod)
    heard(last, DELETED)
    heard(pod.sandbox_id, DELETED)
    whole = dict.fromkeys([pod.sandbox_id, crashed, stopped, last], ALL_STEPS)
    return pod.sandbox_id, whole | {unstarted: [CREATED, DELETED]}


def end_step_by_step(kubelet, listener, pod):
    """In one step, containerd may send the sandbox's DELETED ahead of its STOPPED."""
    kubelet.stop_pod(pod)
    listener.wait_event(pod.sandbox_id, STOPPED)
    kubelet.remove_pod(pod)
    listener.wait_event(pod.sandbox_id, DELETED)


def test_two_subscribers_each_get_every_event(each_node, proxy):
    with Listener(proxy.endpoint) as a, Listener(proxy.endpoint) as b, FakeKubelet(proxy.endpoint) as kubelet:
        _, expected = live_a_pod(each_node, kubelet, "shared", a, b)
        assert facts(proxy)["source"] == ("synthetic" if each_node.runtime in ("1.6", CRIO) else "runtime")
    assert a.steps() == expected
    assert a.bodies == b.bodies


def test_a_new_subscription_loses_nothing_to_the_one_before(proxy):
    """On 1.7 a subscriber that has left, as the proxy just has, swallows one more event."""
    Listener(proxy.endpoint).close()
    wait_for(lambda: facts(proxy)["source"] == "idle")
    with Listener(proxy.endpoint) as listener, FakeKubelet(proxy.endpoint) as kubelet:
        pod = kubelet.run_sandbox("after")
        listener.wait_event(pod.sandbox_id, STARTED)
        end_step_by_step(kubelet, listener, pod)
    assert listener.steps()[pod.sandbox_id] == ALL_STEPS


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGKILL], ids=["stopped", "killed"])
def test_an_exit_while_the_runtime_is_away_is_told_once(each_node, proxy, signum):
    with Listener(proxy.endpoint) as listener, FakeKubelet(proxy.endpoint) as kubelet:
        pod = kubelet.run_sandbox(f"away-{signum}")
        container = kubelet.create_container(pod, image=BUSYBOX, command=["sleep", "600"])
        kubelet.start_container(container)
        listener.wait_event(container, STARTED)
        pid = each_node.tasks()[container]

        each_node.stop_runtime(signum)
        each_node.run(["sh", "-c", f"kill -KILL {pid}; while [ -e /proc/{pid} ]; do sleep 0.01; done"])
        each_node.start_runtime()

        [status] = listener.wait_event(container, STOPPED).containers_statuses
        assert status.state == cri.CONTAINER_EXITED
        assert status == kubelet.container_status(container)
        end_step_by_step(kubelet, listener, pod)
        listener.wait_event(container, DELETED)
    assert listener.steps()[container] == listener.steps()[pod.sandbox_id] == ALL_STEPS


def test_our_events_match_those_of_containerd_2_1(make_node):
    with make_node(NEWEST_CONTAINERD) as node:
        proxy = node.start_proxy("--event-source=synthetic")
        with (
            Listener(node.runtime_endpoint, wait=False) as theirs,
            Listener(proxy.endpoint) as ours,
            FakeKubelet(proxy.endpoint) as kubelet,
        ):
            sandbox, expected = live_a_pod(node, kubelet, "compared", theirs, ours)
        assert proxy.logs("feature.crashed") == []
    assert ours.steps() == theirs.steps() == expected

    def endings(listener):
        return {
            status.id: status.exit_code
            for event in listener.events
            for status in event.containers_statuses
            if (event.container_event_type, event.container_id) == (STOPPED, status.id)
        }

    assert endings(ours) == endings(theirs)
    # Equality covers the fields that our views lack.
    assert (
        ours.wait_event(sandbox, STOPPED).pod_sandbox_status
        == theirs.wait_event(sandbox, STOPPED).pod_sandbox_status
    )


@pytest.mark.parametrize("each_node", ["1.6"], indirect=True)
def test_containers_that_end_at_once_or_are_removed_by_force_get_their_whole_sequence(proxy):
    with Listener(proxy.endpoint) as listener, FakeKubelet(proxy.endpoint) as kubelet:
        pod, containers = kubelet.run_sandbox("brief"), []
        for number in range(5):
            containers.append(kubelet.create_container(pod, f"c{number}", image=BUSYBOX, command=["true"]))
            kubelet.start_container(containers[-1])
            wait_for(lambda: kubelet.container_status(containers[-1]).state == cri.CONTAINER_EXITED)
            kubelet.remove_container(containers[-1])
        forced = kubelet.create_container(pod, "forced", image=BUSYBOX, command=["sleep", "600"])
        kubelet.start_container(forced)
        kubelet.remove_container(forced)
        kubelet.remove_pod(pod)
        listener.wait_event(pod.sandbox_id, DELETED)
    assert listener.steps() == dict.fromkeys([pod.sandbox_id, *containers, forced], ALL_STEPS)


@pytest.mark.parametrize("each_node", ["1.6"], indirect=True)
def test_a_failed_start_is_told_as_a_stop(proxy):
    with Listener(proxy.endpoint) as listener, FakeKubelet(proxy.endpoint) as kubelet:
        pod = kubelet.run_sandbox("failing")
        container = kubelet.create_container(pod, image=BUSYBOX, command=["/absent"])
        with pytest.raises(grpc.RpcError):
            kubelet.start_container(container)
        assert listener.wait_event(container, STOPPED).containers_statuses[0].reason == "StartError"
        kubelet.remove_pod(pod)
        listener.wait_event(container, DELETED)
    assert listener.steps()[container] == [CREATED, STOPPED, DELETED]


@pytest.mark.parametrize("each_node", ["1.6"], indirect=True)
def test_exec_probes_leave_the_relist_idle(proxy):
    with Listener(proxy.endpoint) as listener, FakeKubelet(proxy.endpoint) as kubelet:
        pod = kubelet.run_sandbox("probed")
        container = kubelet.create_container(pod, image=BUSYBOX, command=["sleep", "600"])
        kubelet.start_container(container)

        def probe():
            kubelet.call("ExecSync", cri.ExecSyncRequest(container_id=container, cmd=["true"]))
            return facts(proxy).get("relistSeconds", 0) >= 0.5

        wait_for(probe, "the relist to slow down")
        assert listener.steps()[container] == [CREATED, STARTED]
        kubelet.remove_pod(pod)
