"""The admin stream, through the public client."""

import asyncio
import contextlib
import re
from pathlib import Path

import grpc
import pytest

from criproxy.client import AdminError, Event, EventStream, reconcile
from criproxy.features.events import client as client_module
from criproxy.testing import FakeKubelet
from tests.features.events.support import Listener, facts
from tests.waiting import until

POLICY = """
apiVersion: criproxy/v1
kind: ResizePolicy
metadata: {name: small}
spec:
  validations: [{expression: 'new.memoryLimit <= quantity("1Gi")', message: too large}]
"""


@pytest.fixture
def daemon(runtime, start_daemon):
    return start_daemon(runtime.endpoint)


@pytest.fixture
def kubelet(daemon):
    with FakeKubelet(daemon.endpoint) as kubelet:
        yield kubelet


async def up_to(stream, kind):
    events = []
    async with asyncio.timeout(60):
        async for event in stream:
            events.append(event)
            if event.type == kind:
                break
    return events


@contextlib.asynccontextmanager
async def running(coroutine):
    task = asyncio.create_task(coroutine)
    yield task
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


async def test_a_pods_life_is_numbered_named_and_free_of_secrets(runtime, daemon, kubelet):
    path = daemon.admin_socket
    async with EventStream(path) as stream, EventStream(path, namespaces="bank", types="stopped") as narrow:
        secret = {"token": "hunter2"}
        pod = kubelet.run_pod("web", namespace="shop", annotations=secret, labels=secret)
        runtime.exit_container(pod.container_id, 3)
        kubelet.remove_pod(pod)
        events = await up_to(stream, "sandbox.deleted")
        kubelet.stop_pod(kubelet.run_pod("vault", namespace="bank"))
        assert [(e.type, e.subject.pod) for e in await up_to(narrow, "sandbox.stopped")] == [
            ("container.stopped", "vault"),
            ("sandbox.stopped", "vault"),
        ]

    assert [event.sequence - events[0].sequence for event in events] == list(range(len(events)))
    assert b"hunter2" not in b"".join(event.SerializeToString() for event in events)
    assert {(event.subject.namespace, event.subject.pod_uid) for event in events} == {("shop", pod.uid)}
    assert [(event.type, event.origin) for event in events if event.subject.container == "app"] == [
        ("container.creating", "proxy"),
        *((f"container.{step}", "runtime") for step in ("created", "started", "stopped", "deleted")),
    ]
    assert events[0].type == "sandbox.creating"
    [stopped] = [event for event in events if event.HasField("exit_code")]
    assert (stopped.id, stopped.exit_code, stopped.summary) == (pod.container_id, 3, "exit code 3 (Error)")

    # Only admin clients were listening, so the next CRI subscriber inherits all of it.
    await until(lambda: facts(daemon)["source"] == "idle")
    with Listener(daemon.endpoint) as heir:
        heir.wait_count(14)
    assert heir.events[0].container_id == pod.sandbox_id


async def test_pulls_and_resizes_take_their_place_among_the_events(runtime, start_daemon):
    daemon = start_daemon(runtime.endpoint, policies=POLICY)
    types = ["creating", "pull.finished", "resize", "container.stopped"]
    async with EventStream(daemon.admin_socket, pods="web", types=types) as stream:
        with FakeKubelet(daemon.endpoint) as kubelet:
            pod = kubelet.run_pod("web", resources={"memory_limit": 2**28})
            with pytest.raises(grpc.RpcError):
                kubelet.resize(pod.container_id, memory_limit=2**31)
            kubelet.stop_pod(pod)
        events = await up_to(stream, "container.stopped")
    assert [event.type for event in events] == [
        "sandbox.creating",
        "pull.finished",
        "container.creating",
        "resize.declined",
        "container.stopped",
    ]
    assert "too large" in events[3].summary


async def test_resuming_is_seamless_whether_or_not_someone_listens(runtime, daemon, kubelet):
    async def resume(since):
        async with EventStream(daemon.admin_socket, since=since, types="stopped") as stream:
            [event] = await up_to(stream, "container.stopped")
            return (event.subject.pod, event.exit_code, event.attempt), stream.since

    with Listener(daemon.endpoint):
        async with EventStream(daemon.admin_socket) as stream:
            since = stream.since
        runtime.exit_container(kubelet.run_pod("first").container_id, 1)
        found, since = await resume(since)
        assert found == ("first", 1, 0)
    await until(lambda: facts(daemon)["source"] == "idle" and runtime.event_subscribers == 0)
    pod = kubelet.run_pod("second")
    runtime.exit_container(pod.container_id, 2)
    kubelet.remove_pod(pod)
    assert (await resume(since))[0] == ("second", 2, 0)


