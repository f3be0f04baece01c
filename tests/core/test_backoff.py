import pytest

from criproxy.core.backoff import Backoff, doubling


def waits(backoff, passes):
    seconds = []
    for _ in range(passes):
        seconds.append(backoff.seconds)
        backoff.miss()
    return seconds


def test_it_grows_by_100_ms_after_three_idle_passes_up_to_a_second():
    assert waits(Backoff(), 14) == pytest.approx(
        [0.1, 0.1, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1, 1, 1]
    )


def test_activity_starts_it_over():
    backoff = Backoff()
    waits(backoff, 50)
    backoff.reset()
    assert waits(backoff, 4) == pytest.approx([0.1, 0.1, 0.1, 0.2])


def test_doubling_stops_at_its_limit_and_jitter_takes_up_to_half_off():
    assert waits(Backoff(doubling(1, 5)), 5) == [1, 2, 4, 5, 5]
    jittered = waits(Backoff([8], jitter=True), 50)
    assert 4 <= min(jittered) < max(jittered) <= 8
