"""Patches of pod-level resources, which the kubelet takes from 1.36."""

import pytest

from tests.features.resize.samples import policy
from tests.real.resizes import SECONDS, START, kubelet_is_at_least, run_pod
from tests.waiting import wait_for

__all__ = ["run_pod"]
__test__ = kubelet_is_at_least(36)

KEEP_REQUEST = policy("new.cpuRequest == old.cpuRequest", name="request")


@pytest.fixture(scope="module")
def proxy(node):
    proxy = node.start_proxy(kube=True)
    node.start_kubelet(proxy.endpoint)
    return proxy


@pytest.mark.parametrize("memory", [100, 256])
@pytest.mark.parametrize("scope", ["Container", "Pod"])
def test_a_patch_is_one_verdict(run_pod, scope, memory):
    pod = run_pod(f"{scope.lower()}-{memory}", resources=None, spec={"resources": START})
    pod.enforce(policy("new.cpuLimit <= 0.3", scope=scope), KEEP_REQUEST)
    pod.patch_whole(cpu="500m", memory=f"{memory}Mi")
    pod.wait_declined("(CPU limit 200m -> 500m)")
    pod.wait_retried()
    assert pod.limits == pod.pod_limits == (200, 128)

    pod.patch_whole(cpu="300m")
    pod.wait_resized(300, memory)
    assert pod.pod_limits == (300, memory)
    assert {(each.judged_as, "request" in each.change) for each in pod.verdicts} == {("Patch", False)}


def test_so_it_is_for_a_pod_whose_start_criproxy_didnt_see(run_pod, proxy):
    pod = run_pod("older", resources=None, spec={"resources": START})
    pod.enforce(policy("new.cpuLimit <= old.cpuLimit", scope="Pod"))
    proxy.kill()
    (proxy.state_dir / "resizes.json").unlink()
    proxy.start()
    wait_for(proxy.client.calls, "the kubelet to reconnect", SECONDS)
    pod.patch_whole(cpu="500m", memory="100Mi")
    pod.wait_declined("the pod (CPU limit 200m -> 500m)")
    assert pod.limits == pod.pod_limits == (200, 128)


def test_a_crash_during_the_decline_takes_the_pod_to_the_containers_new_limits(run_pod):
    pod = run_pod("crash", resources=None, spec={"resources": START})
    pod.enforce(policy("false", scope="Pod"))
    pod.patch_whole(cpu="500m", memory="256Mi")
    pod.wait_declined("declined resizing the pod")
    pod.crash()
    pod.wait_resized(500, 256)
    assert pod.pod_limits == (500, 256)
    wait_for(lambda: pod.events("ResizeBypassed"), "the Event", SECONDS)
