"""What is particular to CRI-O, and the contract that keeps the simulator's manner of it true."""

import math
import os
import signal

import pytest

from criproxy.cri.v1 import cri_pb2 as cri
from criproxy.testing import FakeKubelet, SimulatedRuntime
from criproxy.testing.simulator.crio import SEARCHED_REGISTRY
from tests.features.events.support import CREATED, DELETED, STARTED, STOPPED, Listener, facts
from tests.features.pulls.support import MIB, SECONDS, find, policy, wait_state
from tests.features.resize import samples
from tests.real.harness import BUSYBOX, CRIO, OTHER_REGISTRY, REGISTRY, runtimes, settings
from tests.real.resizes import Pod
from tests.real.test_events import live_a_pod
from tests.waiting import wait_for


@pytest.fixture(scope="module", params=runtimes())
def node(make_node, request):
    with make_node(request.param) as node:
        yield node


@pytest.fixture(scope="module")
def proxy(node):
    proxy = node.start_proxy(kube=True)
    yield proxy
    assert proxy.logs("feature.crashed") == []


def with_flags(node, *flags):
    node.runtime_flags = list(flags)
    node.restart_runtime(signal.SIGKILL)


def manner(endpoint, registry, downloads, set_rate, restart):
    def files():
        return {each: sum(file.stat().st_size for file in each.iterdir()) for each in downloads.iterdir()}

    def memory():
        return kubelet.container_status(pod.container_id).resources.linux.memory_limit_in_bytes // MIB

    with FakeKubelet(endpoint) as kubelet:
        yield "name", kubelet.call("Version").runtime_name
        set_rate(4)
        pull = kubelet.start_pull("short:1")
        (folder,) = wait_for(lambda: [each for each, size in files().items() if size > 2 * MIB])
        yield "folder", folder.name[:24]
        pull.cancel()
        wait_for(lambda: not os.listdir(downloads), "a cancel to delete the bytes")
        set_rate(None)
        yield (
            "reference",
            kubelet.start_pull("short:1").result(SECONDS).image_ref.replace(registry, "R")[:-64],
        )
        image = kubelet.call("ImageStatus", cri.ImageStatusRequest(image={"image": "short:1"})).image
        yield "image", (len(image.id), [tag.replace(registry, "R") for tag in image.repo_tags])

        with Listener(endpoint, wait=False) as listener:
            pod = kubelet.run_pod("gone", image="short:1")
            yield (
                "image of a container",
                kubelet.container_status(pod.container_id).image.image.replace(registry, "R"),
            )
            kubelet.remove_pod(pod)
            gone, pod = pod, kubelet.run_pod("resized", image=BUSYBOX, resources={"memory_limit": 64 * MIB})
            listener.wait_event(pod.container_id, STARTED)
        yield "deleted", [DELETED in listener.steps()[each] for each in (gone.container_id, gone.sandbox_id)]
        kubelet.resize(pod.container_id, memory_limit=128 * MIB)
        yield "resized", memory()
    restart()
    with FakeKubelet(endpoint) as kubelet:
        yield "restarted", memory()
        kubelet.remove_pod(pod)


def test_the_simulator_has_its_manner(node, folder):
    with_flags(node, "--enable-pod-events")
    node.push_image("short", [40])
    real = dict(
        manner(
            node.runtime_endpoint,
            REGISTRY,
            node.path(settings.CRIO_DOWNLOADS),
            lambda rate: setattr(node.link, "rate", rate),
            lambda: with_flags(node),
        )
    )
    (downloads := folder / "downloads").mkdir()
    with SimulatedRuntime(folder / "crio.sock", crio=True, download_dir=downloads) as runtime:
        runtime.define_image("short:1", [40 * MIB])
        simulated = manner(
            runtime.endpoint,
            SEARCHED_REGISTRY,
            downloads,
            lambda rate: runtime.set_link_rate(rate * MIB if rate else math.inf),
            lambda: (runtime.stop(), runtime.start()),
        )
        assert dict(simulated) == real
    assert (real["name"], real["deleted"], real["restarted"]) == (CRIO, [False, False], 64)
    with FakeKubelet(node.runtime_endpoint) as kubelet, kubelet.events(timeout=SECONDS) as events:
        assert list(events) == []  # as in the simulator's `events="ends"`


def test_pulls_show_their_own_bytes_and_a_small_one_passes_the_large(node, proxy):
    proxy.write_policy(policy(maxParallelLarge=1, largeAbove="1Mi"))
    proxy.client.reload()
    large = [node.push_image(f"large-{size}", [size], busybox=False) for size in (16, 32)]
    node.link.weather[REGISTRY].hang, node.link.rate = "layer", 16  # halfway
    with FakeKubelet(proxy.endpoint) as kubelet:
        calls = []
        for image in large:
            calls.append(kubelet.start_pull(str(image)))
            wait_state(proxy, image, "downloading", lambda pull: pull.bytes_per_second)
        for image in large:
            pull = wait_state(
                proxy, image, "pulling", lambda pull, n=image.layer_bytes: pull.bytes_done > n / 2 - MIB
            )
            assert (pull.bytes_done < image.layer_bytes / 2 + MIB, pull.HasField("bytes_total")) == (
                True,
                False,
            )
        kubelet.pull(str(node.push_image("small", registry=OTHER_REGISTRY)))
        node.link.weather[REGISTRY].hang = node.link.rate = None
        for call, image in zip(calls, large, strict=True):
            call.result(SECONDS)
            assert (find(proxy, image).pauses, node.link.bytes_sent(digest=image.layers[0].digest)) == (
                0,
                image.layer_bytes,
            )


def test_with_its_own_events_on_a_sandboxs_deletion_is_made_up_for(node, proxy):
    with_flags(node, "--enable-pod-events")
    wait_for(lambda: proxy.client.status().runtime.reachable, "the proxy to reconnect")
    with Listener(proxy.endpoint) as listener, FakeKubelet(proxy.endpoint) as kubelet:
        _, expected = live_a_pod(node, kubelet, "evented", listener)
        assert facts(proxy)["source"] == "runtime"
    # It tells of a stop even for a container that is removed before its start.
    assert listener.steps() == {
        key: steps if STARTED in steps else [CREATED, STOPPED, DELETED] for key, steps in expected.items()
    }
    with_flags(node)


def test_a_shrink_is_declined_after_it_has_forgotten_a_growth_that_we_never_saw(node, proxy):
    node.start_kubelet()
    node.push_image("grown")  # a short name for which the machine has no alias, as it may for busybox
    pod = Pod(node, proxy, "grown", image="grown:1")
    pod.resize(memory="512Mi")
    pod.wait_resized(200, 512)
    with_flags(node)
    node.start_kubelet(proxy.endpoint)
    pod.enforce(samples.policy(samples.NEVER_SHRINK, match={"images": [f"{REGISTRY}/*"]}))
    pod.resize(memory="256Mi")
    pod.wait_declined("memory limit 512Mi -> 256Mi")
    assert pod.limits == (200, 512)
