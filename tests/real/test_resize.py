"""Resize policies under a real kubelet. Each test has a pod, and policies, of its own."""

import json
import sys

import pytest

from criproxy.core.endpoints import is_live
from criproxy.testing import FakeKubelet
from tests.features.resize.rig import declined
from tests.features.resize.samples import MI, NEVER_SHRINK, ROOT, SOCKET_PLUGIN, install_example, policy
from tests.waiting import wait_for

START = {"requests": {"cpu": "100m", "memory": "64Mi"}, "limits": {"cpu": "200m", "memory": "128Mi"}}
SECONDS = 180


@pytest.fixture(scope="module")
def proxy(node):
    install_example(node.dir / "site")
    node.namespaces.env["PYTHONPATH"] = str(node.dir / "site")
    proxy = node.start_proxy(kube=True)
    node.start_kubelet(proxy.endpoint)
    yield proxy
    assert proxy.logs("feature.crashed") == []


class Pod:
    def __init__(self, node, proxy, name, **options):
        self.node, self.proxy, self.name = node, proxy, name
        node.run_pod(name, resources=START, **options)

    def enforce(self, *policies):
        self.proxy.write_policy("".join(policies))
        self.proxy.client.reload()

    def resize(self, **limits):
        """As an operator would."""
        patch = {"spec": {"containers": [{"name": "app", "resources": {"limits": limits}}]}}
        self.node.kubectl("patch", "pod", self.name, "--subresource", "resize", "--patch", json.dumps(patch))

    @property
    def limits(self):
        """Millicores and MiB, from the container's cgroup."""
        quota, memory = (
            self.node.container_cgroup(self.name, name)
            for name in ("cpu.cfs_quota_us", "memory.limit_in_bytes")
        )
        return quota // 100, memory // MI

    @property
    def in_progress(self):
        return self.node.pod_condition(self.name, "PodResizeInProgress")

    @property
    def verdicts(self):
        return self.proxy.client.resizes.list(pod=self.name)

    def logs(self, event):
        return [line for line in self.proxy.logs(event) if line["pod"] == f"default/{self.name}"]

    def events(self, reason):
        return [event for event in self.node.pod_events(self.name) if event["reason"] == reason]

    def wait_declined(self, text):
        wait_for(lambda: text in self.in_progress.get("message", ""), f"{text!r} in the status", SECONDS)
        return self.in_progress

    def wait_resized(self, millicores, mebibytes):
        wanted = (millicores, mebibytes)
        wait_for(lambda: self.limits == wanted and not self.in_progress, f"limits of {wanted}", SECONDS)

    def crash(self):
        dead = self.node.crash_container(self.name)

        def is_back():
            status = self.node.container_status(self.name)
            return "running" in status["state"] and dead not in status["containerID"]

        wait_for(is_back, "the container to come back", SECONDS)


@pytest.fixture
def run_pod(node, proxy):
    names = []

    def run(name, **options):
        names.append(name)
        return Pod(node, proxy, name, **options)

    yield run
    for name in names:
        node.delete_pod(name, wait=False)


def test_a_decline_shows_in_the_status_until_the_file_is_edited(run_pod, proxy):
    pod = run_pod("ceiling")
    pod.enforce(policy('new.memoryLimit <= quantity("256Mi")', name="ceiling", message="needs a ticket"))
    pod.resize(memory="256Mi")
    pod.wait_resized(200, 256)

    pod.resize(memory="512Mi")
    condition = pod.wait_declined("needs a ticket")
    assert condition["reason"] == "Error"
    assert (
        "ResizePolicy ceiling declined resizing container app (memory limit 256Mi -> 512Mi)"
        in condition["message"]
    )
    wait_for(lambda: pod.verdicts[-1].count >= 3, "the kubelet's retries", SECONDS)
    assert pod.limits == (200, 256)
    assert len(pod.logs("resize.declined")) == 1
    (event,) = wait_for(lambda: pod.events("ResizeDeclined"), "the Event", SECONDS)
    assert (event["type"], "needs a ticket" in event["message"]) == ("Warning", True)

    proxy.write_policy(policy('new.memoryLimit <= quantity("1Gi")', name="ceiling"))  # and no reload
    pod.wait_resized(200, 512)
    assert [each.verdict for each in pod.verdicts] == ["Accepted", "Declined", "Accepted"]


def test_audit_mode_reports_and_accepts(run_pod, proxy, cli):
    pod = run_pod("audit")
    pod.enforce(policy("new.cpuLimit <= 0.3", name="small", message="too much CPU", mode="Audit"))
    pod.resize(cpu="500m")
    pod.wait_resized(500, 128)
    (row,) = cli("resizes", "--pod=audit", daemon=proxy).stdout.splitlines()[1:]
    assert (
        " ".join(row.split()[1:])
        == "default/audit app CPU limit 200m -> 500m WouldDecline 1 small too much CPU"
    )


def test_a_usage_rule_declines_and_accepts_once_memory_is_freed(run_pod, node):
    pod = run_pod("usage")
    node.kubectl("exec", "usage", "--", "dd", "if=/dev/zero", "of=/dev/shm/ballast", "bs=1M", "count=50")
    headroom = {
        "expression": f"{NEVER_SHRINK} || new.memoryLimit >= usage.memory * 2.0 && usage.cpu < 1.0",
        "messageExpression": '"it uses " + formatMemory(usage.memory)',
    }
    pod.enforce(policy(headroom))
    pod.resize(memory="80Mi")
    pod.wait_declined("it uses 5")
    assert pod.limits == (200, 128)

    node.kubectl("exec", "usage", "--", "rm", "/dev/shm/ballast")
    pod.wait_resized(200, 80)


