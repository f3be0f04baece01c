"""Both kinds of plugin: their verdicts, and each way in which they can break."""

import json
import math
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest

from criproxy.core.endpoints import is_live
from criproxy.node import pressure
from criproxy.plugin import ENTRY_POINT_GROUP
from criproxy.plugin.v1 import plugin_pb2 as pb
from criproxy.plugin.v1 import plugin_pb2_grpc
from criproxy.relay.call import CallError, Code
from criproxy.testing import FakeKubelet
from tests.features.resize.rig import START, declined, failed, refusal
from tests.features.resize.samples import GI, MI, SOCKET_PLUGIN, install, install_example, policy
from tests.waiting import wait_for

SECRET = {"token": "hunter2"}


@pytest.fixture(autouse=True)
def site(folder, monkeypatch):
    entries = {"unruly": "unruly_plugin:Unruly", "unloadable": "no_such_module:Plugin"}
    install(folder / "site", Path(__file__).with_name("unruly_plugin.py"), {ENTRY_POINT_GROUP: entries})
    install_example(folder / "site")
    monkeypatch.setenv("PYTHONPATH", str(folder / "site"))
    (folder / "cpu").write_text("some avg10=1.50 avg60=0.00 avg300=0.00 total=0\n")
    monkeypatch.setattr(pressure, "FOLDER", folder)


def unruly(needs=(), timeout="60s", **config):
    return policy(plugin={"name": "unruly", "config": config, "needs": needs}, timeout=timeout)


def resize(rig, name, **options):
    rig.kubelet.resize(rig.run_pod(name, **options).container_id, cpu_limit=1)


def pid_of(rig):
    pod = rig.run_pod("pid")
    message = declined(rig.kubelet.resize, pod.container_id, cpu_limit=1)
    rig.kubelet.remove_pod(pod)
    return int(message.rpartition(" ")[2])


def has_ended(pid):
    return not Path(f"/proc/{pid}").exists()


def test_a_python_plugin_is_given_what_its_policy_says_it_needs(rig, folder):
    file = folder / "echo.json"
    pod = rig.run_pod("echo", uid="u1", labels={"a": "b"}, annotations=SECRET)
    rig.enforce(unruly(["usage", "annotations"], file=str(file)))
    rig.kubelet.resize(pod.container_id, cpu_limit=1)
    given = json.loads(file.read_text())
    assert given.pop("node") == {"labels": None, "pressure": {"cpu": 1.5, "memory": None, "io": None}}
    assert given == {
        "policy": "p",
        "pod": {
            "name": "echo",
            "namespace": "default",
            "uid": "u1",
            "labels": {"a": "b"},
            "annotations": SECRET,
            "qos_class": None,
            "priority": None,
        },
        "container": {"name": "app", "image": "registry.example/app:1"},
        "old": START,
        "new": START | {"cpu_limit": 1},
        "usage": {"cpu": 0.01, "memory": 8 * MI},
        "target": dict.fromkeys([*START, "memory_request"]),
        "since_last_resize": math.inf,
        "pending": [],
    }
    rig.enforce(policy("size(pod.annotations) > 0 && usage.memory > 0.0", name="a"), unruly(file=str(file)))
    rig.kubelet.resize(pod.container_id, cpu_limit=2)
    given = json.loads(file.read_text())
    assert (given["pod"]["annotations"], given["usage"]) == ({}, {"cpu": None, "memory": None})


def test_a_python_plugin_that_breaks_fails_that_call_alone(rig):
    rig.enforce(unruly())
    for name, words in [
        ("raise", "plugin unruly crashed: KeyError at unruly_plugin.py:"),
        ("true", "returned bool, not Accept() or Decline(reason)"),
        ("exit", "crashed: its process ended"),
    ]:
        assert words in failed(resize, rig, name)
        assert words in rig.report.warnings[-1]
        resize(rig, "print", namespace=name)
        assert rig.report.warnings == []
    rig.enforce(unruly(["annotations"]))
    assert "hunter2" not in failed(resize, rig, "raise", annotations=SECRET)


