"""`calls` and `calls wait`, on a daemon without --enable-faults."""

import json
import math
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest

from criproxy.client import AdminError
from criproxy.cri.v1 import cri_pb2 as cri
from criproxy.testing import Daemon, FakeKubelet, SimulatedRuntime
from tests import forking
from tests.waiting import wait_for


@pytest.fixture(scope="module")
def daemon():
    with (
        tempfile.TemporaryDirectory(prefix="cp") as folder,
        SimulatedRuntime(Path(folder, "runtime.sock")) as runtime,
        Daemon(folder, runtime.endpoint, spawn=forking.spawn) as daemon,
    ):
        yield daemon
        assert daemon.logs("feature.crashed") == []


@pytest.fixture
def kubelet(daemon):
    with FakeKubelet(daemon.endpoint) as kubelet:
        yield kubelet


def refusal(daemon, *methods, **options):
    with pytest.raises(AdminError) as caught:
        daemon.client.wait_calls(methods, **{"timeout_seconds": 0} | options)
    return f"{caught.value.code}: {caught.value}"


def test_wait_finds_an_earlier_call_with_its_grace_period(daemon, kubelet, cli):
    kubelet.stop_container(kubelet.run_pod("graceful").container_id, 30)
    kubelet.stop_container(kubelet.run_pod("abrupt").container_id, 0)
    _, row = cli(
        "calls", "wait", "-m", "StopContainer", "--pod", "default/gr*", daemon=daemon
    ).stdout.splitlines()
    assert (row.split()[3], row.split()[-1]) == ("default/graceful", "grace=30s")
    # Options may also come before `wait`.
    shown = cli("calls", "-m", "StopContainer", "--pod=abrupt", "-o", "json", "wait", daemon=daemon).stdout
    assert [call["request"]["gracePeriodSeconds"] for call in json.loads(shown)] == [0]
    assert (
        "timed out after 10ms"
        in cli("calls", "wait", "-m", "Attach", "--timeout=10ms", daemon=daemon, code=1).stderr
    )


def test_a_resize_shows_its_values_and_an_exec_never_its_command(daemon, kubelet, cli):
    pod = kubelet.run_pod("sized", resources={"memory_limit": 2**26})
    kubelet.resize(pod.container_id, cpu_request=0.25, cpu_limit=1.5, memory_limit=2**27)
    kubelet.resize(pod.container_id, cpu_limit=math.inf)
    kubelet.start_call(
        "ExecSync", cri.ExecSyncRequest(container_id=pod.container_id, cmd=["hunter2"], timeout=4)
    ).code()
    _, unlimited = daemon.client.calls("UpdateContainerResources", pod="sized")
    assert (unlimited.request.cpu_quota, unlimited.request.HasField("cpu_limit_millicores")) == (-1, False)
    table = cli("calls", "--pod", "sized", daemon=daemon).stdout
    assert all(
        text in table
        for text in ("memoryLimit=64Mi", "cpuRequest=250m cpuLimit=1500m memoryLimit=128Mi", "timeout=4s")
    )
    assert "hunter2" not in str(daemon.client.calls())


def test_wait_returns_when_enough_calls_have_come(daemon, kubelet):
    with ThreadPoolExecutor() as pool:
        waiter = pool.submit(
            daemon.client.wait_calls, "StartContainer", pod="new-*", container="a?p", code="OK", count=2
        )
        kubelet.run_pod("new-1")
        kubelet.run_pod("unrelated")
        assert not waiter.done()
        kubelet.run_pod("new-2")
        assert [(call.pod, call.code) for call in waiter.result()] == [("new-1", "OK"), ("new-2", "OK")]


def test_wait_names_a_pod_that_is_older_than_the_daemon(daemon, kubelet):
    with FakeKubelet(daemon.client.status().runtime.endpoint) as direct, ThreadPoolExecutor() as pool:
        pod = direct.run_pod("elder")
        waiter = pool.submit(daemon.client.wait_calls, "ContainerStatus", pod="elder", count=20)
        wait_for(lambda: kubelet.container_status(pod.container_id) and waiter.done())
    assert {call.container for call in waiter.result()} == {"app"}


def test_a_timeout_says_what_came_closest_or_was_never_called(daemon, kubelet):
    after = daemon.client.status().last_call
    assert f"PullImage was never called after call {after}. The kubelet" in refusal(
        daemon, "PullImage", after=after
    )
    kubelet.run_pod("checkout", image="nginx:1")
    assert refusal(daemon, "RunPodSandbox", pod="chekout").startswith(
        "DeadlineExceeded: got 0 of 1 calls: timed out after 0s. "
        "Closest: RunPodSandbox (pod default/checkout) was kept out by pod"
    )
    assert "kept out by failed (OK)" in refusal(daemon, "PullImage", image="docker.io/*/nginx:*", failed=True)
    with pytest.raises(grpc.RpcError):
        kubelet.container_status("none")
    assert "got 1 of 2" in refusal(daemon, code="NOT_FOUND", count=2, after=after)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"code": "NotFund"}, "did you mean NotFound?"),
        ({"count": 0}, "from 1 to"),
        ({"timeout_seconds": math.nan}, "finite"),
        ({"pod": "a/b/c"}, "NAMESPACE/NAME"),
    ],
)
def test_a_wait_that_makes_no_sense_is_refused(daemon, options, words):
    assert words in refusal(daemon, **options)
