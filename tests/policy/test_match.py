from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from criproxy.core.patterns import Globs
from criproxy.core.subject import NOBODY, Pod, Subject
from criproxy.cri.images import normalise, registry_of, spellings
from criproxy.policy.documents import read_documents
from criproxy.policy.match import Match, Requirement, Selector
from criproxy.policy.problems import PolicyError

WEB = Subject(Pod("team-a", "web-1", "uid", {"app": "web", "v": "1.10", "tls": "on"}), "app", ("nginx:1.27",))


def match(text):
    return read_documents("m.yaml", text.encode())[0].validate(Match)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("namespaces: [prod, team-*]", True),
        ("namespaces: [team]", False),
        ("namespaces: [Team-a]", False),
        ("pods: ['web-?']", True),
        ("{pods: [web-1], containers: [sidecar]}", False),
        ("{pods: [web-1], containers: [app]}", True),
        ("selector: {matchLabels: {v: 1.10, tls: on}}", True),
        ("selector: {matchLabels: {v: 1.1}}", False),
        ("selector: {matchExpressions: [{key: app, operator: In, values: [db, web]}]}", True),
        ("selector: {matchExpressions: [{key: app, operator: NotIn, values: [web]}]}", False),
        ("selector: {matchExpressions: [{key: tier, operator: NotIn, values: [web]}]}", True),
        ("selector: {matchExpressions: [{key: tier, operator: Exists}]}", False),
        ("selector: {matchExpressions: [{key: tier, operator: DoesNotExist}]}", True),
    ],
)
def test_keys(text, expected):
    assert match(text).matches(WEB) is expected
    assert not match(text).is_empty
    assert not match(text).matches(NOBODY)


@pytest.mark.parametrize("text", ["{}", "selector: {}", "namespaces:", "selector: {matchLabels: {}}"])
def test_an_empty_match_takes_everyone(text):
    assert match(text).is_empty
    assert match(text).matches(NOBODY)


@pytest.mark.parametrize(
    ("pattern", "image", "expected"),
    [
        ("nginx", "nginx", True),
        ("nginx", "nginx:latest", True),
        ("nginx", "nginx:1.27", False),
        ("nginx:*", "nginx", True),
        ("nginx:*", "docker.io/library/nginx:1.27", True),
        ("nginx:*", "quay.io/nginx:1.27", False),
        ("docker.io/library/*", "nginx:1.27", True),
        ("team/*", "index.docker.io/team/app:2", True),
        ("registry.example/ml/*", "registry.example/ml/a/b@sha256:00", True),
        ("registry.example/*", "registry.example.org/a", False),
        ("*/big:*", "localhost:5000/big:1", True),
        ("[::1]:5000/*", "[::1]:5000/app", True),
    ],
)
def test_images_match_as_written_or_normalised(pattern, image, expected):
    assert Match(images=[pattern]).matches(Subject(images=spellings(image))) is expected


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("namespaces: []", "namespaces: an empty list would match nothing"),
        ("namespaces: prod", "expected a list"),
        pytest.param(f"pods: [{'a,' * 1001}]", "give at most 1000", id="1001 patterns"),
        ("namespaces: ['a|b']", "only * and ? are special"),
        ("namespaces: ['a, b']", "no name holds ','"),
        ("pods: ['web-[0-9]']", "only * and ? are special"),
        ("pods: ['']", 'pods[0] = "": is empty'),
        ("selector: {app: web}", "use one of matchLabels, matchExpressions"),
        ("selector: {matchExpressions: [{key: a, operator: In}]}", "[0].values: In needs values"),
        ("selector: {matchExpressions: [{key: a, operator: Exists, values: [b]}]}", "takes no values"),
        ("selector: {matchExpressions: [{key: a, operator: in, values: [b]}]}", "did you mean In?"),
    ],
)
def test_what_could_never_match_is_refused(text, words):
    with pytest.raises(PolicyError) as caught:
        match(text)
    (problem,) = caught.value.problems
    assert words in str(problem)


def test_equal_matches_are_equal_though_compiled_apart():
    assert match("pods: [a*]") == match("pods: [a*]") != match("pods: [b*]")


def test_many_stars_do_not_backtrack():
    # Backtracking would take longer than the universe has lasted.
    assert not Globs(["*a" * 200 + "*b"]).matches("a" * 4000)


@cache
def glob_by_definition(pattern, text):
    if pattern.startswith("*"):
        return any(glob_by_definition(pattern[1:], text[n:]) for n in range(len(text) + 1))
    if not pattern or not text:
        return pattern == text
    return pattern[0] in ("?", text[0]) and glob_by_definition(pattern[1:], text[1:])


@given(st.lists(st.text("ab**?.[]!\\", max_size=5), max_size=3), st.text("ab./[]!\n", max_size=5))
def test_globs_follow_their_definition(patterns, text):
    assert Globs(patterns).matches(text) == any(glob_by_definition(p, text) for p in patterns)


WORDS = st.sampled_from(["a", "b", ""])


@given(st.dictionaries(st.sampled_from("kl"), WORDS), WORDS)
def test_selectors_agree_with_their_opposites_and_with_match_labels(labels, value):
    def holds(operator, *values):
        requirement = Requirement(key="k", operator=operator, values=values)
        return Selector(match_expressions=[requirement]).matches(labels)

    assert holds("In", value) == (("k", value) in labels.items()) != holds("NotIn", value)
    assert holds("Exists") == ("k" in labels) != holds("DoesNotExist")
    assert holds("In", value) == Selector(match_labels={"k": value}).matches(labels)


REFERENCES = st.tuples(
    st.sampled_from(["", "docker.io/", "index.docker.io/", "localhost/", "r.example/", "r:5000/", "Host/"]),
    st.sampled_from(["app", "library/app", "team/app", "a/b/c.d", "localhost"]),
    st.sampled_from(["", ":1.2", ":latest", "@sha256:ab", ":1@sha256:ab"]),
).map("".join)


@given(REFERENCES)
def test_every_spelling_of_an_image_matches_every_other(reference):
    for pattern in spellings(reference):
        for image in spellings(reference):
            assert Match(images=[pattern]).matches(Subject(images=spellings(image)))
    assert Match(images=[f"{registry_of(reference)}/*"]).matches(Subject(images=spellings(reference)))


@given(REFERENCES | st.text("a.:/@*A", max_size=8) | st.text(max_size=20))
def test_normalising_any_reference_again_changes_nothing(reference):
    assert normalise(normalise(reference)) == normalise(reference)
    assert registry_of(normalise(reference)) == registry_of(reference)
