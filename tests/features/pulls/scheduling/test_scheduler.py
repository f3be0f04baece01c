import pytest

from criproxy.features.pulls.policy import PullSpec
from criproxy.features.pulls.scheduling.jam import SAME_REGISTRY_FACTOR, SILENT_SECONDS
from criproxy.features.pulls.scheduling.registries import COOL_DOWN_SECONDS, SPARED_SECONDS
from criproxy.features.pulls.scheduling.scheduler import (
    CEILING,
    MAX_PAUSES,
    OPAQUE_STALL_FACTOR,
    OVERDUE_SECONDS,
    UNPACK_SECONDS,
)
from criproxy.features.pulls.scheduling.ticket import Need, Phase, Reading, Timeout, Wait
from tests.features.pulls.scheduling.virtual import VirtualNode


def drain(node):
    order = []
    while node.running:
        order.append(node.running[0])
        node.end(order[-1])
    return order


def test_the_order_is_priority_then_fewest_bytes_left_then_arrival():
    node = VirtualNode(max_parallel_large=1)
    node.submit("holder", 20, priority=9)
    for name, size, priority in [("a", 500, 0), ("b", 100, 0), ("c", 900, 1), ("d", 100, 0)]:
        node.submit(name, size, priority=priority)
    assert drain(node) == ["holder", "c", "b", "d", "a"]


@pytest.mark.parametrize(
    ("size", "priority", "running"),
    [
        (10, 0, ["old", "new"]),
        (11, 0, ["new"]),
        (95, 0, ["old"]),  # hardly better, so not worth a pause
        (500, 0, ["old"]),
        (500, 1, ["new"]),
        (11, -1, ["old"]),
    ],
)
def test_a_newcomer_that_is_large_pauses_itself_or_a_worse_one(size, priority, running):
    node = VirtualNode(max_parallel_large=1)
    node.submit("old", 100)
    node.submit("new", size, priority=priority)
    assert node.running == running


def test_a_paused_pull_keeps_its_slot_until_its_call_has_left_the_runtime():
    node = VirtualNode(max_parallel=2, max_parallel_large=1)
    node.submit("old", 100), node.submit("new"), node.submit("next")
    node.read("new", 50)
    node.scheduler.step(node.live)
    assert (node["old"].phase, node["next"].phase) == (Phase.STOPPING, Phase.WAITING)
    node.step()
    assert node.running == ["new", "next"]


def test_without_preempt_a_large_pull_runs_on():
    node = VirtualNode(max_parallel=2, max_parallel_large=1, preempt=False)
    node.submit("a", 900), node.submit("b", 100), node.submit("c")
    assert node.running == ["a", "b"]


def test_a_pull_stays_large_until_it_only_unpacks():
    node = VirtualNode(max_parallel_large=1)
    node.submit("a", 100), node.submit("b", 200)
    node.measure("a", 1)
    assert node.waits_for("b") is Wait.LARGE_SLOT
    node.measure("a", 0)
    assert node.running == ["a", "b"]


def test_pauses_are_bounded():
    node = VirtualNode(max_parallel_large=1)
    node.submit("huge", 1000)
    for n in range(MAX_PAUSES):
        node.submit(n, 100)
        assert node.running == [n]
        node.end(n)
    node.submit("late", 100)
    assert node.running == ["huge"]


def test_a_paused_pull_that_gets_better_takes_the_slot():
    node = VirtualNode(max_parallel_large=1)
    node.submit("a", 100), node.submit("b", 200), node.submit("c", 300)
    node.measure("c", 20)  # another pull fetched a layer that it shares
    assert node.running == ["c"]
    node["b"].priority = 1
    node.advance(0)
    assert node.running == ["b"]


@pytest.mark.parametrize("size", [None, 1000])
def test_a_stream_of_better_pulls_starves_nobody(size):
    node = VirtualNode(max_parallel=2 if size else 1, max_parallel_large=1)
    node.submit(0, size and 100, priority=5)
    node.submit("humble", size)
    n = 0
    while "humble" not in node.running:
        node.submit(n + 1, size and 100, priority=5)
        node.advance(10)
        node.end(n)
        n += 1
    assert node.now == OVERDUE_SECONDS


