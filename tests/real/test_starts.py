"""Starts under a real kubelet, explained after the pods were deleted and criproxy was killed.

They are compared with what the registry, containerd and the API server saw, since a busy machine stretches
any delay that a test asks for.
"""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest

from criproxy.features.starts.annotation import start_of_event
from criproxy.testing import FakeKubelet
from tests.real.harness import BUSYBOX, REGISTRY
from tests.waiting import wait_for

SLOW_SANDBOX = """
apiVersion: criproxy/v1
kind: Fault
metadata: {name: slow-sandbox}
spec: {match: {methods: [RunPodSandbox], pods: [slow]}, delay: 6s}
"""
PROBE = {"exec": {"command": ["test", "-e", "/dev/shm/ready"]}, "periodSeconds": 1}
READY_LATE = {"command": ["sh", "-c", "sleep 5; touch /dev/shm/ready; sleep 999"], "readinessProbe": PROBE}


def moment(condition):
    wait_for(condition, timeout=180)
    return time.time()


def ready_at(node, pod):
    return moment(lambda: node.pod_condition(pod, "Ready").get("status") == "True")


def status(node, pod, container=None):
    with FakeKubelet(node.runtime_endpoint) as runtime:
        return runtime.container_status(node.container_id(pod, container))


def calls(proxy, method, pod):
    """When each began and ended."""
    began = ((call.started_at.ToNanoseconds() / 1e9, call) for call in proxy.client.calls(method, pod=pod))
    return [(at, at + call.duration_seconds) for at, call in began]


def slow_start(node, pod):
    """The message of its only such Event."""
    events = [each for each in node.pod_events(pod) if each["reason"] == "SlowStart"]
    assert [each["count"] for each in events] in ([], [1])
    return events[0]["message"] if events else ""


def download(node):
    """CRI-O gets no prefetch, and doesn't tell downloading from unpacking."""
    return "pull" if node.is_crio else "download"


def slow(node, proxy):
    """The first 5 s of its download are prefetched while the sandbox is made, and don't count."""
    image = node.push_image("slow", [26])
    node.link.rate = 2
    created = node.create_pod("slow", image, containers=[READY_LATE]) and time.time()
    prefetched_at = moment(lambda: node.link.in_flight["slow"])
    assert proxy.client.starts.explain("slow").until == "now"
    last_byte = moment(lambda: node.link.bytes_sent("slow") > 25 * 2**20 and not node.link.in_flight["slow"])
    ready = ready_at(node, "slow")
    ((began, ended),) = calls(proxy, "RunPodSandbox", "slow")
    readiness = ready - status(node, "slow").started_at / 1e9
    assert (
        ended - began >= 6,
        (prefetched_at < ended) != node.is_crio and ended < last_byte,
        readiness >= 4.5,
    ) == (True,) * 3
    return {
        "beforeSandbox": began - created,
        "sandbox": ended - began,
        download(node): last_byte - ended,
        "readiness": readiness,
        "total": ready - created,
    }


def missing(node, proxy):
    created = node.create_pod("missing", f"{REGISTRY}/missing:1") and time.time()
    wait_for(lambda: proxy.client.calls("PullImage", pod="missing", failed=True))
    node.push_image("missing")
    ready = ready_at(node, "missing")
    failed, retried = calls(proxy, "PullImage", "missing")
    return {"backoff": retried[0] - failed[1], "total": ready - created}


def staged(node, proxy):
    sidecar = {"name": "mesh", "image": BUSYBOX, "restartPolicy": "Always"}
    setup = {"name": "setup", "image": BUSYBOX, "command": ["sleep", "4"]}
    created = node.create_pod("staged", spec={"initContainers": [setup, sidecar]}) and time.time()
    ready = ready_at(node, "staged")
    ran, mesh, app = (status(node, "staged", name) for name in ("setup", "mesh", "app"))
    seconds = (ran.finished_at - ran.started_at + app.created_at - mesh.started_at) / 1e9
    return {"init": seconds, "total": ready - created}


def hooked(node, proxy):
    hook = {"lifecycle": {"postStart": {"exec": {"command": ["sleep", "6"]}}}}
    node.create_pod("hooked", containers=[hook])
    ready_at(node, "hooked")
    wait_for(lambda: proxy.client.starts.explain("hooked").until == "ready")
    phases = {each.name: each for each in proxy.client.starts.explain("hooked").phases}
    assert phases["kubelet"].seconds >= 6
    assert "postStart" in phases["kubelet"].detail
    assert "readiness" not in phases
    return {}


@pytest.fixture
def start_proxy(node):
    """It ends with its test, or it would write Events for the next one's pods."""
    yield partial(node.start_proxy, kube=True)
    for proxy in node.proxies:
        proxy.kill()


