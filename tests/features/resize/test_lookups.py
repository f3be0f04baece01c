"""Usage and annotations: fetched late, once, and within the policy's time."""

import pytest

from criproxy.cri.v1 import cri_pb2 as cri
from criproxy.features.resize import lookups
from criproxy.relay.call import CallError, Code, Reply
from tests.features.resize.rig import declined, failed
from tests.features.resize.samples import GI, MI, NEVER_SHRINK, policy

HEADROOM = f"{NEVER_SHRINK} || new.memoryLimit >= usage.memory * 1.2"


def test_usage_is_fetched_only_when_a_rule_gets_to_it_and_then_once(rig):
    rig.enforce(policy(HEADROOM, name="a"), policy(HEADROOM, f"{NEVER_SHRINK} || usage.cpu < 1.0", name="b"))
    app = rig.run_pod().container_id
    rig.kubelet.resize(app, memory_limit=GI)
    assert rig.runtime.calls("ContainerStats") == rig.runtime.calls("PodSandboxStatus") == []
    rig.runtime.set_usage(app, memory_bytes=500 * MI)
    declined(rig.kubelet.resize, app, memory_limit=512 * MI)
    rig.runtime.set_usage(app, memory_bytes=100 * MI)
    rig.kubelet.resize(app, memory_limit=512 * MI)
    assert len(rig.runtime.calls("ContainerStats")) == 2


def test_another_error_doesnt_hide_the_need_for_usage(rig):
    rig.enforce(policy("pod.labels.absent == 'x' || usage.memory > 0.0"))
    rig.kubelet.resize(rig.run_pod().container_id, memory_limit=GI)
    assert len(rig.runtime.calls("ContainerStats")) == 1


def test_usage_that_is_unknown_is_not_taken_for_zero(rig):
    rig.enforce(policy(HEADROOM))
    app = rig.run_pod().container_id

    async def nothing(call, forward):
        return Reply(b"")

    rig.meddlers["ContainerStats"] = nothing
    message = failed(rig.kubelet.resize, app, memory_limit=MI)
    assert message.endswith("usage.memory is unknown, because the runtime reports none")
    rig.fail("ContainerStats", CallError(Code.UNIMPLEMENTED, "no statistics"))
    assert "no statistics" in failed(rig.kubelet.resize, app, memory_limit=MI)


def test_each_policy_waits_for_its_own_timeout(rig):
    app = rig.run_pod().container_id
    rig.hang("ContainerStats")
    hasty = policy(HEADROOM, name="a", timeout="20ms", failurePolicy="Ignore")
    rig.enforce(hasty, policy(HEADROOM, name="b", timeout="40ms"), policy("true", name="c"))
    assert "ResizePolicy b " in failed(rig.kubelet.resize, app, memory_limit=MI)
    assert "timed out waiting for the runtime to tell usage.memory" in rig.history[0].remarks[0].reason


def test_cpu_is_sampled_if_the_runtime_has_no_rate_yet(rig, monkeypatch):
    monkeypatch.setattr(lookups, "CPU_SAMPLE_SECONDS", 0)
    samples = iter([(1_000, 5_000), (3_000, 8_000)])

    async def counter_only(call, forward):
        reply = cri.ContainerStatsResponse()
        reply.stats.cpu.timestamp, reply.stats.cpu.usage_core_nano_seconds.value = next(samples)
        reply.stats.cpu.usage_nano_cores.value = 0
        return Reply(reply.SerializeToString())

    rig.meddlers["ContainerStats"] = counter_only
    rig.enforce(policy({"expression": "false", "messageExpression": "formatCpu(usage.cpu)"}))
    assert declined(rig.kubelet.resize, rig.run_pod().container_id, cpu_limit=1).endswith(": 1500m")


@pytest.mark.parametrize("has_pod_stats", [True, False])
def test_a_pods_usage_covers_its_containers(rig, has_pod_stats):
    if not has_pod_stats:
        rig.fail("PodSandboxStats", CallError(Code.UNIMPLEMENTED, ""))
    pod = rig.run_pod(containers=["a", "b"])
    rig.run_pod("neighbour")
    both = "formatMemory(usage.memory) + ' ' + formatCpu(usage.cpu)"
    rig.enforce(policy({"expression": "false", "messageExpression": both}, scope="Pod"))
    assert declined(rig.kubelet.resize_pod, pod, memory_limit=GI).endswith(": 16Mi 20m")
