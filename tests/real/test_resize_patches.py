"""Whole patches, and the rules that need the API server, under a real kubelet."""

import pytest

from criproxy.node.pressure import FOLDER
from criproxy.testing import FakeKubelet
from tests.features.resize.rig import declined
from tests.features.resize.samples import MI, NEVER_SHRINK, policy
from tests.real.harness.pods import BUSYBOX, NODE_NAME
from tests.real.resizes import SECONDS, START, run_pod, shipped
from tests.waiting import wait_for

__all__ = ["run_pod"]

CPU = policy("new.cpuLimit <= 0.3", name="cpu")
GUARANTEED = {"limits": START["limits"]}


@pytest.fixture(scope="module")
def node(make_node):
    """This containerd forgets how a pod spelt its image."""
    with make_node() as node:
        yield node


@pytest.fixture(scope="module")
def proxy(node):
    proxy = node.start_proxy(kube=True)
    node.start_kubelet(proxy.endpoint)
    yield proxy
    assert proxy.logs("feature.crashed") == []


def test_good_memory_and_bad_cpu_leave_the_cgroup_untouched(run_pod, proxy):
    pod = run_pod("one")
    pod.enforce(CPU)
    pod.resize(cpu="500m", memory="256Mi")
    pod.wait_declined("ResizePolicy cpu declined resizing container app (CPU limit 200m -> 500m)")
    pod.wait_retried()
    assert [(each.verdict, each.judged_as) for each in pod.verdicts] == [("Declined", "Patch")]
    assert [line["judged_as"] for line in pod.logs("resize.declined")] == ["Patch"]

    proxy.kill()
    proxy.start()
    wait_for(lambda: pod.verdicts, "the kubelet's retry", SECONDS)
    pod.wait_retried()
    assert pod.limits == (200, 128)

    pod.enforce()
    pod.wait_resized(500, 256)


@pytest.mark.parametrize("is_sidecar", [False, True], ids=["container", "sidecar"])
def test_one_containers_bad_cpu_leaves_both_cgroups_untouched(run_pod, node, is_sidecar):
    side = {"name": "side", "image": BUSYBOX, "resources": START}
    if is_sidecar:
        pod = run_pod("sidecar", spec={"initContainers": [side | {"restartPolicy": "Always"}]})
    else:
        pod = run_pod("two", containers=[{}, side])
    init = ["side"] if is_sidecar else []
    pod.enforce(policy("new.cpuLimit <= 0.3", name="cpu", match={"containers": ["side"]}))
    pod.patch(
        init,
        app={"limits": {"memory": "100Mi", "cpu": "400m"}},
        side={"limits": {"memory": "256Mi", "cpu": "500m"}},
    )
    pod.wait_declined("declined resizing container side (CPU limit 200m -> 500m)")
    pod.wait_retried()
    assert (pod.limits, pod.limits_of("side")) == ((200, 128), (200, 128))

    pod.patch(init, side={"limits": {"cpu": "300m"}})
    pod.wait_resized(400, 100)
    assert pod.limits_of("side") == (300, 256)
    assert {each.judged_as for each in pod.verdicts} == {"Patch"}


def test_a_pod_with_an_init_container_a_missing_limit_and_a_resize_by_restart(run_pod):
    unlimited = {"requests": {"cpu": "1m", "memory": "32Mi"}, "limits": {"memory": "64Mi"}}
    by_restart = [{"resourceName": "cpu", "restartPolicy": "RestartContainer"}]
    init = {"name": "init", "image": BUSYBOX, "command": ["true"], "resources": START}
    containers = [{}, {"name": "free", "resources": unlimited}, {"name": "jvm", "resizePolicy": by_restart}]
    pod = run_pod("odd", containers=containers, spec={"initContainers": [init]})
    pod.enforce(CPU, policy("true", name="pod", scope="Pod"), policy("true", name="z"))
    pod.patch(app={"limits": {"memory": "256Mi"}}, free={"limits": {"cpu": "500m"}})
    pod.wait_declined("container free (CPU limit unlimited -> 500m)")
    assert pod.limits == (200, 128)

    pod.patch(free={"limits": {"cpu": "300m"}}, jvm={"limits": {"cpu": "500m"}})
    pod.wait_resized(200, 256)
    assert pod.limits_of("free") == (300, 64)
    assert {each.judged_as for each in pod.verdicts} == {"Patch"}