def test_starts_are_explained_to_within_a_second(node, start_proxy, cli):
    proxy = start_proxy("--enable-faults", "--slow-start=10s", policies=SLOW_SANDBOX)
    node.start_kubelet(proxy.endpoint)
    node.create_pod("stuck", containers=[{"readinessProbe": PROBE}])
    with ThreadPoolExecutor() as pool:
        scenes = {
            scene.__name__: pool.submit(scene, node, proxy) for scene in (slow, missing, staged, hooked)
        }
    expected = {pod: scene.result() for pod, scene in scenes.items()}

    wait_for(lambda: "binding to Ready" in node.kubectl("describe", "pod", "slow"))
    assert all(words in slow_start(node, "slow") for words in ("sandbox ", f"{download(node)} ", "went on"))
    wait_for(lambda: "is still starting" in slow_start(node, "stuck"), timeout=60)
    proxy.kill()
    proxy.start()
    wait_for(lambda: "unknown" in slow_start(node, "stuck"))
    node.delete_pod("stuck")
    wait_for(lambda: "to its deletion" in slow_start(node, "stuck"))
    assert [each.until for each in map(start_of_event, node.pod_events("stuck")) if each] == ["deleted"]

    node.delete_all_pods()
    proxy.kill()
    proxy.start()
    for pod, seconds in expected.items():
        found = json.loads(cli("explain", f"default/{pod}", "-o", "json", daemon=proxy).stdout)
        print(cli("explain", pod, daemon=proxy).stdout, seconds)
        phases = {phase["name"]: phase["seconds"] for phase in found["phases"]}
        assert (found["since"], found["until"], "unknown" in phases) == ("binding", "ready", False)
        assert sum(phases.values()) == pytest.approx(found["totalSeconds"])
        phases["total"] = found["totalSeconds"]
        phases.setdefault("beforeSandbox", 0)  # the sandbox's call may come before the news of the binding
        assert {name: phases[name] for name in seconds} == pytest.approx(seconds, abs=1)


def test_a_replica_that_waits_for_its_siblings_pull_is_downloading(node, start_proxy):
    proxy = start_proxy()
    node.start_kubelet(proxy.endpoint)
    image = node.push_image("replica", [8])
    node.link.rate = 0
    for pod in ("one", "two"):
        node.create_pod(pod, image)
        proxy.client.wait_calls("PullImage", pod=pod, timeout_seconds=180)
    node.link.rate = 2
    ready_at(node, "two")
    phases = {phase.name: phase.seconds for phase in proxy.client.starts.explain("two").phases}
    ((began, ended),) = calls(proxy, "PullImage", "two")
    assert phases.get("queued", 0) < 1
    assert sum(phases.get(name, 0) for name in ("download", "unpack", "pull")) > ended - began - 1
    node.link.reset()
    node.delete_all_pods()


def test_a_start_that_goes_past_the_daemon_is_called_unknown(node, start_proxy):
    proxy = start_proxy("--slow-start=6s")
    node.start_kubelet()
    node.create_pod("past", f"{REGISTRY}/absent:1")
    wait_for(lambda: slow_start(node, "past"), timeout=60)
    assert "went on something that criproxy didn't see" in slow_start(node, "past")
    assert "beforeSandbox" not in [phase.name for phase in proxy.client.starts.explain("past").phases]


@pytest.fixture
def cluster(make_cluster):
    with make_cluster(nodes=1, proxy_flags=["--slow-start=1ms"]) as cluster:
        yield cluster


def test_workloads_are_named_and_a_namespaces_user_reads_a_start_from_its_event(cluster):
    image = cluster.push_image("web:1", [4])
    cluster.create_workload("Deployment", "web", image, namespace="shop")
    pod = {"restartPolicy": "Never", "containers": [{"name": "app", "image": BUSYBOX, "command": ["true"]}]}
    cron = {"schedule": "* * * * *", "jobTemplate": {"spec": {"template": {"spec": pod}}}}
    path = "/apis/batch/v1/namespaces/shop/cronjobs"
    cluster.api.create(path, {"metadata": {"name": "report"}, "spec": cron})
    overdue = {"status": {"lastScheduleTime": f"{datetime.now(UTC) - timedelta(minutes=2):%FT%TZ}"}}
    cluster.api.patch(f"{path}/report/status", overdue)
    command = ["--kubeconfig", cluster.namespace_kubeconfig("shop"), "get", "events", "-o", "json"]

    def from_events():
        starts = filter(None, map(start_of_event, json.loads(cluster.kubectl(*command))["items"]))
        return {(each.workload.kind, each.workload.name): each for each in starts if each.until != "now"}

    wait_for(lambda: from_events().keys() == {("Deployment", "web"), ("CronJob", "report")}, timeout=60)
    web, starts = from_events()["Deployment", "web"], cluster.nodes[0].proxy.client.starts
    assert web == starts.explain(web.pod)
    (pulled,) = web.images
    assert (pulled.name, pulled.bytes_total > 4 * 2**20) == (str(image), True)
    assert {each.name for each in starts.sums("workload", namespace="shop").sums} == {"web", "report"}
