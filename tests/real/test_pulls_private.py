"""Where the kubelet checks who may use an image (KEP-2535), fetching ahead opens none to another pod."""

import json

import pytest

from tests.features.pulls.support import find, prepull, wait_state
from tests.real.ahead import (
    CRAWL,
    GATE_ON,
    assert_cannot_use,
    create_waiting_pod,
    ended,
    is_present,
    let_start,
)
from tests.real.harness import PRIVATE_REGISTRY
from tests.waiting import wait_for

pytestmark = pytest.mark.containerd("CRI-O gets no prefetch")

SETTING = "imagePullCredentialsVerificationPolicy"
ALWAYS = GATE_ON | {SETTING: "AlwaysVerify"}


@pytest.fixture(scope="module")
def proxy(node):
    return node.start_proxy(kube=True)


def finding(node, proxy, cli):
    pid = node.processes["kubelet"].pid
    shown = cli("doctor", "-ojson", f"--kubelet-pid={pid}", daemon=proxy, code=None).stdout
    return next(each for each in json.loads(shown) if each["check"] == "private-images")


def test_by_default_only_what_needs_no_secret_is_fetched(node, proxy, cli):
    node.start_kubelet(proxy.endpoint, config=GATE_ON)
    private, public = node.push_image("closed", [1], registry=PRIVATE_REGISTRY), node.push_image("open", [1])
    create_waiting_pod(node, "owner", private, public, spec=node.create_pull_secret())
    proxy.write_policy(prepull(private, pullSecrets=["default/registry"]))
    wait_for(lambda: is_present(node, public), "the public image")
    wait_for(
        lambda: "no pull secret was used" in str(proxy.client.status().warnings), "the Prepull's warning"
    )
    assert [request for request in node.link.requests if request.account] == []
    assert f"{SETTING}: AlwaysVerify" in finding(node, proxy, cli)["cure"]
    let_start(node, "owner")
    node.wait_ready("owner")
    assert_cannot_use(node, "stranger", private)
    proxy.write_policy("")


def test_with_always_verify_secrets_are_used_also_after_a_kill(node, proxy, cli):
    node.start_kubelet(proxy.endpoint, config=ALWAYS)
    assert finding(node, proxy, cli)["severity"] == "ok"
    image = node.push_image("resumed", [8], registry=PRIVATE_REGISTRY)
    node.link.held = {"resumed"}
    create_waiting_pod(node, "resumed", image, spec=node.create_pull_secret())
    wait_state(proxy, image, "downloading")
    proxy.kill()
    node.link.reset()
    proxy.start()
    assert wait_for(lambda: ended(proxy, image)) == [("prefetch", "success")]
    assert is_present(node, image)
    assert_cannot_use(node, "stranger-resumed", image)
    let_start(node, "resumed")
    node.wait_ready("resumed")


def test_a_kill_at_any_step_opens_nothing(node, proxy):
    """One kill finds a pod at each step. Then the kubelet goes past the proxy, as under the bypass."""
    node.start_kubelet(proxy.endpoint, config=ALWAYS)
    steps = ("stored", "paused", "taken-over", "queued", "bound")
    images = {step: node.push_image(step, [8], registry=PRIVATE_REGISTRY) for step in steps}

    def bind(step, state=None):
        create_waiting_pod(node, step, images[step], spec=node.create_pull_secret())
        return state and wait_state(proxy, images[step], state)

    bind("stored", "done")
    node.link.rate = CRAWL
    bind("paused", "downloading")
    bind("taken-over")
    wait_for(lambda: find(proxy, images["taken-over"]), "its prefetch")
    let_start(node, "taken-over")
    wait_state(proxy, images["taken-over"], "downloading", lambda pull: not pull.background)
    wait_state(proxy, images["paused"], "paused")
    bind("queued", "queued")
    bind("bound")
    proxy.kill()
    node.link.reset()
    node.start_kubelet(config=ALWAYS)

    assert is_present(node, images["stored"])
    for step in steps:
        assert_cannot_use(node, f"before-{step}", images[step])
    for step in {*steps} - {"taken-over"}:
        let_start(node, step)
    for step in steps:
        node.wait_ready(step)
        assert_cannot_use(node, f"after-{step}", images[step])
