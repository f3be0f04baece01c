"""A real kubelet and containerd while the proxy, or containerd, comes and goes."""

import signal
import time

import pytest

from tests.real.harness.pods import NODE_NAME
from tests.waiting import wait_for

MIB = 2**20


def lapses_of_readiness(node):
    events = node.api.get(f"/api/v1/events?fieldSelector=involvedObject.name={NODE_NAME}")["items"]
    return [event.get("count") for event in events if event["reason"] == "NodeNotReady"]


def container_of(node, name):
    status = node.container_status(name)
    return status["containerID"], status["restartCount"], list(status["state"])


@pytest.fixture(scope="module")
def proxy(node):
    proxy = node.start_proxy()
    node.start_kubelet(proxy.endpoint, config={"nodeStatusUpdateFrequency": "1s"})
    node.run_pod("old")
    return proxy


def test_every_pod_converges_through_twenty_restarts(node, proxy):
    old = container_of(node, "old")
    names = [f"pod-{number}" for number in range(10)]
    status_at, at_boot = 0, lapses_of_readiness(node)
    for number in range(20):
        if number % 2 == 0:
            node.create_pod(name := names[number // 2], node.push_image(name, [1]))
        wait_for(lambda: proxy.client.calls("ListPodSandbox"), "the kubelet to be back")
        # The kubelet asks for Status every 5 s. If it always missed us, this would be one long outage.
        if time.monotonic() - status_at > 8:
            wait_for(lambda: proxy.client.calls("Status"), "the kubelet's health check")
            status_at = time.monotonic()
        proxy.kill() if number % 3 == 0 else proxy.stop()
        proxy.start()
        assert node.is_ready()
    for name in names:
        node.wait_ready(name, timeout=400)
    assert lapses_of_readiness(node) == at_boot
    assert container_of(node, "old") == old

    def running():  # a sandbox and a container each, and no orphan
        return len(node.tasks())

    wait_for(
        lambda: running() == (1 if node.is_crio else 2) * (len(names) + 1), "stray tasks to be stopped", 180
    )
    for name in names:
        node.delete_pod(name, wait=False)


def test_pods_survive_the_runtimes_restart(node, proxy):
    old, pid = container_of(node, "old"), proxy.pid
    node.restart_runtime(signal.SIGKILL)
    node.run_pod("after-containerd")
    assert node.kubectl("exec", "old", "--", "echo", "alive") == "alive\n"
    assert (container_of(node, "old"), proxy.pid) == (old, pid)


@pytest.mark.containerd("CRI-O keeps no partial bytes")
def test_a_pull_interrupted_by_sigkill_resumes(node, proxy):
    image = node.push_image("interrupted", [40])
    layer = image.layers[-1]
    node.link.rate = 8
    node.create_pod("interrupted", image)

    def sent():
        return node.link.bytes_sent(digest=layer.digest)

    wait_for(lambda: sent() > 12 * MIB)
    node.link.rate = 0
    wait_for(lambda: [pull for pull in proxy.client.pulls.list() if pull.bytes_done >= sent()])
    proxy.kill()
    wait_for(lambda: not node.link.in_flight, "containerd to drop the download")
    proxy.start()
    node.link.rate = None
    node.wait_ready("interrupted")
    first, *_, last = [each for each in node.link.requests if each.reference == layer.digest]
    assert first.range in (None, "bytes=0-")
    assert int(last.range.removeprefix("bytes=").rstrip("-")) > 10 * MIB
    assert sent() < layer.size + 2 * MIB
