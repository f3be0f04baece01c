import asyncio
import re
import signal
import subprocess
import sys
from pathlib import Path

import grpc
import pytest

from criproxy.core.errors import UserError
from criproxy.cri.methods import METHODS
from criproxy.cri.v1 import cri_pb2 as pb
from criproxy.testing import FakeKubelet, SimulatedRuntime
from criproxy.testing.kubelet import FakePod
from tests.testing.containerd_api import code_of
from tests.waiting import wait_for

CREATED, STARTED, STOPPED, DELETED = pb.ContainerEventType.values()


@pytest.fixture
def kubelet(runtime):
    with FakeKubelet(runtime.endpoint) as kubelet:
        yield kubelet


def kinds(events):
    return [event.container_event_type for event in events]


def test_every_subscriber_gets_a_short_life_whole(runtime, kubelet):
    with kubelet.events(timeout=60) as first, kubelet.events(timeout=60) as second:
        wait_for(lambda: runtime.event_subscribers == 2)
        container = kubelet.create_container(kubelet.run_sandbox("brief"))
        runtime.exit_container(container, 3, after_seconds=0.01)
        kubelet.start_container(container)
        events = first.take(5)
        assert events == second.take(5)
    assert kinds(events) == [CREATED, STARTED, CREATED, STARTED, STOPPED]
    assert (events[-1].pod_sandbox_status.metadata.name, events[-1].containers_statuses[0].exit_code) == (
        "brief",
        3,
    )
    assert list(first) == []
    wait_for(lambda: runtime.event_subscribers == 0)


def test_the_backlog_goes_to_the_first_subscriber_only(runtime, kubelet):
    pod = kubelet.run_sandbox("early")
    with kubelet.events(timeout=60) as first:
        assert kinds(first.take(2)) == [CREATED, STARTED]
        with kubelet.events(timeout=60) as second:
            wait_for(lambda: runtime.event_subscribers == 2)
            kubelet.stop_pod(pod)
            assert kinds(second.take(1)) == [STOPPED]


def test_subscribers_can_steal_from_each_other(folder):
    with SimulatedRuntime(folder / "r.sock", events="steal") as runtime, FakeKubelet(runtime.path) as kubelet:
        streams = [kubelet.events(timeout=60) for _ in range(2)]
        wait_for(lambda: runtime.event_subscribers == 2)
        kubelet.run_sandbox("pod")
        assert sorted(kinds(map(next, streams))) == [CREATED, STARTED]


@pytest.mark.parametrize(("events", "code"), [("none", "UNIMPLEMENTED"), ("ends", "OK")])
def test_runtimes_without_events(folder, events, code):
    with SimulatedRuntime(folder / "r.sock", events=events) as runtime, FakeKubelet(runtime.path) as kubelet:
        assert code_of(list, kubelet.events(timeout=60)) == code


def test_many_events_keep_their_order(runtime, kubelet):
    pod = kubelet.run_pod("busy")
    with kubelet.events(timeout=60) as events:
        events.take(4)
        runtime.emit_events(pod.container_id, 1200)
        runtime.emit_events(pod.container_id, 20, per_second=1000)
        times = [event.created_at for event in events.take(1220)]
    assert times == sorted(set(times))


def test_a_restart_cuts_calls_keeps_state_and_loses_events(runtime, kubelet):
    pod = kubelet.run_pod("survivor")
    events = kubelet.events(timeout=60)
    events.take(4)
    runtime.stop()
    assert code_of(next, events) == code_of(kubelet.call, "Version") == "UNAVAILABLE"
    runtime.exit_container(pod.container_id, 1)
    runtime.start()
    wait_for(lambda: code_of(kubelet.call, "Version") == "OK")
    assert kubelet.container_status(pod.container_id).exit_code == 1
    kubelet.remove_container(pod.container_id)
    assert kinds(kubelet.events(timeout=60).take(1)) == [DELETED]


