import pytest

from criproxy.admin.service import Refusal
from criproxy.cri.methods import METHODS
from criproxy.features.faults import registry as module
from criproxy.features.faults.registry import Change, Registry
from criproxy.relay.call import Code
from tests.features.faults.documents import fault


@pytest.fixture
def registry():
    return Registry(lambda: 0.0)


def held(name, **spec):
    return fault(name, "PullImage", match={"pods": ["a*"]}, hold=True, **spec)


def load(registry, *faults, file="f.yaml"):
    return registry.load(faults, {item.name: file for item in faults})


def names(rules):
    return [rule.name for rule in rules]


def refusal(function, *arguments):
    with pytest.raises(Refusal) as caught:
        function(*arguments)
    return caught.value


def test_rules_are_in_name_order_whatever_their_source(registry):
    registry.apply([held("c"), held("a", times=1)])
    load(registry, held("b"))
    assert names(registry.armed_for(METHODS["PullImage"])) == ["a", "b", "c"]
    assert registry.armed_for(METHODS["ListImages"]) == []
    registry.get("a").offer(0)
    assert names(registry.armed_for(METHODS["PullImage"])) == ["b", "c"]


def test_a_reload_keeps_an_unchanged_rule_even_if_it_moved(registry):
    (rule,) = load(registry, held("a", delay="60s")).added
    assert load(registry, held("a", delay="1m"), file="g.yaml") == Change()
    assert registry.get("a") is rule
    assert rule.source == "g.yaml"


def test_a_reload_restarts_a_changed_rule_drops_a_removed_one_and_leaves_the_apis(registry):
    registry.apply([held("api")])
    load(registry, held("a"), held("b"))
    change = load(registry, held("a", times=3))
    assert names(change.added) == ["a"]
    assert sorted(rule.name for rule, _ in change.removed) == ["a", "b"]
    assert names(registry) == ["a", "api"]


def test_the_api_cannot_replace_a_files_rule_and_then_applies_nothing(registry):
    load(registry, held("a"))
    error = refusal(registry.apply, [held("new"), held("a")])
    assert (error.code, names(registry)) == (Code.ALREADY_EXISTS, ["a"])
    assert "f.yaml" in str(error)


def test_a_file_replaces_the_apis_rule(registry):
    registry.apply([held("a")])
    load(registry, held("a"))
    assert registry.get("a").source == "f.yaml"


def test_a_deleted_rule_stays_away_until_its_file_changes_it(registry):
    load(registry, held("a"))
    registry.delete("a")
    assert load(registry, held("a")) == Change()
    assert registry.deleted_from_files == ["a"]
    assert names(load(registry, held("a", skip=1)).added) == ["a"]
    assert registry.deleted_from_files == []


def test_the_name_of_a_deleted_rule_is_free_for_the_api(registry):
    load(registry, held("a"))
    registry.clear("reset")
    registry.apply([held("a")])
    assert load(registry, held("a")) == load(registry) == Change()
    assert registry.get("a").source == "api"


def test_an_unknown_name_gets_a_suggestion(registry):
    registry.apply([held("flaky-pull")])
    assert "did you mean flaky-pull?" in str(refusal(registry.get, "flakypull"))


def test_the_number_of_rules_is_bounded(registry, monkeypatch):
    monkeypatch.setattr(module, "MAX_RULES", 2)
    registry.apply([held("a"), held("b")])
    registry.apply([held("a")])
    assert refusal(registry.apply, [held("c")]).code is Code.RESOURCE_EXHAUSTED
    load(registry, held("d"))
    assert (names(registry), registry.left_out) == (["a", "b"], ["d"])
    registry.delete("a")
    load(registry, held("d"))
    assert (names(registry), registry.left_out) == (["b", "d"], [])