def test_an_overdue_pull_yields_only_to_a_higher_priority_and_only_after_its_turn():
    node = VirtualNode(max_parallel_large=1)
    node.submit("first", 100), node.submit("overdue", 1000)
    node.advance(OVERDUE_SECONDS)
    node.end("first")
    node.submit("smaller", 100)
    node.submit("urgent", 100, priority=1)
    assert node.running == ["overdue"]
    node.advance(OVERDUE_SECONDS / 2)
    assert node.running == ["urgent"]


def test_an_overdue_backlog_gets_only_every_other_turn():
    node = VirtualNode(max_parallel=1)
    for name in ("first", "old1", "old2", "old3"):
        node.submit(name)
    node.advance(OVERDUE_SECONDS)
    node.submit("urgent1", priority=1), node.submit("urgent2", priority=1)
    assert drain(node) == ["first", "old1", "urgent1", "old2", "urgent2", "old3"]


def test_a_registrys_cap_holds_up_only_its_own_pulls():
    node = VirtualNode(registries=[{"host": "Index.Docker.io", "max_parallel": 1}])
    node.submit("a", registry="docker.io"), node.submit("b", registry="docker.io"), node.submit("c")
    assert node.running == ["a", "c"]
    assert node.waits_for("b") is Wait.REGISTRY_SLOT


def test_a_rate_limit_holds_up_only_background_work():
    node = VirtualNode()
    node.scheduler.registries.note_rate_limit("r", 0, node.now)
    node.submit("prefetch", need=Need.PREFETCH, account=1), node.submit("prepull", need=Need.PREPULL)
    node.submit("other account", 0, need=Need.PREPULL, account=1), node.submit("pod", 0)
    assert (node.running, node.waits_for("prepull")) == (["other account", "pod"], Wait.COOL_DOWN)
    node.advance(COOL_DOWN_SECONDS)
    assert ("prepull" in node.running, node.waits_for("prefetch")) == (True, Wait.COOL_DOWN)
    node.advance(SPARED_SECONDS)
    assert "prefetch" in node.running


def test_a_pull_whose_resume_might_meet_a_rate_limit_is_not_paused():
    node = VirtualNode(max_parallel_large=1)
    node.submit("a", 900)
    node.scheduler.registries.note_rate_limit("r", 0, node.now)
    node.submit("b", 100, account=1)
    assert node.running == ["a"]


def test_time_for_which_the_daemon_was_frozen_is_no_stall():
    node = VirtualNode(stall_timeout=10.0)
    node.submit("a", 5)
    node.now += 100
    node.step(late_seconds=99)
    assert node.running == ["a"]
    node.advance(9)
    assert node["a"].timeout is Timeout.STALL


@pytest.mark.parametrize("before", [{}, {"max_parallel_large": 2}])
def test_lower_limits_stop_nothing_that_runs(before):
    node = VirtualNode(**before)
    node.submit("a", 900), node.submit("b", 800), node.submit("small", 1)
    node.scheduler.spec = PullSpec(max_parallel=1, max_parallel_large=1, large_above=0)
    node.submit("c")
    node.advance(1)
    assert node.running == ["a", "b", "small"]


def test_a_pull_that_cannot_be_measured_or_resumed_is_never_paused():
    node = VirtualNode(max_parallel_large=1, stall_timeout=10.0)
    node.submit("opaque", opaque=True, large=True)
    node.submit("opaque too", priority=1, opaque=True, large=True)
    node.submit("shows no download")
    node.measure("shows no download", 900, opened=0)
    node.advance(100, ["shows no download"])
    assert node.running == ["opaque", "shows no download"]


@pytest.mark.parametrize(
    ("stall_timeout", "names", "running"),
    [(10.0, "abcd", ["b", "c"]), (10.0, "ab", ["a", "b"]), (0.0, "abcd", ["a", "b"])],
)
def test_the_oldest_opaque_pull_stalls_only_when_long_silence_keeps_others_waiting(
    stall_timeout, names, running
):
    node = VirtualNode(max_parallel_large=2, stall_timeout=stall_timeout)
    for name in names:
        node.submit(name, opaque=True, large=True)
    node.advance(OPAQUE_STALL_FACTOR * 10 - 1)
    assert node.running == ["a", "b"]
    for _ in range(3):
        node.advance(1)
        assert node.running == running


