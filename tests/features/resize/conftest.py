import pytest

from tests.features.resize.rig import Rig


@pytest.fixture
def rig(folder, runtime):
    with Rig(folder, runtime) as rig:
        yield rig
