"""A team stages a release with the annotation `criproxy/prefetch`, under the real kubelet."""

import pytest

from criproxy.core.staging import ANNOTATION, CONDITION, is_about
from tests.features.pulls.support import MIB
from tests.real.ahead import CRAWL, GATE_ON, assert_cannot_use, ended, has_layers, is_present, runs
from tests.real.harness import BUSYBOX, PASSWORD, PRIVATE_REGISTRY
from tests.scraping import total
from tests.waiting import wait_for

pytestmark = pytest.mark.containerd("CRI-O gets no prefetch")
UNUSED = "criproxy_background_unused_bytes_total"


@pytest.fixture(scope="module")
def proxy(node):
    proxy = node.start_proxy(kube=True)
    node.start_kubelet(proxy.endpoint, config=GATE_ON)
    return proxy


def annotate(node, name, *images):
    change = f"{ANNOTATION}={','.join(map(str, images))}" if images else f"{ANNOTATION}-"
    node.kubectl("annotate", "--overwrite", "pod", name, change)


def stage(node, name, image, reason):
    """Returns the message, once the condition gives that reason."""

    def answer():
        found = node.pod_condition(name, CONDITION)
        return found and found["reason"] == reason and is_about(found["message"], [str(image)]) and found

    annotate(node, name, image)
    return wait_for(answer, f"{name} to say {reason}")["message"]


def test_a_private_release_is_fetched_once_across_its_pods_deletion_and_opens_to_nobody(node, proxy):
    node.link.reset()
    old, new = (node.push_image(f"shop:{n}", [8 * n - 7], registry=PRIVATE_REGISTRY) for n in (1, 2))
    node.run_pod("old", old, spec=node.create_pull_secret())
    node.link.rate = CRAWL
    stage(node, "old", new, "Fetching")
    wait_for(lambda: node.link.bytes_sent(digest=new.layers[-1].digest), "the first bytes")
    node.delete_pod("old")
    node.link.rate = None
    wait_for(lambda: ("prefetch", "success") in ended(proxy, new), "the fetch to go on")
    assert not is_present(node, new)
    assert_cannot_use(node, "stranger", new)
    node.run_pod("new", new, spec=node.create_pull_secret())
    assert runs(node, "new", new)
    assert f"{new} was already there." in proxy.client.starts.explain("new").summary
    assert "already there" not in proxy.client.starts.explain("old").summary
    assert node.link.bytes_sent(digest=new.layers[-1].digest) < 10 * MIB
    assert total(node.proxy_get(proxy), UNUSED) == 0
    assert PASSWORD not in stage(node, "new", f"{PRIVATE_REGISTRY}/shop:9", "NotFound")


def test_the_condition_follows_the_annotation_through_a_restart(node, proxy):
    node.link.reset()
    old, new, other = (node.push_image(name, [2]) for name in ("web:1", "web:2", "other:2"))
    init = {"name": "init", "image": str(old), "command": ["true"]}
    node.run_pod("web", BUSYBOX, spec={"initContainers": [init]})
    assert "no image of the repository" in stage(node, "web", other, "Refused")
    assert "already on the node" in stage(node, "web", old, "Fetched")
    stage(node, "web", new, "Fetched")
    node.kubectl("wait", "pod/web", f"--for=condition={CONDITION}")

    assert (has_layers(node, new), is_present(node, new), node.link.bytes_sent("other")) == (True, False, 0)
    proxy.stop()
    annotate(node, "web")
    proxy.start()
    wait_for(
        lambda: not (node.pod_condition("web", CONDITION) or has_layers(node, new)),
        "the condition and the layers to go",
    )
    wait_for(lambda: total(node.proxy_get(proxy), UNUSED) >= 2 * MIB, "the bytes to be counted")
