import pytest

from criproxy.features.pulls.preemption import ALLOWANCE_SECONDS, LONGEST_SECONDS
from criproxy.features.pulls.ticket import Wait
from tests.features.pulls.virtual import VirtualNode


@pytest.fixture
def node():
    node = VirtualNode(max_parallel_large=1)
    node.scheduler.downloads_are_shared = True
    node.submit("huge", 1000)
    return node


def test_one_pause_sizes_all_newcomers_and_lets_the_small_ones_through(node):
    node.submit("big"), node.submit("small")
    node.advance(0.3, ["huge"])
    assert "huge" in node.running
    node.advance(0.2, ["huge"])
    assert node.waits_for("huge") is Wait.NEWCOMERS
    node.measure("big", 100)
    node.measure("small", 2)
    assert node.running == ["small"]
    node.measure("small", 0)
    assert (node.running, node["huge"].pauses) == (["big", "small"], 1)


@pytest.mark.parametrize(("seconds_later", "pauses"), [(1, 2), (60, 1)])
def test_soon_after_a_pause_has_helped_the_next_comes_sooner(node, seconds_later, pauses):
    node.submit("first")
    node.advance(0.5, ["huge"])
    node.end("first")
    node.advance(seconds_later, ["huge"])
    node.submit("second")
    node.advance(0.2, ["huge"])
    assert node["huge"].pauses == pauses


def test_a_newcomer_that_is_slow_by_itself_is_given_way_once(node):
    node.submit("dead")
    node.advance(0.5, ["huge"])
    node.advance(ALLOWANCE_SECONDS)
    for _ in range(5):
        node.advance(1, ["huge"])
    assert (node.running, node["huge"].pauses) == (["huge", "dead"], 1)


def test_a_stream_of_newcomers_cannot_keep_it_open(node):
    node.submit(0)
    node.advance(0.5, ["huge"])
    for n in range(int(LONGEST_SECONDS)):
        assert "huge" not in node.running
        node.submit(n + 1)
        node.end(n)
        node.advance(1)
    assert "huge" in node.running


@pytest.mark.parametrize(
    ("shared", "priority", "moving"), [(False, 0, ["huge"]), (True, -1, ["huge"]), (True, 0, [])]
)
def test_nothing_pauses_on_containerd_1_for_a_lower_priority_or_when_it_is_stuck_too(
    node, shared, priority, moving
):
    node.scheduler.downloads_are_shared = shared
    node.submit("new", priority=priority)
    node.advance(1, moving)
    assert node.running == ["huge", "new"]
