"""The rescue, and restarts at a declined size."""

import pytest

from criproxy.core.cgroups import relative_path
from criproxy.cri.v1 import cri_pb2 as cri
from criproxy.features.resize import cgroups
from criproxy.features.resize.notices import ContainerRescued, RestartedAtDeclinedSize
from criproxy.notices.cluster import ClusterEvent
from criproxy.relay.call import CallError, Code
from tests.features.resize.rig import START, declined, refusal
from tests.features.resize.samples import GI, NEVER_SHRINK, policy

PARENT = "/kubepods/burstable/pod1"
SLICES = "kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod1_a.slice"
GROWN = {"cpu_request": 0.1, "cpu_limit": 0.5, "memory_limit": GI}


def write_cgroup(root, path, quota, period=100_000, hierarchy="cpu"):
    folder = root / hierarchy / path.lstrip("/")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "cpu.cfs_quota_us").write_text(f"{quota}\n")
    (folder / "cpu.cfs_period_us").write_text(f"{period}\n")


@pytest.fixture
def pod(rig):
    """Its growth has been declined in the memory pass."""
    rig.enforce(policy("false", name="freeze"))
    pod = rig.run_pod(containers=["app", "sidecar"], cgroup_parent=PARENT)
    declined(rig.kubelet.resize, pod.container_id, memory_limit=GI)
    return pod


def quota_after_restart(rig, pod, name="app", size=GROWN):
    return rig.resources(rig.kubelet.create_container(pod, name, resources=size)).cpu_quota


def test_the_rescue_changes_the_quota_and_nothing_else(rig, pod):
    write_cgroup(rig.cgroup_root, PARENT, 40_000)
    forwarded = []

    async def watch(call, forward):
        forwarded.append(call.request)
        return await forward(call)

    rig.meddlers["CreateContainer"] = watch
    request = cri.CreateContainerRequest(pod_sandbox_id=pod.sandbox_id, sandbox_config=pod.config)
    config, resources = request.config, request.config.linux.resources
    config.metadata.name, config.metadata.attempt, config.image.image = "app", 1, "registry.example/app:1"
    resources.cpu_quota, resources.cpu_period, resources.memory_limit_in_bytes = 50_000, 100_000, GI
    unknown_field = b"\xfa\x07\x04\xff\xfe\x00!"
    for message in (request, config, config.linux, resources, request.sandbox_config):
        message.MergeFromString(unknown_field)
    rig.kubelet.call("CreateContainer", request)

    resources.cpu_quota = 40_000
    assert cri.CreateContainerRequest.FromString(forwarded[0]) == request
    assert forwarded[0].count(unknown_field) == 5
    (rescue,) = rig.heard(ContainerRescued)
    assert rescue.summary() == "CPU limit held to 400m instead of 500m"
    events = [(event.reason, event.warning) for event in rig.heard(ClusterEvent)]
    assert events[1:] == [("ResizeRescued", True), ("ResizeBypassed", True)]


@pytest.mark.parametrize(
    "pod_quota", [50_000, 90_000, -1, None], ids=["equal", "more", "no limit", "unreadable"]
)
def test_no_rescue_if_the_container_can_start(rig, pod, pod_quota):
    if pod_quota:
        write_cgroup(rig.cgroup_root, PARENT, pod_quota)
    assert quota_after_restart(rig, pod) == 50_000
    assert rig.heard(ContainerRescued) == []
    assert rig.report.warnings == [
        "default/web: container app restarted at a size that ResizePolicy freeze declined "
        "(memory limit 128Mi -> 1Gi); resize it back"
    ]


def test_no_rescue_for_a_pod_that_had_no_decline(rig, pod):
    write_cgroup(rig.cgroup_root, PARENT, 20_000)
    assert quota_after_restart(rig, rig.run_pod("other", cgroup_parent=PARENT)) == 50_000


