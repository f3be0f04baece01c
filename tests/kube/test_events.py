import re

import pytest

from criproxy.core.subject import Pod
from criproxy.kube.events import MAX_MESSAGE_BYTES, MAX_REPEAT_DELAY_SECONDS, Events
from criproxy.notices.cluster import ClusterEvent
from tests.waiting import until

WEB = Pod("prod", "web", "u1")


def event(message="one", pod=WEB, key="k", **fields):
    return ClusterEvent(pod=pod, key=key, reason="Pulling", message=message, **fields)


@pytest.fixture
async def publish(start_link, notices):
    """Publishes an Event, and waits until the link is done with it."""
    link = start_link()

    async def publish(*arguments, **fields):
        notices.publish(event(*arguments, **fields))
        await until(lambda: not link.report().facts["eventsQueued"])
        return link

    return publish


async def test_an_event_is_created_then_patched_and_never_read(publish, server):
    await publish("one")
    await publish("two", warning=True)
    created, patched = [request for request in server.requests if "events" in request.path]
    assert (created.method, created.path) == ("POST", "/api/v1/namespaces/prod/events")
    assert created.body["involvedObject"] == {
        "apiVersion": "v1",
        "kind": "Pod",
        "namespace": "prod",
        "name": "web",
        "uid": "u1",
    }
    assert created.body["source"] == {"component": "criproxy", "host": "n1"}
    assert (patched.method, patched.path) == ("PATCH", f"{created.path}/{created.body['metadata']['name']}")
    assert [patched.body[field] for field in ("message", "count", "type")] == ["two", 2, "Warning"]


async def test_a_single_event_has_the_same_name_in_every_daemon_and_is_only_rewritten(publish, server):
    await publish("one", is_single=True)
    server.answer = lambda request: request.method == "POST" and (409, {"message": "already exists"})
    await publish("two", is_single=True)
    created, _, patched = server.writes("events")
    assert created.body["metadata"]["name"] == "web.ff73032c" == patched.path.rpartition("/")[2]
    assert (patched.body["message"], patched.body["count"]) == ("two", 1)


async def test_other_keys_namesakes_and_the_node_get_events_of_their_own(publish, server):
    for fields in ({}, {"key": "other"}, {"pod": Pod("prod", "web", "u2")}, {"pod": None}):
        await publish(**fields)
    writes = server.writes("events")
    assert len({write.body["metadata"]["name"] for write in writes}) == 4
    assert (writes[-1].path, writes[-1].body["involvedObject"]["uid"]) == (
        "/api/v1/namespaces/default/events",
        "n1",
    )


async def test_an_expired_event_is_created_again_with_its_count(publish, server):
    await publish("one")
    server.answer = lambda request: request.method == "PATCH" and (404, {"message": "not found"})
    await publish("two")
    assert [(w.method, w.body["count"]) for w in server.writes("events")] == [
        ("POST", 1),
        ("PATCH", 2),
        ("POST", 2),
    ]


async def test_a_creation_whose_answer_was_lost_is_not_doubled(publish, server):
    answers = iter([(504, {}), (409, {"message": "already exists"})])
    server.answer = lambda request: request.method == "POST" and next(answers)
    link = await publish()
    assert [write.method for write in server.writes("events")] == ["POST", "POST", "PATCH"]
    assert link.report().warnings == []


@pytest.mark.parametrize(
    ("refusal", "warnings"),
    [
        (
            "events is forbidden",
            ["can't write Events: 403 events is forbidden; check the API server, and the node's rights"],
        ),
        ("prod is being terminated", []),
    ],
)
async def test_a_refusal_is_not_retried(publish, server, refusal, warnings):
    server.answer = lambda request: request.method == "POST" and (403, {"message": refusal})
    link = await publish()
    assert (len(server.writes("events")), link.report().warnings) == (1, warnings)


async def test_text_and_names_are_safe_and_bounded(publish, server):
    await publish(
        "\x1b[2J\udcff https://r.test/blob?sig=CANARY\n" + "語" * 5000, Pod("prod", "a." * 126 + "a", "u")
    )
    [body] = [write.body for write in server.writes("events")]
    assert body["message"].startswith("\\x1b[2J\\udcff https://r.test/blob?REDACTED")
    assert len(body["message"].encode()) <= MAX_MESSAGE_BYTES
    assert re.fullmatch(r"(?=.{1,253}$)\w+(\.\w+)*", body["metadata"]["name"])


def test_repeats_are_counted_but_sent_ever_more_rarely_and_news_goes_at_once(notices, clock):
    events = Events("n1", notices, clock, clock)
    counts = []

    def tick(message):
        clock.now += 1
        events.hear(event(message))
        if write := events.outbox.take():
            counts.append(write[1].count)
            events.outbox.landed(write[0], "sent")

    for _ in range(600):
        tick("declined")
    assert counts[:4] == [1, 3, 7, 15]
    assert counts[-1] - counts[-2] == MAX_REPEAT_DELAY_SECONDS + 1
    tick("declined for another reason")
    assert counts[-1] == 601