def test_a_patch_that_is_replaced_while_it_is_declined_gets_a_fresh_verdict(run_pod):
    pod = run_pod("replaced")
    pod.enforce(CPU, policy(NEVER_SHRINK, name="memory"))
    pod.resize(cpu="500m", memory="512Mi")
    pod.wait_declined("(CPU limit 200m -> 500m)")
    pod.resize(cpu="600m")
    pod.wait_declined("(CPU limit 200m -> 600m)")
    pod.resize(cpu="300m", memory="100Mi")
    pod.wait_declined("ResizePolicy memory declined")
    assert pod.limits == (200, 128)
    pod.resize(memory="256Mi")
    pod.wait_resized(300, 256)
    assert {each.judged_as for each in pod.verdicts} == {"Patch"}


def test_a_declined_patch_stays_whole_behind_one_that_doesnt_fit_the_node(run_pod, node):
    """The kubelet shows the third patch as in progress while its calls are still those of the first."""
    pod = run_pod("behind", containers=[{}, {"name": "side"}])
    pod.enforce(CPU)
    pod.resize(cpu="500m", memory="256Mi")
    pod.wait_declined("(CPU limit 200m -> 500m)")
    run_pod("neighbour")  # from 1.36 the API server refuses what wouldn't fit an empty node
    allocatable = node.api.get(f"/api/v1/nodes/{NODE_NAME}")["status"]["allocatable"]["memory"]
    huge = {"memory": f"{int(allocatable.removesuffix('Ki')) - 65 * 1024}Ki"}
    pod.patch(app={"limits": {"cpu": "300m"}}, side={"requests": huge, "limits": huge})
    wait_for(lambda: node.pod_condition(pod.name, "PodResizePending"), "the kubelet's refusal", SECONDS)
    pod.wait_retried()
    assert pod.limits == (200, 128)
    pod.patch(side=START)
    pod.wait_resized(300, 256)
    assert {each.judged_as for each in pod.verdicts} == {"Patch"}


def test_the_five_minute_rule_passes_one_whole_patch_and_declines_the_next(run_pod, proxy):
    pod = run_pod("calm", containers=[{}, {"name": "side"}])
    pod.enforce(shipped("five-minutes"))
    larger = {"requests": {"cpu": "155m"}, "limits": {"cpu": "333m", "memory": "200M"}}
    pod.patch(app=larger, side=larger)
    pod.wait_resized(333, 190)
    assert pod.limits_of("side") == (333, 190)
    assert {(each.verdict, each.judged_as) for each in pod.verdicts} == {("Accepted", "Patch")}

    proxy.kill()
    proxy.start()
    wait_for(proxy.client.calls, "the kubelet to reconnect", SECONDS)
    pod.resize(cpu="400m", memory="256Mi")
    pod.wait_declined("once in five minutes")
    pod.wait_retried()
    assert pod.limits == (333, 190)


def test_the_autoscalers_patches_grow_a_pod_at_once_and_shrink_it_when_the_time_is_up(run_pod, node, proxy):
    pod = run_pod(
        "autoscaled", containers=[{}, {"name": "side"}], labels={"example.com/resize": "autoscaled"}
    )
    pod.enforce(shipped("autoscaler"))
    pod.autoscale(126, 109_814_751)
    pod.wait_resized(252, 209)
    pod.autoscale(163, 126_805_489)
    pod.wait_resized(326, 241)

    pod.autoscale(182, 93_633_096)
    pod.wait_declined("five minutes after its last resize")
    pod.wait_retried()
    assert pod.limits == pod.limits_of("side") == (326, 241)
    assert 'patches_total{policy="autoscaler",verdict="declined"} 1.0' in node.proxy_get(proxy)
    pod.enforce(shipped("autoscaler").replace('"5m"', '"8s"'))
    pod.wait_resized(364, 178)
    assert (pod.limits_of("side"), pod.pod_limits) == ((364, 178), (728, 357))
    assert {each.judged_as for each in pod.verdicts} == {"Patch"}


