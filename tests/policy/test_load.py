import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from criproxy.features.faults.policy import Fault
from criproxy.features.pulls.policy import spec_in
from criproxy.features.resize.policy import ResizePolicy
from criproxy.policy import load
from criproxy.policy.documents import RawDocument
from criproxy.policy.load import PolicyError, PolicySet
from criproxy.policy.problems import MAX_PROBLEMS
from tests.policy.samples import fault, loaded, parse, problem, problems, pull, resize, source

SELECTOR = "selector: {matchLabels: {a: b}, matchExpressions: [{key: k, operator: In, values: [v]}]}"
EVERY_KIND = "---\n".join(
    [
        pull(
            "maxParallel: 3\n  largeAbove: 1Gi\n  stallTimeout: 1m30s\n  preempt: false\n  maxIOPressure: 60"
        ),
        resize(more=f"match: {{images: ['*/ml/*'], {SELECTOR}}}"),
        fault(more="probability: 0.5"),
    ]
)


def test_no_sources_give_the_defaults():
    policies = parse([])
    assert (policies, policies.digest, list(policies)) == (PolicySet(), PolicySet().digest, [])
    assert spec_in(policies).max_parallel is None
    assert spec_in(policies).large_bytes == 100 * 2**20


def test_a_set_is_in_name_order_and_knows_its_origins():
    policies = parse(
        [source(resize("b") + "---\n" + pull(), "1.yaml"), source(resize("a") + "---\n" + fault("a"))]
    )
    assert [(d.kind, d.name, policies.origin_of(d)) for d in policies] == [
        ("PullPolicy", "default", "1.yaml:8"),
        ("ResizePolicy", "a", "p.yaml:1"),
        ("ResizePolicy", "b", "1.yaml:1"),
        ("Fault", "a", "p.yaml:8"),
    ]
    assert policies.counts == {"PullPolicy": 1, "Prepull": 0, "ResizePolicy": 2, "Fault": 1}


def test_equality_and_digest_follow_the_content_alone():
    as_json = json.dumps(list(yaml.safe_load_all(EVERY_KIND))[::-1], sort_keys=True)
    first, second = loaded(EVERY_KIND), parse([source(as_json, "other.json")])
    assert (first, first.digest) == (second, second.digest)
    changed = loaded(EVERY_KIND.replace("1Gi", "2Gi"))
    assert changed.digest != first.digest
    assert spec_in(changed) != spec_in(first)
    assert changed.of(ResizePolicy) == first.of(ResizePolicy)


def test_a_dumped_policy_loads_again():
    policies = loaded(EVERY_KIND)
    assert parse(source(document.model_dump_json()) for document in policies) == policies


@pytest.mark.parametrize(
    ("text", "line", "field", "value", "cure"),
    [
        (pull("largeAbove: 4GB"), 5, "spec.largeAbove", "4GB", "write 4Gi"),
        (pull("largeAbove: 500m"), 5, "spec.largeAbove", "500m", "write 500Mi"),
        (pull("queueTimeout: 30"), 5, "spec.queueTimeout", "30", "write 30s"),
        (pull("maxParalel: 2"), 5, "spec.maxParalel", "2", "did you mean maxParallel?"),
        (pull("maxParallel: 0"), 5, "spec.maxParallel", "0", "at least 1"),
        (pull("maxParallel: 1\n  maxParallel: 2"), 6, "spec.maxParallel", "2", "keep one"),
        (pull(name="a b"), 3, "metadata.name", "a b", "use letters"),
        (pull().replace("v1", "v2"), 1, "apiVersion", "criproxy/v2", "criproxy/v1"),
        (pull().replace("apiVersion", "#"), 2, "apiVersion", None, "criproxy/v1"),
        (pull().replace("PullPolicy", "pullpolicy"), 2, "kind", "pullpolicy", "did you mean PullPolicy?"),
        (resize() + "---\n" + resize(), 10, "metadata.name", "memory", "rename one"),
        (pull() + "---\n" + pull(name="b"), 9, "metadata.name", "b", "merge them"),
        ("hello", 1, "", "hello", "apiVersion, kind"),
    ],
)
def test_an_error_gives_file_line_field_value_and_cure(text, line, field, value, cure):
    found = problem(text)
    assert (found.file, found.line, found.field, found.value) == ("p.yaml", line, field, value)
    assert cure in found.cure