async def test_it_outlives_time_outs_and_a_kill_of_the_daemon(runtime, daemon, kubelet):
    errors, pod = [], kubelet.run_pod("web")
    async with EventStream(daemon.admin_socket, on_disconnect=errors.append) as stream:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(stream), 0.01)
        daemon.kill()
        await until(lambda: errors)
        runtime.exit_container(pod.container_id, 0)
        daemon.start()
        [event] = await up_to(stream, "container.stopped")
    assert event.HasField("exit_code")
    assert (event.exit_code, event.reason, event.restated) == (0, "Completed", False)
    assert event.subject.image == "registry.example/app:1"
    assert [error.code for error in errors] == ["Unavailable"]
    assert [event async for event in stream] == []


async def test_an_absent_daemon_is_an_error_at_first(folder):
    with pytest.raises(AdminError, match="no criproxy is listening"):
        await anext(EventStream(folder / "absent.sock"))


async def test_reconcile_wakes_on_events_and_batches_those_of_a_long_step(
    runtime, daemon, kubelet, monkeypatch
):
    monkeypatch.setattr(client_module.Backoff, "seconds", 3600)
    batches, proceed = [], asyncio.Event()

    async def step(events):
        batches.append([event.type for event in events])
        if events:
            await proceed.wait()

    async with running(reconcile(step, daemon.admin_socket, types="container.started")):
        await until(lambda: len(batches) == 2)  # at once, and again when the subscription is live
        pod = kubelet.run_pod("web")
        await until(lambda: len(batches) == 3)
        assert batches == [[], [], ["container.started"]]
        runtime.emit_events(pod.container_id, 2)
        proceed.set()
        await until(lambda: sum(map(len, batches)) == 3)

    with pytest.raises(AdminError, match="no event has the type 'stoped'"):
        await reconcile(step, daemon.admin_socket, types="stoped")


def test_a_batch_that_is_full_gives_way_to_a_gap():
    batch = []
    for sequence in range(1, client_module.MAX_BATCH + 3):
        client_module.add_to_batch(batch, Event(sequence=sequence, type="container.started"))
    assert [(event.type, event.sequence) for event in batch] == [
        ("gap", 1000),
        ("container.started", 1001),
        ("container.started", 1002),
    ]


async def test_the_examples_in_the_docs_run(runtime, daemon, kubelet, capsys):
    page = (Path(__file__).parents[3] / "docs/events.md").read_text()
    examples, steps = {}, []
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), examples)

    async def unmount():
        steps.append(None)

    tracked, old = {}, kubelet.run_pod("old")
    async with (
        running(examples["track_running"](daemon.admin_socket, tracked)),
        running(examples["report_crashes"](daemon.admin_socket)),
        running(examples["keep_volumes_in_order"](daemon.admin_socket, unmount)),
    ):
        await until(lambda: facts(daemon)["watchers"] == 3 and steps and tracked)
        runtime.exit_container(kubelet.run_pod("web").container_id, 3)
        await until(lambda: "web app 3" in capsys.readouterr().out)
        await until(lambda: list(tracked) == [old.container_id])


async def test_reconcile_runs_on_its_timer_without_a_daemon_until_a_step_raises(folder):
    steps = []

    async def step(events):
        steps.append(events)
        if len(steps) == 3:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        await reconcile(step, folder / "absent.sock")
    assert steps == [[], [], []]


async def test_a_lost_file_is_a_gap_also_to_a_stream_from_0_that_has_had_no_event(daemon):
    async with EventStream(daemon.admin_socket, since=0) as stream:
        assert stream.since > 0
        await asyncio.to_thread(daemon.stop)
        (daemon.state_dir / "events.jsonl").unlink()
        await asyncio.to_thread(daemon.start)
        [gap] = await up_to(stream, "gap")
    assert "before criproxy restarted" in gap.summary