def test_a_pod_policy_holds_whether_or_not_the_kubelet_obeys_the_pods_own_decline(run_pod):
    pod = run_pod("total")
    pod.enforce(policy("new.cpuLimit <= 0.3", name="total", scope="Pod"))
    pod.resize(cpu="500m", memory="256Mi")
    pod.wait_declined("ResizePolicy total declined resizing the pod (CPU limit 200m -> 500m)")
    assert pod.limits == (200, 128)
    pod.resize(cpu="300m")
    pod.wait_resized(300, 256)


def test_memory_for_each_core_is_judged_on_the_target(run_pod):
    pod = run_pod(
        "ratio",
        resources={"requests": {"cpu": "10m", "memory": "32Mi"}, "limits": {"cpu": "20m", "memory": "128Mi"}},
    )
    pod.enforce(shipped("memory-per-core"))
    pod.resize(cpu="125m", memory="1025Mi")
    pod.wait_declined("at most 8Gi")
    pod.resize(memory="1Gi")
    pod.wait_resized(125, 1024)


def test_only_guaranteed_pods(run_pod):
    burstable, guaranteed = run_pod("burstable"), run_pod("guaranteed", resources=GUARANTEED)
    burstable.enforce(shipped("guaranteed-only"))
    burstable.resize(cpu="300m")
    guaranteed.patch(app={"requests": {"cpu": "300m"}, "limits": {"cpu": "300m"}})
    burstable.wait_declined("this one is Burstable")
    guaranteed.wait_resized(300, 128)


def test_the_nodes_labels_and_pressure_and_the_pods_priority(run_pod, node):
    pod = run_pod("ranked", priority=7)
    known = "pod.priority == 7 && target.memoryRequest == quantity('64Mi')"
    # The rule is true whatever the pressure, but only if it is known. A kernel may not tell.
    pressure = "node.pressure.memory <= 100.0" if (FOLDER / "memory").exists() else "true"
    pod.enforce(policy(known, pressure, {"expression": "'open' in node.labels", "message": "it is closed"}))
    pod.resize(cpu="300m")
    pod.wait_declined("it is closed")
    node.kubectl("label", "node", NODE_NAME, "open=yes")
    pod.wait_resized(300, 128)
    assert [each.reason for each in pod.verdicts] == ["it is closed", ""]


def test_labels_are_current_so_removing_one_lifts_a_freeze(run_pod, node):
    pod = run_pod("frozen", labels={"example.com/resize": "frozen"})
    pod.enforce(shipped("freeze"))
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
    wait_for(
        lambda: any(call.method == "Status" for call in proxy.client.calls()), "the kubelet to reconnect"
    )


def test_an_image_is_matched_in_a_pod_that_is_older_than_criproxy(run_pod, node, proxy):
    image = node.push_image("app-jre:1")
    pod = run_pod("pinned", image=f"{image}@{image.manifest.digest}")
    pod.enforce(policy(NEVER_SHRINK, name="jre", match={"images": ["*-jre*"]}))
    proxy.kill()
    (proxy.state_dir / "resizes.json").unlink()
    proxy.start()
    wait_for(proxy.client.calls, "the kubelet to reconnect", SECONDS)
    pod.resize(memory="100Mi")
    pod.wait_declined("ResizePolicy jre declined")

    alone = node.start_proxy(policies=policy(NEVER_SHRINK, name="jre", match={"images": ["*-jre*"]}))
    with FakeKubelet(alone.endpoint) as kubelet:
        assert "jre declined" in declined(kubelet.resize, node.container_id("pinned"), memory_limit=100 * MI)
    alone.kill()


def test_with_the_api_server_stopped_calls_are_judged_one_by_one(run_pod, node, proxy):
    pod = run_pod("cut-off")
    pod.enforce(CPU)
    pod.resize(cpu="500m", memory="256Mi")
    pod.wait_declined("ResizePolicy cpu declined")
    node.stop_apiserver()
    try:
        proxy.restart()
        wait_for(lambda: len(pod.verdicts) == 2, "the kubelet's retry", SECONDS)
        assert [(each.change, each.verdict, each.judged_as) for each in pod.verdicts] == [
            ("memory limit 128Mi -> 256Mi", "Accepted", "Call"),
            ("CPU limit 200m -> 500m", "Declined", "Call"),
        ]
        assert pod.verdicts[0].why_by_call == "the API server isn't showing the pod"
    finally:
        node.start_apiserver()
    assert pod.limits == (200, 256)
