import pytest

from criproxy.cri.methods import METHODS
from criproxy.faults import book as module
from criproxy.faults.book import Change, Refusal, RuleBook
from criproxy.relay.call import Code
from tests.faults.documents import fault


@pytest.fixture
def book():
    return RuleBook(lambda: 0.0)


def held(name, **spec):
    return fault(name, "PullImage", match={"pods": ["a*"]}, hold=True, **spec)


def load(book, *faults, file="f.yaml"):
    return book.load(faults, {item.name: file for item in faults})


def names(rules):
    return [rule.name for rule in rules]


def refusal(function, *arguments):
    with pytest.raises(Refusal) as caught:
        function(*arguments)
    return caught.value


def test_rules_are_in_name_order_whatever_their_source(book):
    book.apply([held("c"), held("a", times=1)])
    load(book, held("b"))
    assert names(book.armed_for(METHODS["PullImage"])) == ["a", "b", "c"]
    assert book.armed_for(METHODS["ListImages"]) == []
    book.get("a").offer(0)
    assert names(book.armed_for(METHODS["PullImage"])) == ["b", "c"]


def test_a_reload_keeps_an_unchanged_rule_even_if_it_moved(book):
    (rule,) = load(book, held("a", delay="60s")).added
    assert load(book, held("a", delay="1m"), file="g.yaml") == Change()
    assert book.get("a") is rule
    assert rule.source == "g.yaml"


def test_a_reload_restarts_a_changed_rule_drops_a_removed_one_and_leaves_the_apis(book):
    book.apply([held("api")])
    load(book, held("a"), held("b"))
    change = load(book, held("a", times=3))
    assert names(change.added) == ["a"]
    assert sorted(rule.name for rule, _ in change.removed) == ["a", "b"]
    assert names(book) == ["a", "api"]


def test_the_api_cannot_replace_a_files_rule_and_then_applies_nothing(book):
    load(book, held("a"))
    error = refusal(book.apply, [held("new"), held("a")])
    assert (error.code, names(book)) == (Code.ALREADY_EXISTS, ["a"])
    assert "f.yaml" in str(error)


def test_a_file_replaces_the_apis_rule(book):
    book.apply([held("a")])
    load(book, held("a"))
    assert book.get("a").source == "f.yaml"


def test_a_deleted_rule_stays_away_until_its_file_changes_it(book):
    load(book, held("a"))
    book.delete("a")
    assert load(book, held("a")) == Change()
    assert book.deleted_from_files == ["a"]
    assert names(load(book, held("a", skip=1)).added) == ["a"]
    assert book.deleted_from_files == []


def test_the_name_of_a_deleted_rule_is_free_for_the_api(book):
    load(book, held("a"))
    book.clear("reset")
    book.apply([held("a")])
    assert load(book, held("a")) == load(book) == Change()
    assert book.get("a").source == "api"


def test_an_unknown_name_gets_a_suggestion(book):
    book.apply([held("flaky-pull")])
    assert "did you mean flaky-pull?" in str(refusal(book.get, "flakypull"))


def test_the_number_of_rules_is_bounded(book, monkeypatch):
    monkeypatch.setattr(module, "MAX_RULES", 2)
    book.apply([held("a"), held("b")])
    book.apply([held("a")])
    assert refusal(book.apply, [held("c")]).code is Code.RESOURCE_EXHAUSTED
    load(book, held("d"))
    assert (names(book), book.left_out) == (["a", "b"], ["d"])
    book.delete("a")
    load(book, held("d"))
    assert (names(book), book.left_out) == (["b", "d"], [])