def test_usage_shows_in_statistics(runtime, kubelet):
    pod = kubelet.run_pod("pair", containers=["a", "b"])
    runtime.set_usage(pod.containers["a"], cpu_cores=1.5, memory_bytes=1000)
    runtime.set_usage(pod.containers["b"], memory_bytes=24)
    total = kubelet.call("PodSandboxStats", pb.IdRequest(id=pod.sandbox_id)).stats.linux
    assert (total.cpu.usage_nano_cores.value, total.memory.working_set_bytes.value) == (1_510_000_000, 1024)
    before, after = (kubelet.call("ListContainerStats").stats[0].cpu for _ in range(2))
    spent = after.usage_core_nano_seconds.value - before.usage_core_nano_seconds.value
    assert spent / (after.timestamp - before.timestamp) == pytest.approx(1.5, rel=0.01)


def test_the_kubelet_labels_and_restarts_as_the_real_one(kubelet):
    pod = kubelet.run_pod("web", namespace="shop", resources={"cpu_request": 0.25, "cpu_limit": 2})
    status = kubelet.container_status(pod.container_id)
    assert (status.resources.linux.cpu_shares, status.resources.linux.cpu_quota) == (256, 200_000)
    assert status.labels == {
        "io.kubernetes.pod.name": "web",
        "io.kubernetes.pod.namespace": "shop",
        "io.kubernetes.pod.uid": pod.uid,
        "io.kubernetes.container.name": "app",
    }
    assert kubelet.container_status(kubelet.create_container(pod)).metadata.attempt == 1
    assert [code_of(kubelet.resize_pod, each, cpu_limit=1) for each in (pod, FakePod.named("no"))] == [
        "OK",
        "NOT_FOUND",
    ]


async def test_async_callers_are_served_and_their_calls_kept(runtime):
    async with grpc.aio.insecure_channel(runtime.endpoint) as channel:
        version = channel.unary_unary(METHODS["Version"].path)
        await asyncio.gather(*(version(b"", metadata=[("who", "us")]) for _ in range(50)))
        for path, code in ((METHODS["Status"].path, "INTERNAL"), ("/future.Service/Method", "UNIMPLEMENTED")):
            with pytest.raises(grpc.RpcError, match=code):
                await channel.unary_unary(path)(b"\xff")
    assert [call.metadata["who"] for call in runtime.calls("Version")] == ["us"] * 50
    assert (runtime.calls()[-1].method, runtime.calls()[-1].request) == ("/future.Service/Method", b"\xff")


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (lambda runtime, kubelet: SimulatedRuntime(runtime.path).__enter__(), "in use by another program"),
        (lambda runtime, kubelet: SimulatedRuntime(runtime.path).start(), "`with` block"),
        (lambda runtime, kubelet: runtime.__enter__(), "already"),
        (lambda runtime, kubelet: SimulatedRuntime(runtime.path, events="all"), "choose from broadcast"),
        (lambda runtime, kubelet: runtime.set_link_rate(-1), "0 or more"),
        (lambda runtime, kubelet: runtime.define_image("a", ["1Mi"]), "whole numbers of bytes"),
        (lambda runtime, kubelet: runtime.exit_container("nobody"), "no container 'nobody'"),
        (lambda runtime, kubelet: kubelet.call("ListPods"), "not a unary CRI method"),
        (lambda runtime, kubelet: kubelet.resize("any", memory=1), "no memory"),
    ],
)
def test_misuse_names_its_cause(runtime, kubelet, misuse, cause):
    with pytest.raises(UserError, match=cause):
        misuse(runtime, kubelet)
    assert kubelet.call("Version").runtime_name == "containerd"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_command_serves_until_it_is_told_to_end(folder, number):
    command = [sys.executable, "-m", "criproxy", "simulate", "--listen", folder / "r.sock", "--events=none"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            with FakeKubelet(process.stdout.readline().split()[-1]) as kubelet:
                assert (
                    kubelet.container_status(kubelet.run_pod("web").container_id).state
                    == pb.CONTAINER_RUNNING
                )
                assert code_of(next, kubelet.events()) == "UNIMPLEMENTED"
        finally:
            process.send_signal(number)
    assert (process.returncode, list(folder.iterdir())) == (0, [])


def test_the_manuals_example_runs(folder):
    page = (Path(__file__).parents[2] / "docs/reference.md").read_text()
    _fixture, example = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    result = subprocess.run(
        [sys.executable, "-c", example], cwd=folder, capture_output=True, text=True, timeout=120
    )
    assert result.stdout == "137\n", result.stderr
