"""Where the kubelet checks who may use an image (KEP-2535), fetching ahead opens none to another pod."""

import json

import pytest

from tests.features.pulls.support import prepull, wait_state
from tests.real.ahead import GATE_ON, assert_cannot_use, create_waiting_pod, ended, is_present, let_start
from tests.real.harness import PRIVATE_REGISTRY
from tests.waiting import wait_for

pytestmark = pytest.mark.containerd("CRI-O gets no prefetch")

SETTING = "imagePullCredentialsVerificationPolicy"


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


def test_with_always_verify_secrets_are_used_and_a_kill_at_any_step_opens_nothing(node, proxy, cli):
    node.start_kubelet(proxy.endpoint, config=GATE_ON | {SETTING: "AlwaysVerify"})
    assert finding(node, proxy, cli)["severity"] == "ok"
    for step in ("downloading", "stored"):
        image = node.push_image(step, [8], registry=PRIVATE_REGISTRY)
        node.link.held = {step} if step == "downloading" else set()
        create_waiting_pod(node, step, image, spec=node.create_pull_secret())
        wait_state(proxy, image, "downloading" if node.link.held else "done")
        proxy.kill()
        node.link.reset()
        if step == "stored":  # as under the bypass
            node.start_kubelet(config=GATE_ON | {SETTING: "AlwaysVerify"})
        else:
            proxy.start()
            assert wait_for(lambda image=image: ended(proxy, image)) == [("prefetch", "success")]
        assert is_present(node, image)
        assert_cannot_use(node, f"stranger-{step}", image)
        let_start(node, step)
        node.wait_ready(step)
