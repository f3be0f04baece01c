"""A pull that a fault keeps shows in `criproxy pulls`."""

from contextlib import closing

import pytest

from criproxy.testing import FakePod
from tests.waiting import wait_for


@pytest.mark.parametrize(
    ("spec", "summary"),
    [
        ({"hold": True}, "held by fault gate"),
        ({"delay": "1h"}, "delayed by fault gate"),
        ({"hold": True, "when": "After"}, "held by fault gate, after the runtime pulled it"),
    ],
)
@pytest.mark.parametrize("end", ["release", "delete", "cancel"])
def test_it_is_listed_until_it_is_let_go(arm, faults, kubelet, daemon, spec, summary, end):
    arm("gate", "PullImage", "ListImages", **spec)
    call = kubelet.start_pull("r.example/app:1", pod=FakePod.named("default/web"))
    kubelet.start_call("ListImages")
    faults.wait("gate", 2)
    (pull,) = daemon.client.pulls.list(pod="default/w*")
    assert (pull.image, pull.state, pull.summary) == ("r.example/app:1", "held", summary)
    assert daemon.client.pulls.list() == [pull]
    call.cancel() if end == "cancel" else getattr(faults, end)("gate")
    wait_for(lambda: call.done() and daemon.client.pulls.list() == [])


def test_it_wakes_an_idle_watch_and_shows_in_the_table(arm, kubelet, daemon, cli):
    arm("gate", "PullImage", hold=True)
    with closing(daemon.client.pulls.watch()) as frames:
        assert list(next(frames)) == []
        kubelet.start_pull("app:1")
        assert [pull.state for pull in next(filter(None, frames))] == ["held"]
    assert "held by fault gate" in cli("pulls", daemon=daemon).stdout


def test_a_batch_shows_it_for_its_own_image_only(arm, daemon):
    arm("gate", "PullImage", hold=True)
    with closing(daemon.client.pulls.pull(["a:1", "b:1"], serial=True)) as frames:
        frame = next(frame for frame in frames if frame[0].state == "held")
    assert [(pull.image, pull.state) for pull in frame] == [("a:1", "held"), ("b:1", "queued")]
