"""The real kubelet with EventedPLEG. It relists only every 300 s, so what it sees here came as events."""

import signal

import pytest

from tests.features.events.support import facts
from tests.real.crashes import crash_and_wait
from tests.real.harness import BUSYBOX, DEFAULT_CONTAINERD, NEWEST_CONTAINERD, runtimes
from tests.waiting import wait_for

pytestmark = pytest.mark.parametrize(
    "each_node", runtimes(DEFAULT_CONTAINERD, NEWEST_CONTAINERD), indirect=True
)


@pytest.fixture(scope="module")
def proxy(each_node):
    proxy = each_node.start_proxy()
    each_node.start_kubelet(proxy.endpoint, config={"featureGates": {"EventedPLEG": True}})
    wait_for(lambda: facts(proxy)["subscribers"] == 1, "the kubelet to subscribe")
    proxy.first_stream = proxy.client.calls("GetContainerEvents")[0].sequence
    return proxy


def assert_still_evented(node, proxy):
    """Its first and only stream is still open."""
    assert facts(proxy)["subscribers"] == 1
    assert facts(proxy)["source"] == ("runtime" if node.runtime.startswith("2.") else "synthetic")
    assert [call.sequence for call in proxy.client.calls("GetContainerEvents")] == [proxy.first_stream]
    assert proxy.logs("events.failed") == []


def exit_code(node, name):
    return node.container_status(name).get("state", {}).get("terminated", {}).get("exitCode")


def test_it_runs_restarts_and_deletes_pods(each_node, proxy):
    node = each_node
    node.create_pod("job", command=["sh", "-c", "exit 3"], spec={"restartPolicy": "Never"})
    node.create_pod("broken", command=["/absent"], spec={"restartPolicy": "Never"})
    init = {"name": "init", "image": BUSYBOX, "command": ["true"]}
    pod = node.run_pod("web", spec={"initContainers": [init]})
    assert wait_for(lambda: node.get_pod("web")["status"].get("podIP")), pod
    wait_for(lambda: exit_code(node, "job") == 3, "the job's exit code")
    if node.runtime == "1.6":  # 2.1 sends no event for a failed start
        wait_for(lambda: exit_code(node, "broken") == 128, "the failed start")

    crashed = node.crash_container("web")
    wait_for(
        lambda: "running" in node.container_status("web")["state"] and node.container_id("web") != crashed
    )
    assert node.container_status("web")["lastState"]["terminated"]["exitCode"] == 137

    node.delete_all_pods(timeout=120)
    assert_still_evented(node, proxy)


def test_it_stays_evented_through_more_restarts_of_the_runtime_than_it_would_forgive(each_node, proxy):
    node = each_node
    node.run_pod("survivor", spec={"restartPolicy": "Never"})
    for count in range(1, 7):
        node.restart_runtime(signal.SIGKILL if count % 2 else signal.SIGTERM)
        if not node.is_crio:  # with no stream to lose, the proxy may not notice
            wait_for(lambda count=count: len(proxy.logs("events.resumed")) >= count, "the events to resume")
    print(f"the kubelet saw the crash after {crash_and_wait(node, 'survivor'):.3f} s")
    wait_for(lambda: exit_code(node, "survivor") == 137, "the kubelet to see the crash")
    assert_still_evented(node, proxy)
