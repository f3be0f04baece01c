"""Verdicts on whole pods, with the calls in the order of kubelet 1.36."""

import grpc
import pytest

from criproxy.features.resize.notices import ResizeAccepted
from criproxy.relay.call import CallError, Code
from criproxy.testing.kubelet import FakePod
from tests.features.resize.rig import START, declined, failed, refusal
from tests.features.resize.samples import GI, MI, NEVER_SHRINK, policy

SANDBOX = "UpdatePodSandboxResources"
CONTAINER = "UpdateContainerResources"
CEILING = policy("new.memoryLimit <= quantity('1Gi')", "new.cpuLimit <= 1.0", name="ceiling", scope="Pod")
NO_SHRINK = policy(NEVER_SHRINK, name="no-shrink", scope="Pod")


class Resizer:
    """Brings a pod of one container to a size. A step that fails ends the attempt, and nothing is undone."""

    def __init__(self, rig, pod, with_container=True):
        self._rig, self._pod = rig, pod
        self.pod_size, self.container_size = dict(START), dict(START) if with_container else None

    def to(self, **change):
        wanted = START | change
        for fields in (["memory_limit"], ["cpu_limit", "cpu_request"]):
            for field in fields:
                if wanted[field] > self.pod_size[field]:
                    self._sandbox({field: wanted[field]})
            if self.container_size:
                size = self.container_size | {field: wanted[field] for field in fields}
                if size != self.container_size:
                    self._rig.kubelet.resize(self._pod.container_id, **size)
                    self.container_size = size
            for field in reversed(fields):
                if wanted[field] < self.pod_size[field]:
                    self._sandbox({field: wanted[field]})

    def _sandbox(self, change):
        try:
            self._rig.kubelet.resize_pod(self._pod, **self.pod_size | change)
        except grpc.RpcError as error:
            if error.code() is not grpc.StatusCode.UNIMPLEMENTED:
                raise
        self.pod_size |= change


def updates(rig):
    return "".join({SANDBOX: "S", CONTAINER: "C"}.get(call.method, "") for call in rig.runtime.calls())


def test_growth_within_the_ceiling_is_judged_call_by_call(rig):
    rig.enforce(CEILING)
    Resizer(rig, rig.run_pod()).to(memory_limit=GI, cpu_limit=1, cpu_request=0.5)
    assert updates(rig) == "SCSSC"
    assert [entry.resize.change for entry in rig.history] == [
        "memory limit 128Mi -> 1Gi",
        "CPU limit 200m -> 1",
        "CPU request 100m -> 500m",
    ]


def test_growth_past_it_stops_before_any_container_changes(rig):
    rig.enforce(CEILING)
    message = declined(Resizer(rig, rig.run_pod()).to, memory_limit=2 * GI)
    assert message.startswith("ResizePolicy ceiling declined resizing the pod (memory limit 128Mi -> 2Gi)")
    assert updates(rig) == ""


def test_a_resize_with_no_container_call(rig):
    rig.enforce(CEILING, policy("false", name="containers"))
    resizer = Resizer(rig, rig.run_pod(), with_container=False)
    resizer.to(memory_limit=GI)
    assert "1Gi -> 2Gi" in declined(resizer.to, memory_limit=2 * GI)
    assert updates(rig) == "S"


def test_a_declined_shrink_has_changed_the_container_which_may_go_back(rig):
    rig.enforce(NO_SHRINK, policy("new.memoryLimit <= old.memoryLimit", name="no-growth"))
    pod = rig.run_pod()
    resizer = Resizer(rig, pod)
    declined(resizer.to, memory_limit=64 * MI)
    assert rig.resources(pod.container_id).memory_limit_in_bytes == 64 * MI
    resizer.to()
    assert rig.resources(pod.container_id).memory_limit_in_bytes == 128 * MI


@pytest.mark.parametrize(
    "blocker",
    [CEILING, policy("new.cpuLimit <= 1.0"), policy("new.memoryLimit <= old.memoryLimit")],
    ids=range(3),
)
def test_the_pod_may_go_back_wherever_its_resize_was_stopped(rig, blocker):
    rig.enforce(
        blocker,
        NO_SHRINK,
        policy(NEVER_SHRINK, name="z"),
        policy("new.cpuLimit >= old.cpuLimit", name="y", scope="Pod"),
    )
    resizer = Resizer(rig, rig.run_pod())
    for _ in range(2):
        declined(resizer.to, memory_limit=GI, cpu_limit=2)
    rig.now += 3600
    rig.restart()
    resizer.to()
    assert resizer.pod_size == resizer.container_size == START
    declined(resizer.to, memory_limit=64 * MI)


