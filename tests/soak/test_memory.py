"""The soak's check of memory tells a leak from histories that fill."""

import pytest

from benchmarks.features_on import POLICIES
from criproxy.testing import Daemon, FakeKubelet
from tests.soak import usage
from tests.soak.small import with_small_histories

#: As many as the long stretch of a 20-minute run sees.
PODS = 140
#: Each call leaves 16 KiB behind.
LEAK = """
from criproxy.relay.upstream import Upstream
kept, unary = [], Upstream.unary
Upstream.unary = lambda self, call: kept.append(b"x" * 2**14) or unary(self, call)
"""


@pytest.mark.parametrize("leak", ["", LEAK], ids=["sound", "leaking"])
def test_only_a_leak_fails_the_check(folder, runtime, leak):
    daemon, samples = Daemon(folder / "d", runtime.endpoint, policies=POLICIES), []
    with with_small_histories(daemon, leak), FakeKubelet(daemon.endpoint) as kubelet, kubelet.events():
        for number in range(PODS):
            image = f"registry.example/image-{number}:1"
            pod = kubelet.run_pod(f"pod-{number}", image=image, resources={"memory_limit": 2**28})
            kubelet.resize(pod.container_id, memory_limit=2**29)
            kubelet.remove_pod(pod)
            samples.append(usage.heap_mib(daemon.pid))
        assert len(daemon.client.calls("StartContainer", limit=PODS)) < PODS / 2, "its histories are full"
    assert bool(usage.memory_growth(samples, is_warm=True)) == bool(leak), usage.quarters(samples)