def test_disk_pressure_leaves_the_best_download_alone_running():
    node = VirtualNode()
    node.submit("a", 900), node.submit("b", 100)
    node.scheduler.disk_is_busy = True
    node.advance(1)
    node.submit("c")
    assert (node.running, node.waits_for("c")) == (["b"], Wait.DISK)


def test_time_spent_paused_is_queue_time_and_no_stall():
    node = VirtualNode(max_parallel_large=1, stall_timeout=10.0, pull_timeout=25.0)
    node.submit("a", 900)
    node.advance(9, ["a"])
    node.submit("b", 100)
    node.advance(20, ["b"])
    node.end("b")
    node.advance(9)
    assert (node["a"].timeout, node["a"].queue_seconds(node.now), node["a"].pull_seconds(node.now)) == (
        None,
        20,
        18,
    )
    node.advance(7, ["a"])
    assert node["a"].timeout is Timeout.PULL


def test_the_ceiling_counts_only_pulls_that_are_at_work():
    node = VirtualNode()
    names = list(range(CEILING + 1))
    for name in names:
        node.submit(name)
    node.advance(0.1, names[:-1])
    node.advance(SILENT_SECONDS, names[:-1])
    assert node.waits_for(CEILING) is Wait.SLOT
    node.advance(SILENT_SECONDS, names[1:-1])
    assert node.running == names


def test_the_ceiling_counts_unpacking_until_it_may_have_hung():
    node = VirtualNode()
    for name in range(CEILING):
        node.submit(name, 0)
    node.advance(UNPACK_SECONDS - 2)
    node.submit("next")
    assert node.waits_for("next") is Wait.SLOT
    node.advance(3)
    assert "next" in node.running


def test_a_later_call_for_a_tag_waits_only_briefly_for_a_pull_that_cannot_be_measured():
    node = VirtualNode()
    node.submit("later", follows=node.submit("first", opaque=True, large=True))
    assert node.waits_for("later") is Wait.SAME_TAG
    node.advance(SILENT_SECONDS + 1)
    assert node.running == ["first", "later"]


def test_a_later_call_for_a_tag_waits_for_the_layers_but_not_for_a_hung_pull():
    node = VirtualNode()
    node.submit("later", follows=node.submit("first", 100))
    node.advance(100, ["first"])
    assert node.waits_for("later") is Wait.SAME_TAG
    node.advance(SILENT_SECONDS)
    assert node.running == ["first", "later"]


def test_a_later_call_for_a_tag_adds_no_far_registrys_round_trips():
    node = VirtualNode()
    node.submit("later", follows=node.submit("resolving"))
    node.advance(1)
    assert node.running == ["resolving", "later"]


def jammed(**spec):
    node = VirtualNode(**spec)
    node.scheduler.link.gauge.slots, node.scheduler.link.gauge.slots_are_shared = 3, True
    for name in "abc":
        node.scheduler.read(node.submit(name, registry="hung"), Reading(opened=1))
    node.advance(1)
    return node


@pytest.mark.parametrize(("registry", "factor"), [("healthy", 1), ("hung", SAME_REGISTRY_FACTOR)])
def test_hung_pulls_give_up_the_nodes_slots_until_the_newcomer_has_had_its_turn(registry, factor):
    node = jammed()
    node.scheduler.read(node.submit("new", registry=registry), Reading(opened=1))
    node.advance(factor * SILENT_SECONDS - 2)
    assert node.running == ["a", "b", "c", "new"]
    node.advance(2)
    assert node.running == ["new"]
    node.advance(SILENT_SECONDS + 1)  # it hangs too
    assert node.running == ["a", "b", "c", "new"]


def test_a_pull_that_we_chose_to_pause_is_never_failed_for_waiting():
    node = jammed(max_parallel=4, queue_timeout=2.0)
    node.scheduler.read(node.submit("new", registry="healthy"), Reading(opened=1))
    node.advance(SILENT_SECONDS)
    for name in "xyz":
        node.submit(name, priority=1)
    for _ in range(10):
        node.advance(1)
    assert (node.waits_for("a"), node["a"].timeout) == (Wait.SLOT, None)
    node.end("x")
    assert "a" in node.running
