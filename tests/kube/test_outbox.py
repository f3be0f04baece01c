import asyncio
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from criproxy.kube.api import ApiError
from criproxy.kube.notices import WriteCounted, WriteFailing
from criproxy.kube.outbox import BURST, WRITES_PER_SECOND, Outbox
from criproxy.kube.pacing import WAITS
from criproxy.notices.bus import Notices
from tests.kube.conftest import Clock
from tests.waiting import until

DOWN, FORBIDDEN = ApiError(None, "down"), ApiError(403, "forbidden")


@pytest.fixture
def outbox(notices, clock):
    return Outbox("condition", notices, retry_refused=True, clock=clock)


def drain(outbox):
    sent = []
    while write := outbox.take():
        outbox.landed(write[0], "sent")
        sent.append(write)
    return sent


def test_a_key_keeps_its_place_and_its_newest_value(outbox):
    for key, value in [("a", 1), ("b", 1), ("a", 2)]:
        outbox.put(key, value)
    assert drain(outbox) == [("a", 2), ("b", 1)]


def test_a_key_is_never_under_way_twice_and_a_failure_revives_no_older_value(outbox, clock):
    outbox.put("a", 1)
    outbox.take()
    outbox.put("a", 2)
    assert outbox.take() is None
    outbox.failed("a", DOWN)
    clock.now += WAITS[-1]
    assert drain(outbox) == [("a", 2)]


def test_a_full_queue_drops_its_oldest_and_counts_it(notices, clock):
    outbox = Outbox("event", notices, retry_refused=False, clock=clock, limit=2)
    for key in "abc":
        outbox.put(key, 0)
    assert [key for key, _ in drain(outbox)] == ["b", "c"]
    assert Counter(n.result for n in notices.of(WriteCounted)) == {"queued": 3, "dropped": 1, "sent": 2}


def test_the_rate_is_limited_after_a_burst(outbox, clock):
    for key in range(500):
        outbox.put(key, 0)
    assert len(drain(outbox)) == pytest.approx(BURST, abs=1)
    clock.now += 2
    assert len(drain(outbox)) == pytest.approx(2 * WRITES_PER_SECOND, abs=1)


def test_an_outage_pauses_every_key_for_longer_and_longer_and_is_logged_once(outbox, clock, notices):
    outbox.put("a", 0)
    outbox.put("b", 0)
    pauses = []
    for _ in range(12):
        key, _ = outbox.take()
        outbox.failed(key, DOWN)
        pauses.append(outbox.seconds_to_next())
        assert outbox.take() is None
        clock.now += pauses[-1] + 0.001
    assert pauses[0] <= 0.5 < pauses[3] < WAITS[-1] / 2 <= pauses[-1] <= WAITS[-1]
    assert (outbox.problem, len(notices.of(WriteFailing))) == ("down", 1)
    assert len(drain(outbox)) == 2
    assert outbox.problem is None


def test_a_refused_key_backs_off_alone_even_when_it_has_news(outbox, clock):
    outbox.put("a", 1)
    outbox.put("b", 1)
    outbox.failed(outbox.take()[0], FORBIDDEN)
    outbox.put("a", 2)
    assert drain(outbox) == [("b", 1)]
    clock.now += 1
    assert drain(outbox) == [("a", 2)]


def test_a_failure_is_forgotten_with_the_last_write_that_was_wanted(outbox):
    outbox.put("a", 1)
    outbox.failed(outbox.take()[0], FORBIDDEN)
    outbox.discard("a")
    assert (len(outbox), outbox.problem) == (0, None)


def test_a_refused_event_is_given_up(notices, clock):
    outbox = Outbox("event", notices, retry_refused=False, clock=clock)
    outbox.put("a", 1)
    outbox.failed(outbox.take()[0], FORBIDDEN)
    assert (len(outbox), outbox.problem) == (0, "forbidden")


async def test_what_is_under_way_at_a_cancellation_goes_with_the_next_run(outbox):
    started = []

    async def hang(key, value):
        started.append(key)
        await asyncio.Event().wait()

    outbox.put("a", 1)
    task = asyncio.create_task(outbox.run(hang))
    await until(lambda: started)
    task.cancel()
    await asyncio.wait([task])
    assert drain(outbox) == [("a", 1)]


@given(
    st.lists(st.tuples(st.sampled_from(["put", "take", "land", "down", "refuse", "wait"]), st.integers(0, 2)))
)
def test_the_newest_value_of_each_key_lands_last(steps):
    clock = Clock()
    outbox = Outbox("condition", Notices(), retry_refused=True, clock=clock)
    newest, stored, sending = {}, {}, {}
    for number, (step, key) in enumerate(steps):
        if step == "put":
            outbox.put(key, number)
            newest[key] = number
        elif step == "take" and (write := outbox.take()):
            assert write[0] not in sending
            sending[write[0]] = write[1]
        elif step == "land" and key in sending:
            stored[key] = sending.pop(key)
            outbox.landed(key, "sent")
        elif step in ("down", "refuse") and key in sending:
            del sending[key]
            outbox.failed(key, DOWN if step == "down" else FORBIDDEN)
        elif step == "wait":
            clock.now += 1
    for key in sending:
        outbox.failed(key, DOWN)
    clock.now += WAITS[-1]
    assert stored | dict(drain(outbox)) == newest