def test_unimplemented_is_returned_as_it_is_and_the_size_moves_on(rig):
    rig.enforce(NO_SHRINK)
    rig.fail(SANDBOX, CallError(Code.UNIMPLEMENTED, "unknown method"))
    pod = rig.run_pod()
    error = refusal(rig.kubelet.resize_pod, pod, memory_limit=GI)
    assert (error.code(), error.details()) == (grpc.StatusCode.UNIMPLEMENTED, "unknown method")
    assert "1Gi -> 512Mi" in declined(rig.kubelet.resize_pod, pod, memory_limit=512 * MI)


def test_any_other_error_leaves_the_size_as_it_was(rig):
    rig.enforce(NO_SHRINK)
    pod = rig.run_pod()
    rig.fail(SANDBOX, CallError(Code.UNKNOWN, "no"))
    refusal(rig.kubelet.resize_pod, pod, memory_limit=GI)
    assert "128Mi -> 64Mi" in declined(rig.kubelet.resize_pod, pod, memory_limit=64 * MI)


def test_the_kubelets_rollback_passes_and_its_retries_are_counted(rig):
    rig.enforce(NO_SHRINK)
    pod = rig.run_pod(resources=START | {"memory_limit": 100_000_000})
    for _ in range(3):
        rig.kubelet.resize_pod(pod, memory_limit=GI)
        rig.kubelet.resize_pod(pod, memory_limit=99_999_744)  # as the cgroup has it, in whole pages
    assert [notice.change for notice in rig.heard(ResizeAccepted)] == [
        "memory limit 100M -> 1Gi",
        "memory limit 1Gi -> 100M",
    ]
    rig.kubelet.resize_pod(pod, memory_limit=GI)
    rig.restart()
    rig.kubelet.resize_pod(pod, memory_limit=100_000_000)


@pytest.mark.parametrize("since", ["time has passed", "a container has changed"])
def test_a_later_return_to_the_old_size_is_no_rollback(rig, since):
    rig.enforce(NO_SHRINK)
    pod = rig.run_pod()
    rig.kubelet.resize_pod(pod, memory_limit=GI)
    if since == "time has passed":
        rig.now += 31
    else:
        rig.kubelet.resize(pod.container_id, memory_limit=GI)
    declined(rig.kubelet.resize_pod, pod, **START)


def test_a_quick_undo_passes_for_a_rollback_but_its_container_is_still_judged(rig):
    rig.enforce(policy("new.memoryLimit <= old.memoryLimit"))
    resizer = Resizer(rig, rig.run_pod())
    resizer.to(memory_limit=64 * MI)
    for _ in range(2):
        declined(resizer.to)


def test_an_unknown_old_size_matters_only_to_a_rule_that_needs_it(rig):
    pod = rig.run_pod_unseen()
    rig.enforce(NO_SHRINK)
    message = failed(rig.kubelet.resize_pod, pod, **START)
    assert "memory limit unknown -> 128Mi" in message
    assert "old.memoryLimit is unknown, because criproxy has not seen this pod's size" in message
    rig.enforce(CEILING)
    rig.kubelet.resize_pod(pod, **START)
    rig.enforce(NO_SHRINK)
    assert "128Mi -> 64Mi" in declined(rig.kubelet.resize_pod, pod, memory_limit=64 * MI)


def test_sizes_seen_before_any_policy_and_before_a_restart_count(rig):
    created, resized = rig.run_pod(), rig.run_pod_unseen()
    rig.kubelet.resize_pod(resized, memory_limit=GI)
    rig.restart()
    rig.enforce(NO_SHRINK)
    assert "128Mi -> 64Mi" in declined(rig.kubelet.resize_pod, created, memory_limit=64 * MI)
    assert "1Gi -> 64Mi" in declined(rig.kubelet.resize_pod, resized, memory_limit=64 * MI)


def test_no_change_a_missing_sandbox_and_a_missing_runtime_get_no_decline(rig):
    rig.enforce(policy("false", scope="Pod"))
    pod, ghost = rig.run_pod(), FakePod.named("ghost")
    rig.kubelet.resize_pod(pod, **START)
    ghost.sandbox_id = "unheard-of"
    assert refusal(rig.kubelet.resize_pod, ghost, **START).code() is grpc.StatusCode.NOT_FOUND
    rig.runtime.stop()
    assert refusal(rig.kubelet.resize_pod, pod, memory_limit=GI).code() is grpc.StatusCode.UNAVAILABLE
    assert rig.report.facts["podsTracked"] == 1
