"""Resize policies under a real kubelet, with the API server and without."""

import sys

import pytest

from criproxy.core.endpoints import is_live
from tests.features.resize.samples import NEVER_SHRINK, SOCKET_PLUGIN, install_example, policy
from tests.real.harness import api
from tests.real.harness.pods import BUSYBOX, NODE_NAME
from tests.real.harness.programs import INSTALLED_CONTAINERD
from tests.real.resizes import SECONDS, START, run_pod
from tests.waiting import wait_for

__all__ = ["run_pod"]


@pytest.fixture(scope="module")
def node(node):
    install_example(node.dir / "site")
    node.namespaces.env["PYTHONPATH"] = str(node.dir / "site")
    node.start_control_plane()
    return node


@pytest.fixture(scope="module", params=["Patch", "Call"])
def proxy(node, request):
    """For Call, the API server is down for the proxy alone, since the kubelet must still get patches."""
    if request.param == "Patch":
        proxy = node.start_proxy(kube=True)
    else:
        dead = node.dir / "dead.kubeconfig"
        dead.write_text(node.node_kubeconfig.read_text().replace(api.URL, f"{api.URL[:-1]}4"))
        proxy = node.start_proxy("--kubeconfig", str(dead), "--node-name", NODE_NAME)
    proxy.judged_as, proxy.suffix = request.param, f"-{request.param.lower()}"
    node.start_kubelet(proxy.endpoint)
    yield proxy
    proxy.kill()
    assert proxy.logs("feature.crashed") == []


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
    if proxy.judged_as == "Patch":
        (event,) = wait_for(lambda: pod.events("ResizeDeclined"), "the Event", SECONDS)
        assert (event["type"], "needs a ticket" in event["message"]) == ("Warning", True)

    proxy.write_policy(policy('new.memoryLimit <= quantity("1Gi")', name="ceiling"))  # and no reload
    pod.wait_resized(200, 512)
    assert [each.verdict for each in pod.verdicts] == ["Accepted", "Declined", "Accepted"]
    assert {each.judged_as for each in pod.verdicts} == {proxy.judged_as}


def test_audit_mode_reports_and_accepts(run_pod, proxy, cli):
    pod = run_pod("audit")
    pod.enforce(policy("new.cpuLimit <= 0.3", name="small", message="too much CPU", mode="Audit"))
    pod.resize(cpu="500m")
    pod.wait_resized(500, 128)
    (row,) = cli("resizes", f"--pod={pod.name}", daemon=proxy).stdout.splitlines()[1:]
    assert (
        " ".join(row.split()[1:])
        == f"default/{pod.name} app CPU limit 200m -> 500m WouldDecline 1 small too much CPU"
    )


def test_a_usage_rule_declines_and_accepts_once_memory_is_freed(run_pod, node):
    pod = run_pod("usage")
    node.kubectl("exec", pod.name, "--", "dd", "if=/dev/zero", "of=/dev/shm/ballast", "bs=1M", "count=50")
    headroom = {
        "expression": f"{NEVER_SHRINK} || new.memoryLimit >= usage.memory * 2.0 && usage.cpu < 1.0",
        "messageExpression": '"it uses " + formatMemory(usage.memory)',
    }
    pod.enforce(policy(headroom))
    pod.resize(memory="80Mi")
    pod.wait_declined("it uses 5")
    assert pod.limits == (200, 128)

    node.kubectl("exec", pod.name, "--", "rm", "/dev/shm/ballast")
    pod.wait_resized(200, 80)


def test_a_declined_resize_can_be_reverted_after_a_restart_of_the_proxy(run_pod, proxy):
    pod = run_pod("revert")
    pod.enforce(policy(NEVER_SHRINK, name="memory"), policy("new.cpuLimit <= 0.3", name="cpu"))
    pod.resize(cpu="500m", memory="256Mi")
    pod.wait_declined("ResizePolicy cpu declined")
    assert pod.limits == (200, 128 if proxy.judged_as == "Patch" else 256)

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
    assert node.pod_cgroup(pod.name, "cpu.cfs_quota_us") == 20_000

    pod.crash()
    assert pod.limits == pod.pod_limits == (200, 256)
    assert node.container_status(pod.name)["restartCount"] == 1  # no start failed on the way
    rescued, bypassed = (line for line in proxy.client.status().warnings if "default/crash" in line)
    assert "held to 200m instead of 500m" in rescued
    assert "restarted at a size that ResizePolicy ceiling declined (memory limit 128Mi -> 256Mi" in bypassed
    for reason in ("ResizeRescued", "ResizeBypassed") if proxy.judged_as == "Patch" else ():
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


@pytest.mark.parametrize("is_sidecar", [False, True], ids=["container", "sidecar"])
def test_a_resize_by_restart_goes_through_whole_and_is_reported(run_pod, proxy, is_sidecar):
    by_restart = [{"resourceName": "memory", "restartPolicy": "RestartContainer"}]
    jvm = {"name": "jvm", "image": BUSYBOX, "resources": START, "resizePolicy": by_restart}
    if is_sidecar:
        pod = run_pod("sidecar", spec={"initContainers": [jvm | {"restartPolicy": "Always"}]})
    else:
        pod = run_pod("restart", containers=[{}, jvm])
    pod.enforce(policy('new.memoryLimit <= quantity("256Mi")', name="total", scope="Pod"))
    pod.patch(["jvm"] if is_sidecar else [], jvm={"limits": {"memory": "512Mi", "cpu": "300m"}})
    pod.wait_restarted("jvm", 300, 512)
    wait_for(lambda: pod.pod_limits == (500, 640), "the pod's cgroup to follow", SECONDS)
    assert [line["policy"] for line in pod.logs("resize.bypassed")] == ["total"]
    assert {(each.verdict, each.judged_as) for each in pod.verdicts} == {("Accepted", proxy.judged_as)}
    if proxy.judged_as == "Patch":
        (event,) = wait_for(lambda: pod.events("ResizeBypassed"), "the Event", SECONDS)
        assert "total declined resizing the pod (memory limit 256Mi -> 640Mi)" in event["message"]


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


def test_the_python_example_plugin(run_pod):
    """An API server that is down is waited for once, for as long as a plugin's timeout."""
    pod = run_pod("python")
    pod.enforce(policy(plugin={"name": "cooldown", "config": {"seconds": 3600}}, timeout="5s"))
    pod.resize(memory="256Mi")
    pod.wait_resized(200, 256)
    pod.resize(memory="200Mi")
    pod.wait_declined("its memory was raised less than 3600s ago")
    assert pod.limits == (200, 256)


def test_the_socket_example_plugin_absent_and_then_present(run_pod, node, proxy):
    pod, path = run_pod("socket"), node.dir / f"budget{proxy.suffix}.sock"
    pod.enforce(policy(plugin={"endpoint": f"unix://{path}", "config": {"mebibytes": 200}}))
    pod.resize(memory="256Mi")
    pod.wait_declined("is unavailable")

    node.spawn(path.stem, [sys.executable, SOCKET_PLUGIN, path])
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
    assert verdict.runtime_code == ("Unimplemented" if pod.node.runtime in INSTALLED_CONTAINERD else "OK")
