import math
import mmap

import pytest

from criproxy.cri.v1.cri_pb2 import LinuxContainerResources as Resources
from criproxy.features.resize.current import Current
from criproxy.features.resize.sizes import UNBOUNDED, Size, as_written, stated_size, whole_size
from criproxy.policy.quantities import format_cpu, format_memory
from criproxy.policy.units import parse_quantity
from tests.features.resize.samples import GI, MI


@pytest.mark.parametrize("period", [100_000, 33_333, 10_000])
def test_the_kubelets_rounding_is_undone_exactly(period):
    for millicores in [*range(3, 4100), 255_999]:
        sent = Resources(
            cpu_shares=millicores * 1024 // 1000, cpu_period=period, cpu_quota=millicores * period // 1000
        )
        cores = parse_quantity(f"{millicores}m")
        assert stated_size(sent) == Size(cores, cores)


@pytest.mark.parametrize(
    "resources",
    [
        Resources(),
        Resources(cpu_shares=2, cpu_period=100_000, cpu_quota=-1, memory_limit_in_bytes=-1),
        Resources(memory_limit_in_bytes=2**63 - 4096),
    ],
)
def test_every_spelling_of_nothing_set(resources):
    assert whole_size(resources) == UNBOUNDED


@pytest.mark.parametrize(
    ("update", "size"),
    [
        (Resources(memory_limit_in_bytes=GI), Size(0.1, 0.5, GI)),
        (Resources(cpu_quota=50_000), Size(0.1, 1, MI)),
        (Resources(cpu_period=25_000), Size(0.1, 1, MI)),
        (Resources(cpu_quota=50_000, cpu_period=100_000), Size(0.1, 0.5, MI)),
        (Resources(cpu_quota=-1), Size(0.1, math.inf, MI)),
    ],
)
def test_what_an_update_leaves_out_stays(update, size):
    current = Resources(cpu_shares=102, cpu_period=50_000, cpu_quota=25_000, memory_limit_in_bytes=MI)
    assert Current(whole_size(current), current.cpu_period, True).after(update) == size


def test_a_pods_values_that_were_read_back_from_its_cgroup_are_unchanged():
    written = Size(0.1, 0.2, 100_000_000)
    read_back = Size(0.079, 0.2, 100_000_000 // mmap.PAGESIZE * mmap.PAGESIZE)
    assert as_written(read_back, [written], rounds_quota=True) == written
    assert as_written(Size(0.08, None, 99_000_000), [written], rounds_quota=True) == Size(
        0.08, None, 99_000_000
    )


def test_amounts_are_written_as_in_a_pod():
    counts = (128 * MI, 1536 * MI, 4 * GI, 500_000_000, 12_345, 0, math.inf)
    assert [*map(format_memory, counts)] == ["128Mi", "1536Mi", "4Gi", "500M", "12345", "0", "unlimited"]
    assert [*map(format_cpu, (0.1, 2, 1.5, 0, math.inf))] == ["100m", "2", "1500m", "0", "unlimited"]


def test_a_new_period_is_judged_beside_the_largest_quota():
    current = Current(Size(cpu_limit=(2**63 - 1) / 1000), period=1000, takes_quota=True)
    assert current.after(Resources(cpu_period=2000)).cpu_limit == pytest.approx(2**62 / 1000)
