from hypothesis import given
from hypothesis import strategies as st

from criproxy.features.faults.rule import Rule, State, describe
from tests.features.faults.documents import fault


def rule(now=0.0, **spec):
    return Rule(fault("f", **{"hold": True} | spec), now=now)


def pattern(rule, count, now=0.0):
    return [rule.offer(now) for _ in range(count)]


@given(skip=st.integers(0, 10), times=st.integers(1, 10))
def test_it_skips_then_hits_then_is_spent(skip, times):
    counted = rule(skip=skip, times=times)
    assert pattern(counted, skip + times + 3) == [False] * skip + [True] * times + [False] * 3
    assert (counted.matched, counted.hits, counted.state) == (skip + times, times, State.SPENT)


def test_a_seed_repeats_the_draws_whatever_the_jitter():
    plain = pattern(rule(probability=0.3, seed=7), 1000)
    jittery, hits = rule(probability=0.3, seed=7, jitter="1s"), []
    for _ in plain:
        hits.append(jittery.offer(0))
        jittery.draw_delay_seconds()
    assert hits == plain != pattern(rule(probability=0.3, seed=8), 1000)
    assert 250 < sum(plain) < 350


def test_the_seed_that_was_drawn_repeats_a_run():
    first = rule(probability=0.5)
    assert pattern(first, 100) == pattern(rule(probability=0.5, seed=first.seed), 100)


def test_times_counts_hits_and_not_draws():
    assert sum(pattern(rule(probability=0.1, seed=1, times=5), 1000)) == 5
    assert not any(pattern(rule(probability=0), 1000))


def test_jitter_only_adds_to_the_delay():
    jittery = rule(delay="2s", jitter="1s", seed=1)
    delays = [jittery.draw_delay_seconds() for _ in range(200)]
    assert 2 <= min(delays) < 2.1
    assert 2.9 < max(delays) <= 3


def test_it_hits_nothing_from_its_expiry_on():
    brief = rule(now=100, expiresAfter="5s")
    assert [brief.offer(now) for now in (100, 104.9, 105)] == [True, True, False]


def test_expiry_can_count_from_the_first_hit_and_the_earlier_one_holds():
    brief = rule(skip=1, expiresAfterFirstHit="2s")
    assert [brief.offer(now) for now in (10, 50, 51.9, 52)] == [False, True, True, False]
    both = rule(expiresAfter="51s", expiresAfterFirstHit="2s")
    assert [both.offer(now) for now in (50, 51)] == [True, False]


def test_it_knows_a_count_that_it_cannot_reach():
    assert rule(times=2).why_never(2) is None
    assert rule(times=2).why_never(3) == "it has times: 2"
    assert rule(probability=0).why_never(1) == "its probability is 0"
    assert rule(probability=0).why_never(0) is None


def test_descriptions():
    specs = {
        "delay 2s to 3s, hold, fail NotFound": {
            "delay": "2s",
            "jitter": "1s",
            "hold": True,
            "error": {"code": 5},
        },
        "fail Unavailable after the runtime acts": {"when": "After", "error": {}},
        "drop from message 3": {"stream": {"action": "Drop", "afterMessages": 2}},
        "fail Unavailable after 0 messages": {"stream": {"action": "Fail"}},
        "fail Unavailable after 2 messages": {"stream": {"action": "Fail", "afterMessages": 2}},
        "delay 1s from message 1": {"delay": "1s", "stream": {"action": "Delay"}},
    }
    assert [describe(fault("f", **spec).spec) for spec in specs.values()] == list(specs)
