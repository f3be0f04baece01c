import pytest
import yaml
from jsonschema import Draft202012Validator

from criproxy import features
from criproxy.policy.schema import json_schema
from tests.policy.samples import fault, loaded, problems, pull, resize

SCHEMA = json_schema(features.loader().kinds)


def allowed(text):
    return Draft202012Validator(SCHEMA).is_valid(yaml.safe_load(text))


def test_it_is_a_schema():
    Draft202012Validator.check_schema(SCHEMA)


def test_every_field_is_described():
    for name, model in SCHEMA["$defs"].items():
        assert [key for key, field in model["properties"].items() if not field.get("description")] == [], name


@pytest.mark.parametrize(
    "text",
    [
        "",
        pull(),
        pull(""),
        pull(name="10"),
        pull("maxParallel: '3'\n  preempt: 'false'\n  maxIOPressure: '0.5'\n  progress:"),
        pull("largeAbove: 1024\n  pullTimeout: 0\n  stallTimeout: 1m30s"),
        pull("largeAbove: 1.5Gi"),
        resize(more="match: {namespaces: [2024], pods: null, selector: {matchLabels: {a: on, b: 1.10}}}"),
        fault(more="error: {code: Unavailable}\n  expiresAfter: 5m"),
        yaml.safe_dump([yaml.safe_load(pull()), yaml.safe_load(fault())]),
    ],
)
def test_it_allows_what_the_loader_allows(text):
    loaded(text)
    assert allowed(text)


@pytest.mark.parametrize(
    "text",
    [
        "hello",
        "[{}]",
        pull().replace("apiVersion", "#"),
        pull().replace("PullPolicy", "Pull"),
        pull(name="a b"),
        pull("maxParalel: 3"),
        pull("maxParallel: 0"),
        pull("maxParallel: many"),
        pull("maxIOPressure: 101"),
        pull("largeAbove: 4GB"),
        pull("largeAbove: 500m"),
        pull("queueTimeout: 30"),
        resize(more="mode: Warn"),
        resize(more="match: {namespaces: prod}"),
    ],
)
def test_it_refuses_common_mistakes_too(text):
    assert problems(text)
    assert not allowed(text)
