import pytest

from criproxy.features.pulls.registries import MAX_REGISTRIES, Registries, is_rate_limit


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("unexpected status code https://r.example/v2/a/manifests/1: 429 Too Many Requests", True),
        ("reading manifest 1 in docker.io/library/a: toomanyrequests: You have reached your limit", True),
        ('failed to resolve reference "docker.io/library/toomanyrequests:429": not found', False),
        ("500 Internal Server Error", False),
    ],
)
def test_a_rate_limit_is_told_by_the_text_around_the_names(message, expected):
    assert is_rate_limit(message) is expected


def test_cool_downs_double_up_to_a_limit_and_a_success_resets_them():
    registries, now, lengths = Registries(), 0, []
    for _ in range(6):
        lengths.append(registries.cool_down("r", now))
        assert registries.cool_down("r", now + 1) is None
        now += lengths[-1]
        assert not registries.is_cooling("r", now)
    assert lengths == [10, 20, 40, 80, 160, 160]
    registries.served("r")
    assert registries.cool_down("r", now) == 10


def test_only_so_many_registries_are_remembered():
    registries = Registries()
    for n in range(2 * MAX_REGISTRIES):
        registries.cool_down(str(n), 0)
    assert len(registries.cooling(0)) == MAX_REGISTRIES