def test_the_problems_of_every_file_come_at_once():
    sources = [
        source("a: [", "1"),
        source(pull("x: 1\n  y: 2"), "2"),
        source(resize(), "3"),
        source(resize(), "4"),
    ]
    with pytest.raises(PolicyError, match="first at 3:1") as caught:
        parse(sources)
    assert [(p.file, p.line) for p in caught.value.problems] == [("1", 1), ("2", 5), ("2", 6), ("4", 3)]


def test_problems_are_bounded():
    with pytest.raises(PolicyError, match="these are the first 20") as caught:
        loaded(pull("\n  ".join(f"key{n}{'k' * 900}: {'v' * 900}" for n in range(500))))
    assert len(str(caught.value).splitlines()) == MAX_PROBLEMS + 1
    assert len(str(caught.value)) < 20_000


def test_small_files_cannot_add_up_to_a_bomb():
    levels = "".join(f"k{n}: &k{n} [{f'*k{n - 1}, ' * 9}]\n" for n in range(1, 6))
    text = "kind: Fault\nk0: &k0 x\n" + levels
    assert parse([source(text)], faults_enabled=False).warnings
    with pytest.raises(PolicyError, match="with aliases expanded") as caught:
        parse([source(text)] * 100, faults_enabled=False)
    assert len(caught.value.problems) == 1


def test_500_policies_load_and_the_number_has_a_limit(monkeypatch):
    text = "---\n".join(resize(f"p{n:03}") for n in reversed(range(500)))
    assert [policy.name for policy in loaded(text).of(ResizePolicy)] == [f"p{n:03}" for n in range(500)]
    monkeypatch.setattr(load, "MAX_POLICIES", 499)
    assert "more than 499 policies" in problem(text).message


def test_without_faults_enabled_even_a_bad_fault_is_only_a_warning():
    policies = loaded("---\n".join([fault(), fault(more="nonsense: 1"), pull()]), faults_enabled=False)
    assert (policies.of(Fault), spec_in(policies).max_parallel) == ((), 3)
    assert [warning.split(": ")[0] for warning in policies.warnings] == ["p.yaml:2", "p.yaml:10"]
    assert "--enable-faults" in policies.warnings[0]


def test_a_bug_in_a_validator_is_a_located_problem(monkeypatch):
    monkeypatch.setattr(RawDocument, "validate", lambda *_: 1 / 0)
    assert [(p.line, p.message) for p in problems(pull())] == [
        (1, "checking it failed with ZeroDivisionError")
    ]


def loads_or_is_refused(data):
    try:
        loaded(data)
    except PolicyError as error:
        found, text = error.problems, str(error)
    else:
        return
    assert found
    assert text.replace("\n", "").isprintable()
    assert "a bug in criproxy" not in text


TOKENS = st.sampled_from(
    [
        *"[]{}:,-?*&!|>'\"#%@\n\t \\\ufeff\x85",
        "\n---\n",
        "&a ",
        "*a",
        "<<: ",
        "null",
        "[]",
        "{}",
        "!!str ",
        "\\ud800",
    ]
).map(str.encode)


@settings(max_examples=300)
@given(
    st.lists(
        st.tuples(st.integers(0, len(EVERY_KIND)), st.integers(0, 9), TOKENS | st.binary(max_size=3)),
        max_size=4,
    )
)
def test_a_damaged_file_loads_or_is_refused(edits):
    data = bytearray(EVERY_KIND.encode())
    for start, length, insert in edits:
        data[start : start + length] = insert
    loads_or_is_refused(bytes(data))


@given(st.binary(max_size=40) | st.lists(TOKENS, max_size=20).map(b"".join))
def test_any_bytes_load_or_are_refused(data):
    loads_or_is_refused(data)


def slots(value):
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from slots(value[key])


@pytest.mark.parametrize("odd", [None, "", "x", -1, 1e300, True, [], [None], [[]], {}, {"": {}}], ids=repr)
def test_any_value_in_any_field_loads_or_is_refused(odd):
    for policy in loaded(EVERY_KIND):
        document = policy.model_dump(mode="json")
        for holder, key in slots(document):
            kept, holder[key] = holder[key], odd
            loads_or_is_refused(json.dumps(document))
            holder[key] = kept
