"""Pulls for a real kubelet's pods, and what shows on those pods."""

import json
import re

import pytest

from tests.features.pulls.support import MIB, find, policy, wait_state
from tests.real.harness import OTHER_REGISTRY, REGISTRY, Weather
from tests.waiting import wait_for

PROGRESS = {"interval": "1s", "podCondition": True}
CONDITION = "criproxy/ImagesPulled"


@pytest.fixture(scope="module")
def shared_proxy(node):
    proxy = node.start_proxy(kube=True)
    node.start_kubelet(proxy.endpoint)
    return proxy


@pytest.fixture
def proxy(node, shared_proxy):
    node.link.reset()
    configure(shared_proxy)
    yield shared_proxy
    node.link.reset()
    for pod in node.list_pods():
        node.delete_pod(pod["metadata"]["name"], wait=False)
    wait_for(lambda: not shared_proxy.client.pulls.list(), "all pulls to end")
    wait_for(lambda: len(node.leases()) == kept_leases(shared_proxy), "no lease but deleted pods' to be left")
    assert shared_proxy.logs("feature.crashed") == []


def kept_leases(proxy):
    return proxy.client.status().features["pulls"]["keptLeases"]


def configure(proxy, **spec):
    proxy.write_policy(policy(progress=PROGRESS, prefetch=False, **spec))
    proxy.client.reload()


def at_work(node):
    """The state of a pull that has had no byte."""
    return "pulling" if node.is_crio else "downloading"


def progress_events(node, pod):
    return [event["message"] for event in node.pod_events(pod) if event["reason"] == "PullProgress"]


def wait_condition(node, pod, reason, words=""):
    def shown():
        condition = node.pod_condition(pod, CONDITION)
        return condition.get("reason") == reason and words in condition["message"] and condition

    return wait_for(shown, f"{pod} to show {reason} {words}")


def test_six_pods_never_have_more_than_max_parallel_pulls_at_the_runtime(node, proxy):
    configure(proxy, maxParallel=2)
    node.link.rate = 0
    for n in range(6):
        node.create_pod(f"six-{n}", node.push_image(f"six-{n}", [2]))
    wait_for(lambda: len(proxy.client.pulls.list()) == 6 and len(node.link.in_flight) == 2)
    assert len({request.repository for request in node.link.requests} - {""}) == 2
    node.link.rate = 10
    for n in range(6):
        node.wait_ready(f"six-{n}")
    assert node.link.peak_repositories == 2


@pytest.mark.containerd("it needs a total")
def test_events_and_the_condition_for_a_pod_with_two_containers(node, proxy):
    first, second = node.push_image("first", [30]), node.push_image("second", [5])
    node.link.rate, node.link.held = 1, {"second"}
    node.create_pod("pair", containers=[{"name": "a", "image": first}, {"name": "b", "image": second}])
    pace = rf'Pulling "{first}": \d+% of 32 MiB, [\d.]+ .iB/s, \w+ left'
    wait_for(lambda: any(re.fullmatch(pace, message) for message in progress_events(node, "pair")))
    wait_for(lambda: re.search(pace, node.kubectl("describe", "pod", "pair")), "the pace to be described")
    pulling = wait_condition(node, "pair", "Pulling", "% of 32 MiB")

    node.link.rate = None
    both = wait_condition(node, "pair", "Pulling", f"{second}: 2")
    assert f"{first}: pulled, 32 MiB" in both["message"]
    assert (both["status"], both["lastTransitionTime"]) == ("False", pulling["lastTransitionTime"])
    node.link.held.clear()
    assert wait_condition(node, "pair", "Pulled")["status"] == "True"
    last = r'Pulled ".*": \d+ MiB, \S+ queued, \S+ pulling'
    wait_for(
        lambda: [bool(re.fullmatch(last, message)) for message in progress_events(node, "pair")] == [True] * 2
    )
    node.wait_ready("pair")


