"""`nodeSelector`, in every kind."""

import json

import pytest

from criproxy import features
from criproxy.core.state import StateFolder
from criproxy.notices.bus import Notices
from criproxy.policy.load import PolicyError, Source
from criproxy.policy.store import PolicyStore
from tests.policy.samples import parse

SPECS = {
    "PullPolicy": {},
    "Prepull": {"images": ["app"]},
    "ResizePolicy": {"validations": [{"expression": "true"}]},
    "Fault": {"delay": "1s"},
}


def document(kind, name, pool=None):
    spec = SPECS[kind] | ({"nodeSelector": {"matchLabels": {"pool": pool}}} if pool else {})
    return {"apiVersion": "criproxy/v1", "kind": kind, "metadata": {"name": name}, "spec": spec}


def load(*documents):
    return parse([Source("p.json", json.dumps(documents).encode())])


def names(policies):
    return [each.name for each in policies]


@pytest.mark.parametrize("kind", features.loader().kinds)
def test_a_policy_is_in_force_only_where_the_labels_are_known_to_match(kind):
    policies = load(document(kind, "p", "gpu"))
    assert [names(policies.on_node(labels)) for labels in ({"pool": "gpu"}, {}, None)] == [["p"], [], []]
    assert "labels are unknown" in policies.on_node(None).warnings[0]
    assert policies.on_node({}).digest == policies.digest


def test_a_node_takes_the_first_pull_policy_that_selects_it_or_else_the_default():
    policies = load(*(document("PullPolicy", *each) for each in (("a",), ("z", "gpu"), ("m", "gpu"))))
    assert [names(policies.on_node({"pool": pool})) for pool in ("gpu", "web")] == [["m"], ["a"]]


@pytest.mark.parametrize(
    ("second", "cause"), [(("b",), "only one PullPolicy without a"), (("a", "x"), "duplicate name")]
)
def test_two_defaults_or_one_name_twice_are_refused(second, cause):
    with pytest.raises(PolicyError, match=cause):
        load(document("PullPolicy", "a"), document("PullPolicy", *second))


@pytest.mark.parametrize("blank", [None, {}, {"matchLabels": None}])
def test_a_blank_selector_gets_a_warning(blank):
    (warning,) = load(document("PullPolicy", "a") | {"spec": {"nodeSelector": blank}}).warnings
    assert "rules nothing out" in warning


async def test_the_labels_are_followed_and_remembered_for_that_node(folder):
    (folder / "p.json").write_text(json.dumps(document("Prepull", "p", "gpu")))

    def start(node_name):
        store = PolicyStore(folder / "p.json", state, Notices(), features.loader(), None, node_name)
        store.subscribe(lambda policies: given.append(names(policies)))
        store.start()
        return store

    given, state = [], StateFolder(folder / "state", print)
    state.lock()
    store = start("n1")
    for labels in ({"pool": "gpu"}, {"pool": "web"}, {"pool": "web", "other": ""}, {"pool": "gpu"}):
        await store.relabel(labels)
    assert given == [[], ["p"], [], ["p"]]
    state.close()
    state = StateFolder(folder / "state", print)
    assert [names(start(name).current) for name in ("n1", "a-clone", None)] == [["p"], [], []]
    state.close()


@pytest.mark.parametrize("cure", ["reload", "relabel"])
async def test_a_set_that_new_labels_choose_and_a_feature_fails_on_shows_as_refused(folder, cure):
    (folder / "p.json").write_text(json.dumps(document("Prepull", "p", "gpu")))
    bugs, state = ["p"], StateFolder(folder / "state", print)

    def started():
        state.close()  # which waits for its writes
        store = PolicyStore(folder / "p.json", state, Notices(), features.loader(), None, "n1")
        store.subscribe(lambda policies: names(policies) == bugs and 1 / 0)
        store.start()
        return store

    store = started()
    await store.relabel({"pool": "gpu"})
    assert (names(store.current), "ZeroDivisionError" in store.error) == ([], True)
    assert (names(started().current), started().error) == ([], None)  # a restart keeps the old set too
    bugs.append("gone")
    await (store.reload() if cure == "reload" else store.relabel({"pool": "gpu"}))
    assert (names(store.current), store.error) == (["p"], None)
    assert names(started().current) == ["p"]
    state.close()


def test_a_fault_that_is_applied_by_command_takes_no_selector(runtime, start_daemon, cli):
    daemon = start_daemon(runtime.endpoint, "--enable-faults")
    text = json.dumps(document("Fault", "f", "gpu"))
    assert (
        "remove its nodeSelector"
        in cli("fault", "apply", "-f", "-", daemon=daemon, input=text, code=1).stderr
    )
