import pytest
from hypothesis import given
from hypothesis import strategies as st

from criproxy.core.text import format_bytes, format_seconds, inert, redact, safe


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('GET "https://cdn.example/b?X-Sig=SECRET&a=1": 403', 'GET "https://cdn.example/b?REDACTED": 403'),
        ("https://me:SECRET@registry.example/v2/", "https://REDACTED@registry.example/v2/"),
        ("http://me:SE@CRET@registry.example/#SECRET", "http://REDACTED@registry.example/?REDACTED"),
        ("sent Bearer SECRET.SECRET.SECRET to it", "sent Bearer REDACTED to it"),
        ("Basic SECRET.SECRET, NonBasic authentication", "Basic REDACTED, NonBasic authentication"),
        ("http://r.example/v2/app@sha256:ab: not found", "http://r.example/v2/app@sha256:ab: not found"),
        ('Bearer realm="x"; Basic auth failed', 'Bearer realm="x"; Basic auth failed'),
    ],
)
def test_redaction(text, expected):
    assert redact(text) == expected


def test_control_characters_are_spelt_out():
    assert inert("a\x1b[2J\n\u202e\x9b é ✓") == r"a\x1b[2J\n\u202e\x9b é ✓"


@given(st.text(st.characters()), st.integers(1, 50))
def test_safe_text_is_printable_and_bounded(text, limit):
    assert safe(text, limit).isprintable()
    assert len(safe(text, limit)) <= limit


@pytest.mark.parametrize("lead", ["", "see "])
def test_cutting_never_exposes_part_of_a_secret(lead):
    assert "SECRET" not in safe(f"{lead}https://me:{'SECRET' * 5000}@registry.example/")


def test_hostile_text_is_redacted_in_linear_time():
    assert len(safe("://" * 10**6, 4096)) == 4096


@pytest.mark.parametrize(
    ("count", "text"),
    [(0, "0 B"), (1023, "1023 B"), (2**20 - 1, "1 MiB"), (30 * 2**20, "30 MiB"), (1.2 * 2**30, "1.2 GiB")],
)
def test_bytes(count, text):
    assert format_bytes(count) == text


@pytest.mark.parametrize(
    ("seconds", "text"),
    [
        (0, "0s"),
        (0.0012, "1.2ms"),
        (0.35, "350ms"),
        (2.5, "2.5s"),
        (59.9, "1m"),
        (90, "1m30s"),
        (7500, "2h5m"),
    ],
)
def test_seconds(seconds, text):
    assert format_seconds(seconds) == text
