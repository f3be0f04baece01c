"""The list of allowed differences excuses what it says, and nothing beside that."""

from collections import Counter

import pytest

from tests.twin.compare import THIS_CHECKOUT, Report
from tests.twin.generate import FIRST, SHORT, generate
from tests.twin.outcome import Fact, Outcome
from tests.twin.scene import ANONYMOUS, Image, Pod, Registry, Scene, Settings

MIB = 2**20
SIZE = 20 * MIB
LAYER = Fact("bytes", image="app", blob="layer 1")
STORED = Fact("stored", image="app")
VERDICT = Fact("container", pod="web", image="app")


def by(account, kind="manifests"):
    return Fact(kind, image="app", account=account)


PULLED = {by("alice"): 1, by("alice", "lookups"): 1, LAYER: SIZE, STORED: "tagged", VERDICT: "ran edition 0"}
RAN = {"pulled": {("web", "app", 0)}}
DELETED = {"abandoned": {("web", "app")}}


def faults(direct, proxied, history=None, cuts=0, ignore_range=False, checkout=THIS_CHECKOUT):
    scene = Scene(
        0,
        Settings("1.6"),
        {"hub": Registry("hub", ignore_range=ignore_range)},
        images={"app": Image("app", "hub", (20,))},
        steps=[Pod("web", ("app",), secrets=("carol", "alice", "bob"))],
    )
    first = Outcome(direct, named={("web", "app", 0)}, sizes={LAYER: SIZE}, **history or {})
    second = Outcome(proxied, sizes={LAYER: SIZE}, cuts=Counter({LAYER: cuts}))
    report = Report(scene, first, second, checkout)
    assert all(str(each.fact) in report.text() for each in report.faults)
    return [each.fact for each in report.faults]


def test_an_image_that_was_never_pulled_may_be_fetched_once_on_the_kubelets_account():
    assert faults({}, {by("alice"): 1, LAYER: SIZE, by("carol", "refused"): 401}) == []
    assert faults({}, {by("alice"): 2, LAYER: SIZE + 1}) == [by("alice"), LAYER]
    assert faults({}, {by(ANONYMOUS): 1, by("bob"): 1}) == [by(ANONYMOUS), by("bob")]
    assert faults({}, {STORED: "untagged"}) == [STORED]


def test_an_image_that_was_pulled_costs_one_more_head_and_no_more_manifests():
    assert faults(PULLED, PULLED | {by("alice", "lookups"): 2}, RAN) == []
    for fact, value in {by("alice", "lookups"): 3, by("alice"): 2, LAYER: SIZE + 1}.items():
        assert faults(PULLED, PULLED | {fact: value}, RAN) == [fact]


@pytest.mark.parametrize(("ignore_range", "most"), [(False, SIZE + 4 * MIB), (True, 2 * SIZE)])
def test_what_two_interruptions_may_cost(ignore_range, most):
    assert faults(PULLED, PULLED | {LAYER: most}, RAN, 2, ignore_range) == []
    assert faults(PULLED, PULLED | {LAYER: most + 1}, RAN, 2, ignore_range) == [LAYER]


def test_only_a_deleted_pods_image_may_be_missing():
    ended = PULLED | {LAYER: MIB}
    del ended[STORED]
    assert faults(PULLED, ended, DELETED) == []
    assert faults(PULLED, ended, RAN) == [STORED, LAYER]


@pytest.mark.parametrize("history", [RAN, DELETED, {}])
@pytest.mark.parametrize("change", [{VERDICT: "ran edition 1"}, {Fact("pod", pod="web"): "Evicted"}])
def test_nothing_excuses_a_pod_that_fares_otherwise(history, change):
    assert faults(PULLED, PULLED | change, history, cuts=1) == [*change]


def test_two_nodes_without_a_proxy_may_not_differ_at_all():
    assert faults({}, {by("alice"): 1}, checkout=None) == [by("alice")]


def test_a_scene_that_is_stuck_on_both_nodes_has_shown_nothing():
    stuck = {Fact("stuck"): "at step 3"}
    assert faults(stuck, stuck) == [*stuck]


def test_a_seed_fixes_its_scene_and_the_first_seeds_have_every_act():
    scenes = [generate(seed) for seed in range(len(FIRST))]
    assert scenes == [generate(scene.seed) for scene in scenes]
    assert {act for scene in scenes for act in scene.acts} == {act.__name__ for act in (*FIRST, *SHORT)}
