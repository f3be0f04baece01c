"""Resizes on a runtime with CRI-O's manner."""

import json

import pytest

from criproxy import testing
from criproxy.cri.v1 import cri_pb2 as cri
from tests.features.resize.rig import declined
from tests.features.resize.samples import MI, NEVER_SHRINK, policy


@pytest.fixture
def runtime(folder):
    with testing.SimulatedRuntime(folder / "runtime.sock", crio=True) as runtime:
        yield runtime


def restart_all(rig):
    rig.runtime.stop()
    rig.runtime.start()
    rig.restart()


def test_a_shrink_is_seen_although_the_runtime_has_forgotten_the_growth(rig):
    pod = rig.run_pod()
    rig.kubelet.resize(pod.container_id, memory_limit=512 * MI)
    restart_all(rig)
    assert rig.resources(pod.container_id).memory_limit_in_bytes == 128 * MI
    rig.enforce(policy(NEVER_SHRINK))
    for size in (256 * MI, 128 * MI):
        assert "512Mi ->" in declined(rig.kubelet.resize, pod.container_id, memory_limit=size)


def test_the_cgroup_tells_of_a_growth_that_went_around_us(rig):
    async def with_cgroup(call, forward):
        reply = await forward(call)
        spec = {"runtimeSpec": {"linux": {"cgroupsPath": "kubepods-pod1.slice:crio:app"}}}
        reply.body += cri.ContainerStatusResponse(info={"info": json.dumps(spec)}).SerializeToString()
        return reply

    pod = rig.run_pod()
    (scope := rig.cgroup_root / "kubepods.slice/kubepods-pod1.slice/crio-app.scope").mkdir(parents=True)
    (scope / "memory.max").write_text(f"{512 * MI}\n")
    (scope / "cpu.max").write_text("20000 100000\n")
    rig.meddlers["ContainerStatus"] = with_cgroup
    rig.enforce(policy(NEVER_SHRINK))
    assert "(memory limit 512Mi -> 256Mi)" in declined(
        rig.kubelet.resize, pod.container_id, memory_limit=256 * MI
    )


@pytest.mark.parametrize(
    ("pattern", "matches"), [("docker.io/*", False), ("registry.example/*", True), ("app:*", True)]
)
def test_a_short_name_is_from_where_the_runtime_found_it(rig, pattern, matches):
    pod = rig.run_pod(image="app:1")
    rig.enforce(policy("false", match={"images": [pattern]}, mode="Audit"))
    rig.kubelet.resize(pod.container_id, memory_limit=256 * MI)
    assert bool(rig.history) == matches