@pytest.mark.parametrize(
    ("name", "words"),
    [("absent", "is not installed (entry points in"), ("unloadable", "can't be loaded: ModuleNotFoundError")],
)
def test_a_python_plugin_that_isnt_there(rig, name, words):
    rig.enforce(policy(plugin={"name": name}))
    assert words in wait_for(lambda: rig.report.warnings)[0]
    assert words in failed(resize, rig, "a")
    rig.enforce(policy(plugin={"name": name}, failurePolicy="Ignore"))
    resize(rig, "b")


def test_a_blocked_python_plugin_holds_up_no_other_call_and_survives_a_reload(rig, folder):
    file = folder / "waiting"
    rig.enforce(unruly(file=str(file)))
    with ThreadPoolExecutor() as pool:
        blocked = pool.submit(resize, rig, "wait")
        pid = int(wait_for(lambda: file.exists() and file.read_text()))
        resize(rig, "other")
        rig.enforce()
        assert not blocked.done()
        file.unlink()
        blocked.result(60)
    wait_for(lambda: has_ended(pid), "the process of a plugin that is no longer named to end")


def test_a_hung_python_plugin_times_out_and_is_replaced(rig, folder):
    rig.enforce(unruly())
    pid = pid_of(rig)
    app = rig.run_pod("seize").container_id
    rig.enforce(unruly(timeout="100ms", file=str(folder / "seized")))
    wait_for(
        lambda: (
            "timed out after 100ms, waiting for its answer" in failed(rig.kubelet.resize, app, cpu_limit=1)
        )
    )
    rig.enforce(unruly())
    successor = pid_of(rig)
    wait_for(lambda: has_ended(pid), "the hung process to end")
    rig.stop()
    assert has_ended(successor)
    rig.start()


def test_the_commands_of_a_python_plugin_end_with_its_process(rig):
    def is_running(pid):
        try:
            return bool(Path(f"/proc/{pid}/cmdline").read_bytes())  # a zombie has none
        except OSError:
            return False

    rig.enforce(unruly())
    pid = int(declined(resize, rig, "command").rpartition(" ")[2])
    wait_for(lambda: is_running(pid))
    failed(resize, rig, "exit")
    wait_for(lambda: not is_running(pid), "the plugin's command to end")


def test_a_python_plugin_learns_each_outcome(rig, folder):
    file = folder / "outcomes"
    file.touch()
    rig.enforce(unruly(outcomes=str(file)), policy("new.cpuLimit != 2.0", name="q", message="no"))
    app = rig.run_pod().container_id
    rig.kubelet.resize(app, cpu_limit=1)
    message = declined(rig.kubelet.resize, app, cpu_limit=2)
    rig.fail("UpdateContainerResources", CallError(Code.UNKNOWN, "boom"))
    refusal(rig.kubelet.resize, app, cpu_limit=3)
    wait_for(lambda: file.read_text().count("\n") == 3)
    assert sorted(file.read_text().splitlines()) == [
        "1.0 Applied ",
        f"2.0 Declined {message}",
        "3.0 Failed boom",
    ]


def test_a_python_plugin_ends_with_a_daemon_that_is_killed(runtime, start_daemon, folder):
    file = folder / "seized"
    daemon = start_daemon(runtime.endpoint, policies=unruly(file=str(file)))
    with FakeKubelet(daemon.endpoint) as kubelet, ThreadPoolExecutor() as pool:
        pool.submit(kubelet.resize, kubelet.run_pod("seize").container_id, cpu_limit=1)
        pid = int(wait_for(lambda: file.exists() and file.read_text()))
        assert kubelet.call("Version").runtime_name
        daemon.kill()

    def is_dead():
        try:
            return "(zombie)" in Path(f"/proc/{pid}/status").read_text()
        except OSError:
            return True

    wait_for(is_dead, "the plugin's process to end")


