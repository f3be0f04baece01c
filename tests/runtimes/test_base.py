import pytest

from criproxy.runtimes.base import is_rate_limit


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("unexpected status code https://r.example/v2/a/manifests/1: 429 Too Many Requests", True),
        ("reading manifest 1 in docker.io/library/a: toomanyrequests: You have reached your limit", True),
        ('failed to resolve reference "docker.io/library/toomanyrequests:429": not found', False),
        ("initializing source docker://a:1: too many requests to registry", True),
        ("reading blob sha256:0: fetching blob: StatusCode: 429, slow down", True),
        ("StatusCode: 4290", False),
        ("500 Internal Server Error", False),
    ],
)
def test_a_rate_limit_is_told_by_the_text_around_the_names(message, expected):
    assert is_rate_limit(message) is expected
