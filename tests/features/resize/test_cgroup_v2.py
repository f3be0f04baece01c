"""What cgroup v2 and systemd do to a pod's size. tests/vm has the same cases on a real kernel."""

import math

import pytest

from criproxy.features.resize.notices import ContainerCapped, ContainerRescued
from criproxy.notices.cluster import ClusterEvent
from criproxy.relay.call import CallError, Code
from criproxy.testing.kubelet import FakePod
from tests.features.resize.rig import START, declined, refusal
from tests.features.resize.samples import GI, MI, policy

PARENT = "kubepods-pod1.slice"
#: 100m, after its way through a weight.
REQUEST_READ_BACK = 0.079


def write_cgroup(rig, **files):
    (folder := rig.cgroup_root / "kubepods.slice" / PARENT).mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name.replace("_", ".")).write_text(f"{text}\n")


@pytest.mark.parametrize(("exact", "rounded"), [(0.255, 0.26), (0.011, 0.02), (1.001, 1.01), (0.57, 0.57)])
def test_a_quota_that_reads_back_rounded_is_no_change(rig, exact, rounded):
    pod = rig.run_pod(resources=START | {"cpu_limit": 0.01})
    rig.enforce(policy(f"new.cpuLimit <= {exact}", scope="Pod"))
    rig.kubelet.resize_pod(pod, **START | {"cpu_limit": exact})
    rig.kubelet.resize_pod(pod, **START | {"cpu_limit": rounded, "memory_limit": 256 * MI})
    assert rig.history[-1].resize.new.cpu_limit == exact
    declined(rig.kubelet.resize_pod, pod, cpu_limit=rounded + 0.01)


def test_growing_to_the_rounded_value_is_a_change_unless_the_pod_is_on_v2(rig):
    one, two = (rig.run_pod(name) for name in ("v1", "v2"))
    rig.enforce(policy("new.cpuLimit <= 0.255", scope="Pod"))
    rig.kubelet.resize_pod(one, **START | {"cpu_limit": 0.255})
    declined(rig.kubelet.resize_pod, one, **START | {"cpu_limit": 0.26})
    rig.kubelet.resize_pod(two, **START | {"cpu_limit": 0.255, "cpu_request": REQUEST_READ_BACK})
    rig.kubelet.resize_pod(two, **START | {"cpu_limit": 0.26})  # it sets the shares again


def test_a_container_that_its_pod_caps_is_reported_until_the_pod_grows(rig):
    rig.enforce(policy("false"))
    pod = rig.run_pod(cgroup_parent=PARENT)
    declined(rig.kubelet.resize, pod.container_id, memory_limit=GI)
    write_cgroup(rig, cpu_max="20000 100000")
    again = rig.kubelet.create_container(pod, resources=START | {"cpu_limit": 0.5})
    assert rig.resources(again).cpu_quota == 50_000
    assert (len(rig.heard(ContainerCapped)), rig.heard(ContainerRescued)) == (1, [])
    assert "ResizeCapped" in [event.reason for event in rig.heard(ClusterEvent)]
    rig.restart()
    assert "CPU limit of 500m, but a declined resize left its pod capped at 200m" in rig.report.warnings[0]
    rig.enforce()
    rig.kubelet.resize_pod(pod, cpu_limit=0.5)
    assert rig.report.warnings == []


@pytest.mark.parametrize(
    ("cgroup", "limits"),
    [
        ({}, (math.inf, math.inf)),
        ({"cpu_max": "max 100000", "memory_max": "max"}, (math.inf, math.inf)),
        ({"cpu_max": "20000 100000", "memory_max": 128 * MI}, (0.2, 128 * MI)),
    ],
    ids=["unreadable", "unlimited", "an ephemeral container"],
)
def test_one_unlimited_container_makes_its_pod_unlimited(rig, cgroup, limits):
    write_cgroup(rig, **cgroup)
    pod = rig.kubelet.run_sandbox(FakePod.named("web", resources=START, cgroup_parent=PARENT))
    rig.kubelet.create_container(pod, resources=START)
    rig.kubelet.create_container(pod, "free", resources={"cpu_request": 0.1})
    rig.enforce(policy("true", scope="Pod"))
    rig.kubelet.resize_pod(pod, cpu_request=0.3)
    old = rig.history[-1].resize.old
    assert (old.cpu_limit, old.memory_limit) == limits


@pytest.mark.parametrize(("message", "goes_ahead"), [("not implemented yet", True), ("it broke", False)])
def test_containerd_2_2_says_unimplemented_in_words(rig, message, goes_ahead):
    pod = rig.run_pod()
    rig.enforce(policy("true", scope="Pod"))
    rig.fail("UpdatePodSandboxResources", CallError(Code.UNKNOWN, message))
    for size in (256 * MI, GI):
        assert refusal(rig.kubelet.resize_pod, pod, memory_limit=size).details() == message
    assert rig.history[-1].resize.old.memory_limit == (256 if goes_ahead else 128) * MI