def test_a_half_applied_resize_can_be_reverted_after_a_restart_of_the_proxy(run_pod, proxy):
    pod = run_pod("revert")
    pod.enforce(policy(NEVER_SHRINK, name="memory"), policy("new.cpuLimit <= 0.3", name="cpu"))
    pod.resize(cpu="500m", memory="256Mi")
    pod.wait_declined("ResizePolicy cpu declined")
    assert pod.limits == (200, 256)

    proxy.kill()
    proxy.start()
    pod.resize(cpu="200m", memory="128Mi")
    pod.wait_resized(200, 128)

    pod.resize(memory="100Mi")
    pod.wait_declined("ResizePolicy memory declined")


def test_a_container_that_crashes_during_a_decline_comes_back(run_pod, node, proxy):
    pod = run_pod("crash")
    pod.enforce(policy('new.memoryLimit <= quantity("128Mi")', name="ceiling"))
    pod.resize(cpu="500m", memory="256Mi")
    pod.wait_declined("ResizePolicy ceiling declined")
    assert node.pod_cgroup("crash", "cpu.cfs_quota_us") == 20_000

    pod.crash()
    assert pod.limits == (200, 256)
    assert node.container_status("crash")["restartCount"] == 1  # no start failed on the way
    rescued, bypassed = (line for line in proxy.client.status().warnings if "default/crash" in line)
    assert "held to 200m instead of 500m" in rescued
    assert "restarted at a size that ResizePolicy ceiling declined (memory limit 128Mi -> 256Mi)" in bypassed
    for reason in ("ResizeRescued", "ResizeBypassed"):
        (event,) = wait_for(lambda reason=reason: pod.events(reason), f"the Event {reason}", SECONDS)
        assert event["type"] == "Warning"

    # Lifting the decline doesn't grow the pod's cgroup, so the next crash needs the rescue too.
    pod.enforce()
    proxy.restart()
    pod.crash()
    assert pod.limits == (200, 256)

    pod.resize(cpu="600m")
    pod.wait_resized(600, 256)
    assert not any("was rescued" in line for line in proxy.client.status().warnings)


def test_the_rescue_follows_a_failed_start_where_the_proxy_sees_no_cgroups(run_pod, proxy):
    pod, usual = run_pod("blind"), proxy.command
    pod.enforce(policy('new.memoryLimit <= quantity("128Mi")'))
    pod.resize(cpu="500m", memory="256Mi")
    pod.wait_declined("declined")
    hide = 'mount -t tmpfs none /sys/fs/cgroup && exec "$@"'
    proxy.command = ["unshare", "--mount", "sh", "-c", hide, "sh", *usual]
    try:
        proxy.restart()
        pod.crash()
    finally:
        proxy.command = usual
        proxy.restart()
    assert pod.limits == (200, 256)
    assert any("cpu.cfs_quota_us: invalid argument" in event["message"] for event in pod.events("Failed"))


def test_labels_are_current_so_removing_one_lifts_a_freeze(run_pod, node):
    pod = run_pod("frozen", labels={"example.com/resize": "frozen"})
    pod.enforce((ROOT / "policies" / "resize" / "freeze.yaml").read_text())
    pod.resize(cpu="300m")
    pod.wait_declined("is frozen")
    node.kubectl("label", "pod", "frozen", "example.com/resize-")
    pod.wait_resized(300, 128)


def test_a_freeze_by_a_later_label_holds_from_the_first_call_after_a_restart(run_pod, node, proxy):
    pod = run_pod("thawing")
    pod.enforce(policy("!('frozen' in pod.labels)", message="it is frozen"))
    container_id = node.container_status("thawing")["containerID"].rpartition("/")[2]
    node.kubectl("label", "pod", "thawing", "frozen=yes")
    proxy.kill()
    proxy.start()
    with FakeKubelet(proxy.endpoint) as hasty:
        assert "it is frozen" in declined(hasty.resize, container_id, cpu_limit=0.15)


def test_the_python_example_plugin(run_pod):
    pod = run_pod("python")
    pod.enforce(policy(plugin={"name": "cooldown", "config": {"seconds": 3600}}))
    pod.resize(memory="256Mi")
    pod.wait_resized(200, 256)
    pod.resize(memory="200Mi")
    pod.wait_declined("its memory was raised less than 3600s ago")
    assert pod.limits == (200, 256)


def test_the_socket_example_plugin_absent_and_then_present(run_pod, node):
    pod, path = run_pod("socket"), node.dir / "budget.sock"
    pod.enforce(policy(plugin={"endpoint": f"unix://{path}", "config": {"mebibytes": 200}}))
    pod.resize(memory="256Mi")
    pod.wait_declined("is unavailable")

    node.spawn("budget", [sys.executable, SOCKET_PLUGIN, path])
    wait_for(lambda: is_live(path), "the plugin to listen")
    pod.wait_resized(200, 256)
    pod.resize(memory="384Mi")
    pod.wait_declined("namespace default has 72Mi of its budget left")
    assert pod.limits == (200, 256)


def test_a_pod_policy_sees_the_pods_size_and_usage(run_pod):
    pod = run_pod("whole", annotations={"example.com/tier": "bronze"})
    rule = {
        "expression": 'new.memoryLimit <= quantity("128Mi") || usage.memory <= 0.0 || usage.cpu < 0.0',
        "messageExpression": '"too large for " + pod.annotations["example.com/tier"]',
    }
    pod.enforce(policy(rule, scope="Pod", mode="Audit"))
    pod.resize(memory="256Mi")
    pod.wait_resized(200, 256)
    (verdict,) = pod.verdicts
    assert (verdict.scope, verdict.change) == ("Pod", "memory limit 128Mi -> 256Mi")
    assert (verdict.verdict, verdict.reason) == ("WouldDecline", "too large for bronze")
    assert verdict.runtime_code == "Unimplemented"