def test_the_rescue_outlasts_the_policy_the_proxy_and_the_sandbox(rig, pod):
    write_cgroup(rig.cgroup_root, PARENT, 40_000)
    rig.enforce()
    rig.restart()
    assert quota_after_restart(rig, pod, "sidecar") == 40_000
    earlier = cri.RemovePodSandboxRequest(pod_sandbox_id=pod.sandbox_id)
    pod.config.metadata.attempt = 1
    rig.kubelet.run_sandbox(pod)
    rig.kubelet.call("RemovePodSandbox", earlier)
    assert quota_after_restart(rig, pod) == 40_000
    rig.restart()
    assert rig.report.facts["rescued"] == 2
    rig.kubelet.remove_pod(pod)
    assert rig.report.warnings == []


def test_a_pod_level_decline_calls_for_it_too(rig):
    write_cgroup(rig.cgroup_root, PARENT, 20_000)
    rig.enforce(policy("false", scope="Pod"))
    pod = rig.run_pod(cgroup_parent=PARENT)
    declined(rig.kubelet.resize_pod, pod, cpu_limit=0.5)
    assert quota_after_restart(rig, pod) == 20_000


@pytest.mark.parametrize("cores", [0.2, 0.6], ids=["to what it has", "to more"])
def test_a_cpu_resize_ends_the_hold(rig, pod, cores):
    write_cgroup(rig.cgroup_root, PARENT, 20_000)
    quota_after_restart(rig, pod)
    assert rig.report.facts["rescued"] == 1
    rig.enforce()
    rig.kubelet.resize(pod.container_id, cpu_limit=cores)
    assert rig.report.facts["rescued"] == 0


def test_without_the_cgroup_a_refused_start_shows_the_need(rig, pod):
    assert quota_after_restart(rig, pod) == 50_000
    text = 'failed to write "50000": write /sys/fs/cgroup/cpu/pod1/app/cpu.cfs_quota_us: invalid argument'
    rig.fail("StartContainer", CallError(Code.UNKNOWN, text))
    assert refusal(rig.kubelet.start_container, pod.container_id).details() == text
    assert [quota_after_restart(rig, pod) for _ in range(2)] == [20_000, 20_000]


def test_a_restart_at_the_old_size_is_not_reported(rig, pod):
    quota_after_restart(rig, pod, size=START)
    assert rig.heard(RestartedAtDeclinedSize) == rig.report.warnings == []


def test_nor_is_one_after_the_decline_was_lifted(rig, pod):
    rig.enforce()
    rig.kubelet.resize(pod.container_id, memory_limit=GI)
    quota_after_restart(rig, pod)
    assert rig.heard(RestartedAtDeclinedSize) == []


def test_a_container_that_restarted_at_a_declined_size_may_go_back(rig, pod):
    for _ in range(2):
        quota_after_restart(rig, pod)
    assert len(rig.heard(RestartedAtDeclinedSize)) == 1
    rig.enforce(policy(NEVER_SHRINK, "new.cpuLimit >= old.cpuLimit"))
    rig.kubelet.resize(pod.container_id, memory_limit=START["memory_limit"])
    rig.kubelet.resize(pod.container_id, **START)
    assert rig.report.warnings == []


@pytest.mark.parametrize(
    ("parent", "path"),
    [(PARENT, PARENT), (f"/{SLICES}", SLICES), ("kubepods-burstable-pod1_a.slice", SLICES)],
)
@pytest.mark.parametrize("hierarchy", ["cpu", "cpu,cpuacct"])
def test_cgroupfs_and_systemd_parents(tmp_path, parent, path, hierarchy):
    write_cgroup(tmp_path, path, 20_000, 50_000, hierarchy)
    assert cgroups.read_limits(tmp_path, relative_path(parent)).largest_quota(100_000) == 40_000


@pytest.mark.parametrize("parent", ["", "/", "/a/../a", "/absent", "a\0b", "/garbled"])
def test_parents_that_tell_nothing(tmp_path, parent):
    for path, quota in (("", 1000), ("a", 1000), ("garbled", "many")):
        write_cgroup(tmp_path, path, quota)
    assert cgroups.read_limits(tmp_path, relative_path(parent)).largest_quota(100_000) is None
