"""Small valid policies, and shorthands for loading text."""

from types import SimpleNamespace

import pytest

from criproxy import features
from criproxy.policy.load import PolicyError, Source


def loader(faults_enabled=True):
    return features.loader(SimpleNamespace(enable_faults=faults_enabled, features=None))


def parse(sources, **options):
    return loader(**options).parse(sources)


def load(path):
    return loader().load(path)


def document(kind, name, spec):
    return f"apiVersion: criproxy/v1\nkind: {kind}\nmetadata: {{name: {name}}}\nspec:\n  {spec}\n"


def pull(spec="maxParallel: 3", name="default"):
    return document("PullPolicy", name, spec)


def resize(name="memory", more=""):
    return document("ResizePolicy", name, f"validations: [{{expression: 'true', message: never}}]\n  {more}")


def fault(name="slow", more=""):
    return document("Fault", name, f"match: {{methods: [PullImage]}}\n  delay: 1s\n  {more}")


def source(text, name="p.yaml"):
    return Source(name, text if isinstance(text, bytes) else text.encode())


def loaded(text, **options):
    return parse([source(text)], **options)


def problems(text):
    with pytest.raises(PolicyError) as caught:
        loaded(text)
    return caught.value.problems


def problem(text):
    (only,) = problems(text)
    return only
