"""A few scenes of the twin test, each on two nodes. `python -m tests.twin` plays any number."""

import pytest

from tests.real.harness import why_unavailable
from tests.twin.compare import compare
from tests.twin.generate import generate


@pytest.mark.parametrize(
    ("seed", "acts"),
    [(3, ["hoarder"]), (9, ["overtaking", "moving_tag"]), (56, ["replacement", "stranger"])],
)
def test_criproxy_changes_only_when_bytes_arrive(seed, acts):
    if reason := why_unavailable(generate(seed).settings.containerd):
        pytest.skip(reason)
    report = compare(seed)
    assert report.scene.acts == acts
    assert not report.faults, report.text(verbose=True)
    assert any(str(value).startswith("ran") for value in report.other.facts.values())
