"""The admin stream, through the public client."""

import asyncio
import contextlib

import pytest

from criproxy.admin.client import events as client_module
from criproxy.client import AdminError, EventStream, reconcile
from criproxy.testing import FakeKubelet
from tests.events.support import Listener, facts
from tests.waiting import until

LIFECYCLE = ["sandbox", "container"]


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


async def test_resuming_is_seamless_while_someone_listens_and_a_gap_otherwise(daemon, kubelet):
    async def resume(since):
        async with EventStream(daemon.admin_socket, since=since, types="sandbox.started") as stream:
            return [event.type for event in await up_to(stream, "sandbox.started")], stream.since

    with Listener(daemon.endpoint):
        async with EventStream(daemon.admin_socket) as stream:
            since = stream.since
        kubelet.run_sandbox("first")
        types, since = await resume(since)
        assert types == ["sandbox.started"]
    await until(lambda: facts(daemon)["source"] == "idle")
    kubelet.run_sandbox("second")
    assert (await resume(since))[0] == ["gap", "sandbox.started"]


async def test_it_outlives_time_outs_and_a_restart_of_the_daemon(runtime, daemon):
    errors = []
    async with EventStream(daemon.admin_socket, on_disconnect=errors.append) as stream:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(stream), 0.01)
        daemon.kill()
        await until(lambda: errors)
        daemon.start()
        [gap] = await up_to(stream, "gap")
        assert "restarted" in gap.summary
        with FakeKubelet(runtime.endpoint) as kubelet:
            kubelet.run_sandbox("web")
        created = await anext(stream)
    assert (created.type, created.sequence) == ("sandbox.created", gap.sequence + 1)
    assert [error.code for error in errors] == ["Unavailable"]
    assert [event async for event in stream] == []


async def test_an_absent_daemon_is_an_error_at_first(folder):
    with pytest.raises(AdminError, match="no criproxy is listening"):
        await anext(EventStream(folder / "absent.sock"))


async def test_reconcile_wakes_on_events_and_batches_those_of_a_long_step(
    runtime, daemon, kubelet, monkeypatch
):
    monkeypatch.setattr(client_module, "MAX_BATCH", 5)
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


async def test_reconcile_runs_on_its_timer_without_a_daemon_until_a_step_raises(folder):
    steps = []

    async def step(events):
        steps.append(events)
        if len(steps) == 3:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        await reconcile(step, folder / "absent.sock")
    assert steps == [[], [], []]
