"""A node agent that stops and resumes, under the real kubelet on each real containerd."""

import asyncio
import json
from datetime import datetime

import pytest

from criproxy.client import EventStream
from criproxy.testing import FakeKubelet
from tests.features.events.support import STARTED, Listener, facts
from tests.real.harness.pods import BUSYBOX
from tests.waiting import wait_for

NEVER = {"restartPolicy": "Never"}


@pytest.fixture(scope="module")
def proxy(each_node):
    """It starts after the pod `old`, whose image it therefore never hears named."""
    each_node.start_kubelet()
    each_node.run_pod("old", spec=NEVER)
    each_node.stop_kubelet()
    proxy = each_node.start_proxy()
    each_node.start_kubelet(proxy.endpoint)
    return proxy


def listen_and_leave(proxy):
    async def visit():
        async with EventStream(proxy.admin_socket) as stream:
            return stream.since

    since = asyncio.run(visit())
    wait_for(lambda: facts(proxy)["source"] == "idle")
    return since


def resume(cli, proxy, since):
    """What `events --since` gives. Following then, which brings containerd's backlog, must add nothing."""

    def read():
        lines = cli(
            "events", f"--since={since}", "--no-follow", "-o", "json", "-t", "container", daemon=proxy
        )
        return [json.loads(line) for line in lines.stdout.splitlines()]

    events = read()
    listen_and_leave(proxy)
    assert [event for event in read() if event not in events and event["type"] != "container.deleted"] == []
    assert "gap" not in [event["type"] for event in events]
    return events


def exits(events):
    return sorted(
        (
            event["subject"]["pod"],
            event["exitCode"],
            event["reason"],
            event["attempt"],
            event["subject"]["image"],
        )
        for event in events
        if event["type"] == "container.stopped"
    )


def ending(node, name):
    return node.container_status(name).get("state", {}).get("terminated")


def test_exits_while_nobody_listens_are_told_once(each_node, proxy, cli):
    node = each_node
    since = listen_and_leave(proxy)
    with Listener(node.runtime_endpoint, wait=False) as other:
        node.create_pod("job", command=["sh", "-c", "exit 3"], spec=NEVER)
        node.create_pod("done", command=["true"], spec=NEVER)
        job = wait_for(lambda: ending(node, "job"), "the job to end")
        done = wait_for(lambda: ending(node, "done"), "the other job to end")
        for each in (job, done) if node.runtime.startswith(("1.7", "2.")) else ():
            other.wait_event(each["containerID"].rpartition("/")[2], STARTED)
    node.delete_pod("job")
    with FakeKubelet(proxy.endpoint) as collector:  # the kubelet may take a minute to get to it
        collector.remove_container(job["containerID"].rpartition("/")[2])

    events = resume(cli, proxy, since)
    assert exits(events) == [("done", 0, "Completed", 0, BUSYBOX), ("job", 3, "Error", 0, BUSYBOX)]
    of_job = [event for event in events if event["subject"]["pod"] == "job"]
    assert [event["type"][10:] for event in of_job] == [
        "creating",
        "created",
        "started",
        "stopped",
        "deleted",
    ]
    finished = datetime.fromisoformat(of_job[3]["finishedAt"])
    assert finished.replace(microsecond=0) == datetime.fromisoformat(job["finishedAt"])


def test_an_exit_while_the_proxy_is_dead_is_told_once(each_node, proxy, cli):
    since = listen_and_leave(proxy)
    proxy.kill()
    crashed = each_node.crash_container("old")
    wait_for(lambda: crashed not in each_node.tasks(), "the exit")
    proxy.start()
    wait_for(lambda: ending(each_node, "old"), "the kubelet to see the exit")
    assert exits(resume(cli, proxy, since)) == [("old", 137, "Error", 0, BUSYBOX)]