class Scripted(plugin_pb2_grpc.ResizePluginServicer):
    """Has no Learn, which is allowed."""

    def __init__(self):
        self.requests = []
        self.released = threading.Event()

    def Judge(self, request, context):
        self.requests.append(request)
        match request.resize.pod.name:
            case "decline":
                return pb.JudgeResponse(verdict=pb.JudgeResponse.DECLINE, reason="not\ntoday")
            case "empty":
                return pb.JudgeResponse()
            case "abort":
                context.abort(grpc.StatusCode.UNIMPLEMENTED, f"oh no {dict(request.resize.pod.annotations)}")
            case "hang":
                self.released.wait(60)
        return pb.JudgeResponse(verdict=pb.JudgeResponse.ACCEPT)


@pytest.fixture
def scripted(folder):
    plugin, server = Scripted(), grpc.server(ThreadPoolExecutor(4))
    plugin.endpoint = f"unix://{folder}/plugin.sock"
    plugin_pb2_grpc.add_ResizePluginServicer_to_server(plugin, server)
    server.add_insecure_port(plugin.endpoint)
    server.start()
    yield plugin
    plugin.released.set()
    server.stop(0).wait()


def test_a_socket_plugins_decline_is_distinct_from_its_failures(rig, scripted):
    plugin = {"endpoint": scripted.endpoint, "needs": ["annotations"]}
    rig.enforce(policy(plugin=plugin, failurePolicy="Ignore"))
    assert declined(resize, rig, "decline").endswith(": not\\ntoday")
    resize(rig, "empty")
    rig.enforce(policy(plugin=plugin))
    assert "neither ACCEPT nor DECLINE" in failed(resize, rig, "empty")
    assert "failed (Unimplemented: oh no" in failed(resize, rig, "abort")
    assert "hunter2" not in failed(resize, rig, "abort", annotations=SECRET)
    rig.enforce(policy(plugin=plugin, timeout="100ms"))
    assert "timed out" in failed(resize, rig, "hang")
    rig.enforce(policy(plugin=plugin))
    resize(rig, "fine")


def test_what_a_socket_plugin_is_told_of_a_pod(rig, scripted):
    rig.enforce(policy(plugin={"endpoint": scripted.endpoint, "config": {"n": 1}}, scope="Pod"))
    rig.kubelet.resize_pod(rig.run_pod_unseen(uid="u1", annotations=SECRET), memory_limit=GI)
    pod = pb.Pod(name="old", namespace="default", uid="u1")
    told = pb.Resize(policy="p", pod=pod, old=pb.Size(), new=pb.Size(memory_limit=GI), usage=pb.Usage())
    told.MergeFrom(pb.Resize(target={}, since_last_resize=math.inf, node={"pressure": {"cpu": 1.5}}))
    assert scripted.requests == [pb.JudgeRequest(resize=told, config_json='{"n": 1}')]


def test_the_socket_example_is_heard_as_soon_as_it_listens(rig, folder):
    path = folder / "budget.sock"
    rig.enforce(policy(plugin={"endpoint": str(path), "config": {"mebibytes": 1000}}))
    app = rig.run_pod().container_id
    assert "is unavailable" in failed(rig.kubelet.resize, app, memory_limit=GI)
    with subprocess.Popen([sys.executable, SOCKET_PLUGIN, path]) as process:
        try:
            wait_for(lambda: is_live(path))
            rig.kubelet.resize(app, memory_limit=GI)
            wait_for(lambda: "has 104Mi of its" in declined(rig.kubelet.resize, app, memory_limit=4 * GI))
        finally:
            process.kill()


def test_the_python_example(rig):
    rig.enforce(policy(plugin={"name": "cooldown", "config": {"seconds": 600}}))
    app = rig.run_pod().container_id
    rig.kubelet.resize(app, memory_limit=100 * MI)
    rig.kubelet.resize(app, memory_limit=GI)
    limits = iter(range(GI - 1, 0, -1))

    def shrink_is_declined():
        try:
            rig.kubelet.resize(app, memory_limit=next(limits))
        except grpc.RpcError as error:
            return "raised less than 600s ago" in error.details()

    wait_for(shrink_is_declined, "the plugin to learn of the growth")
