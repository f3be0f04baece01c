import tempfile
from pathlib import Path

import pytest

from criproxy.testing import Daemon, FakeKubelet, SimulatedRuntime
from tests import forking
from tests.features.faults.documents import document


@pytest.fixture(scope="module")
def shared():
    """Starting a daemon takes longer than most of these tests, so those of a file share one."""
    with (
        tempfile.TemporaryDirectory(prefix="cp") as folder,
        SimulatedRuntime(Path(folder, "runtime.sock")) as runtime,
        Daemon(folder, runtime.endpoint, "--enable-faults", spawn=forking.spawn) as daemon,
    ):
        yield runtime, daemon


@pytest.fixture
def simulator(shared):
    return shared[0]


@pytest.fixture
def daemon(shared):
    yield shared[1]
    shared[1].client.faults.reset()
    assert shared[1].logs("feature.crashed") == []


@pytest.fixture
def faults(daemon):
    return daemon.client.faults


@pytest.fixture
def kubelet(daemon):
    with FakeKubelet(daemon.endpoint) as kubelet:
        yield kubelet


@pytest.fixture
def arm(faults):
    """`arm("name", "PullImage", hold=True)`, with the spec's keys as a file spells them."""
    return lambda *arguments, **spec: faults.apply(document(*arguments, **spec))[0]