def test_a_critical_pod_goes_first_and_a_deleted_pods_pull_ends(node, proxy):
    configure(proxy, maxParallel=1)
    node.link.rate = 0
    images = {name: node.push_image(name, [1]) for name in ("doomed", "plain", "critical")}
    for name, priority, state in (
        ("doomed", 0, at_work(node)),
        ("plain", 0, "queued"),
        ("critical", 900, "queued"),
    ):
        node.create_pod(name, images[name], priority=priority or None)
        wait_state(proxy, images[name], state)
    wait_condition(node, "plain", "Queued", "queued at position 2, waiting for a free slot")
    node.delete_pod("doomed")
    assert find(proxy, images["doomed"]).result == "pod_deleted"
    assert wait_state(proxy, images["critical"], at_work(node)).priority == 900


def test_a_deleted_pods_pull_goes_on_where_its_bytes_could_not_be_kept(node, proxy):
    image = node.push_image("brief", [60], registry=OTHER_REGISTRY)
    node.link.weather[OTHER_REGISTRY] = Weather(ignore_range=True, rate=4)
    node.create_pod("brief", image)
    # On containerd, the probe of the registry comes first.
    wait_state(proxy, image, "downloading", lambda pull: pull.pauses or node.is_crio)
    node.delete_pod("brief", wait=False)
    sent = node.link.bytes_sent("brief")
    wait_for(lambda: node.link.bytes_sent("brief") > sent + 12 * MIB, "the pull to go on")
    node.link.weather[OTHER_REGISTRY].rate = None
    assert wait_state(proxy, image, "done").result == "success"


def test_a_failed_pull_shows_until_the_image_is_put_right(node, proxy):
    node.create_pod("typo", f"{REGISTRY}/tpyo:1")
    assert (
        wait_condition(node, "typo", "Failed", "manifest" if node.is_crio else "not found")["status"]
        == "False"
    )
    fixed = {"name": "app", "image": str(node.push_image("typo", [0.1]))}
    node.api.patch("/api/v1/namespaces/default/pods/typo", {"spec": {"containers": [fixed]}})
    assert "tpyo" not in wait_condition(node, "typo", "Pulled")["message"]


def test_a_crash_leaves_no_stale_condition(node, proxy):
    image = node.push_image("orphan", [2])
    node.link.rate = 0
    node.create_pod("orphan", image)
    wait_condition(node, "orphan", "Pulling")
    proxy.kill()
    node.link.rate = None
    node.pull_directly(image)  # so the kubelet never asks again
    proxy.start()
    node.wait_ready("orphan")
    assert wait_condition(node, "orphan", "Pulled")["status"] == "True"
    list(proxy.client.pulls.pull(str(image)))  # ends the lease that was kept for it


def test_kubeadm_pulls_through_the_proxy(node, proxy, cli):
    version = node.run(["kubeadm", "version", "-o", "short"]).stdout.strip()
    options = [f"--kubernetes-version={version}", f"--image-repository={REGISTRY}"]
    names = node.run(["kubeadm", "config", "images", "list", *options]).stdout
    for name in names.split():
        node.push_image(name.partition("/")[2], [0.1])
    node.run(["kubeadm", "config", "images", "pull", f"--cri-socket={proxy.endpoint}", *options])
    assert {wait_state(proxy, name, "done").result for name in names.split()} == {"success"}
    again = cli("pull", "-", "--if-not-present", "-o", "json", daemon=proxy, input=names).stdout
    assert [(pull["image"], pull["result"]) for pull in json.loads(again)] == [
        (n, "present") for n in names.split()
    ]


def test_pulls_go_on_while_the_api_server_is_down(node, proxy):
    configure(proxy, maxParallel=1)
    node.link.rate = 0
    images = [node.push_image(f"outage-{n}", [1]) for n in range(2)]
    for image, state in zip(images, (at_work(node), "queued"), strict=True):
        node.create_pod(image.repository, image)
        wait_state(proxy, image, state)
    node.stop_apiserver()
    try:
        wait_state(proxy, images[1], "queued", lambda pull: pull.queue_seconds > 2.5)  # so a report is due
        node.link.rate = None
        assert [wait_state(proxy, image, "done").result for image in images] == ["success"] * 2
    finally:
        node.start_apiserver()
    wait_condition(node, "outage-1", "Pulled")


def test_progress_shows_a_rate_on_any_runtime(node, proxy):
    node.link.rate = 2
    node.create_pod("paced", node.push_image("paced", [60]))
    wait_for(lambda: re.search(r"(so far|of 62 MiB), [\d.]+ .iB/s", str(progress_events(node, "paced"))))
