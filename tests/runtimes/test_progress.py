import pytest
from hypothesis import given
from hypothesis import strategies as st

from criproxy.features.pulls.view import PullView, State
from criproxy.runtimes.progress import Progress


@given(st.lists(st.dictionaries(st.sampled_from("abx"), st.integers(-5, 150))))
def test_bytes_never_go_backwards_or_past_the_total(samples):
    progress = Progress([("a", 100), ("b", 50), ("a", 100)])
    for offsets in samples:
        before = progress.bytes_done
        assert progress.advance(offsets) == (progress.bytes_done > before)
        assert before <= progress.bytes_done <= progress.bytes_total == 150
        assert progress.bytes_done == sum(layer.bytes_done for layer in progress.layers.values())


def test_the_rate_is_of_the_last_seconds_and_leaves_out_present_layers():
    progress = Progress([("present", 10**6), ("a", 1000)])
    progress.advance({"present": 10**6})
    progress.mark(0)
    assert (progress.bytes_per_second, progress.seconds_left) == (None, None)
    for second in range(1, 21):
        progress.advance({"a": min(second, 10) * 50 + max(second - 10, 0) * 10})
        progress.mark(second)
        assert progress.bytes_per_second <= 50
    assert (progress.bytes_per_second, progress.seconds_left) == (10, 40)


MIB = 2**20


def interrupted(kept_mib, seconds):
    progress = Progress([("a", 1000 * MIB)])
    progress.layers["a"].own = True
    progress.mark(0)
    progress.advance({"a": kept_mib * MIB})
    progress.mark(seconds)
    return progress.interrupt(resolve_seconds=0.5, request_seconds=0.2)


def test_a_resume_has_lost_bytes_if_it_starts_over_or_stands_as_long_as_they_took():
    assert interrupted(400, 40).verdict({"a": 10 * MIB}, 1, 1) is False
    assert [interrupted(400, 40).verdict({"a": 401 * MIB}, s, s) for s in (5, 30)] == [None, False]


def test_a_slow_first_byte_is_not_taken_for_the_loss_of_a_few_bytes():
    assert interrupted(5, 0.5).verdict({"a": 6 * MIB}, 30, 30) is None


@pytest.mark.parametrize("speed_up", [0.5, 1, 4])
@pytest.mark.parametrize("kept_mib", [1, 40, 400])
@pytest.mark.parametrize("resumes", [True, False])
def test_only_a_registry_that_resumes_is_proven_to_however_the_rate_has_changed(resumes, kept_mib, speed_up):
    resumption, verdicts = interrupted(kept_mib, kept_mib / 10), set()
    for tenths in range(1, 1000):
        mib = int(10 * speed_up * max(tenths / 10 - 0.3, 0)) + kept_mib * resumes
        if mib > kept_mib and not resumption.is_over:
            verdicts.add(resumption.verdict({"a": mib * MIB}, tenths / 10, 0))
    assert (True in verdicts) == (resumes and kept_mib > 1)


def test_the_line_that_people_see():
    def line(**fields):
        sizes = {"bytes_done": 541_200_000, "bytes_total": 1_288_490_188}
        return PullView(id="", image="", state=State.DOWNLOADING, **sizes | fields).describe()

    assert line(bytes_per_second=30 * 2**20, seconds_left=24.8) == "42% of 1.2 GiB, 30 MiB/s, 25s left"
    assert line(bytes_per_second=0) == "42% of 1.2 GiB, no bytes are arriving"
    assert line(bytes_done=1_288_490_187) == "99% of 1.2 GiB"
