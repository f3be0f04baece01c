"""Short ways to write faults, and to see how a call failed."""

import json

import grpc
import pytest

from criproxy.features.faults.policy import Fault
from criproxy.policy.load import Source
from tests.policy.samples import parse


def document(name, *methods, match=None, **spec):
    match = ({"methods": methods} if methods else {}) | (match or {})
    return {
        "apiVersion": "criproxy/v1",
        "kind": "Fault",
        "metadata": {"name": name},
        "spec": {"match": match, **spec},
    }


def text(*documents):
    return json.dumps(documents, indent=1)


def fault(*arguments, **spec):
    return parse([Source("f.json", text(document(*arguments, **spec)).encode())]).of(Fault)[0]


def failure(function, *arguments, **options):
    """The code's name and the text of the gRPC error that `function` must raise."""
    with pytest.raises(grpc.RpcError) as caught:
        function(*arguments, **options)
    return caught.value.code().name, caught.value.details()
