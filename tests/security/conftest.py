import pytest

from tests.security.rig import Meddler, scripted_runtime


@pytest.fixture
def meddler(folder, runtime):
    """Stands before the simulated runtime, at `meddler.path`."""
    meddler = Meddler(runtime.endpoint)
    meddler.path = folder / "meddler.sock"
    with scripted_runtime(meddler.path, meddler):
        yield meddler
