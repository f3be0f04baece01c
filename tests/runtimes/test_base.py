import pytest

from criproxy.runtimes.base import is_rate_limit


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("unexpected status code https://r.example/v2/a/manifests/1: 429 Too Many Requests", True),
        ("reading manifest 1 in docker.io/library/a: toomanyrequests: You have reached your limit", True),
        ("bearer token: invalid status code from registry 429 (Too Many Requests)", True),
        ("initializing source docker://a:1: too many requests to registry", True),
        ("reading blob sha256:0: fetching blob: StatusCode: 429, slow down", True),
        ("StatusCode: 4290", False),
        ("500 Internal Server Error", False),
    ],
)
def test_a_rate_limit_is_told_in_each_runtimes_words(message, expected):
    assert is_rate_limit(message, "a:1") is expected


@pytest.mark.parametrize(
    ("message", "image", "expected"),
    [
        (
            'failed to resolve "docker.io/library/toomanyrequests:429": not found',
            "toomanyrequests:429",
            False,
        ),
        ("reading manifest TooManyRequests in docker.io/library/a: unknown", "a:TooManyRequests", False),
        ("failed with status code [manifests toomanyrequests]: 403 Forbidden", "a:toomanyrequests", False),
        ("status code [manifests toomanyrequests]: 429 Too Many Requests", "a:toomanyrequests", True),
        ('no runtime for "429 Too Many Requests" is configured', "a:1", False),
        (r'no runtime for "\"\toomanyrequests" is configured', "a:1", False),
        ("unknown label: 429 Too Many Requests", "a:1 label 429 too many requests", False),
        ('failed to resolve "a:1": 429 Too Many Requests: see "the docs"', "a:1", True),
    ],
)
def test_text_from_a_pod_is_no_rate_limit(message, image, expected):
    assert is_rate_limit(message, image) is expected
