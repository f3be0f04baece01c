"""What the tests of the shipped fault scenarios share."""

from contextlib import contextmanager
from pathlib import Path

from criproxy.testing import Proxy
from tests.waiting import wait_for

SCENARIOS = Path(__file__).parents[2] / "policies" / "faults"
PATIENCE_SECONDS = 180


@contextmanager
def attached(daemon):
    """What the `criproxy` fixture gives a test that attaches to a node's daemon."""
    with Proxy.attach(daemon.admin_socket) as proxy:
        yield proxy
    assert daemon.logs("feature.crashed") == []


def scenario(proxy, name):
    return proxy.fault_from(SCENARIOS / f"{name}.yaml")


def wait_for_event(node, pod, reason, text):
    def found():
        return [e for e in node.pod_events(pod) if e["reason"] == reason and text in e["message"]]

    return wait_for(found, f"a {reason} event of {pod} that says {text!r}", PATIENCE_SECONDS)[0]


def arrived_seconds(call):
    return call.started_at.ToNanoseconds() / 1e9
