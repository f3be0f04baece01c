import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter, ValidationError

from criproxy.policy.problems import Invalid
from criproxy.policy.units import (
    Bytes,
    Cores,
    Duration,
    PositiveDuration,
    parse_bytes,
    parse_cores,
    parse_duration,
    parse_quantity,
)

NEARLY_VALID = st.text("0123456789.+-eEKMGPikmnushµdB \n١ſ", max_size=10) | st.text(max_size=80)  # noqa: RUF001


@pytest.mark.parametrize(
    ("parse", "text", "expected"),
    [
        (parse_quantity, "500m", 0.5),
        (parse_quantity, "-1.5Ki", -1536),
        (parse_quantity, "1e3", 1000),
        (parse_quantity, "1E3", 1000),
        (parse_quantity, "1E", 1e18),
        (parse_quantity, "250000u", 0.25),
        (parse_quantity, "+.5", 0.5),
        (parse_bytes, "4Gi", 4 * 2**30),
        (parse_bytes, "4G", 4 * 10**9),
        (parse_bytes, "1.1k", 1100),
        (parse_bytes, "0.1Ki", 103),
        (parse_bytes, "9007199254740993", 2**53 + 1),
        (parse_bytes, " 0 ", 0),
        (parse_cores, "100m", 0.1),
        (parse_cores, "2", 2),
        (parse_duration, "1m30s", 90),
        (parse_duration, "1.5h", 5400),
        (parse_duration, "1m1ms", 60.001),
        (parse_duration, "5µs", 5e-6),
        (parse_duration, "0", 0),
    ],
)
def test_values(parse, text, expected):
    assert parse(text) == expected


@pytest.mark.parametrize(
    ("parse", "text", "words"),
    [
        (parse_bytes, "4GB", "write 4Gi"),
        (parse_bytes, "4 GiB", "write 4Gi"),
        (parse_bytes, "4gi", "write 4Gi"),
        (parse_bytes, "64K", "write 64Ki"),
        (parse_bytes, "100B", "write 100"),
        (parse_bytes, "500m", "thousandths of a byte; write 500Mi"),
        (parse_bytes, "5n", "fractions of a byte"),
        (parse_bytes, "-1Gi", "negative"),
        (parse_bytes, "8Ei", "too large"),
        (parse_bytes, "1,5Gi", "not a Kubernetes quantity"),
        (parse_quantity, "1e999999999", "not a Kubernetes quantity"),
        (parse_quantity, "9" * 5000, "not a Kubernetes quantity"),
        (parse_quantity, "inf", "not a Kubernetes quantity"),
        (parse_cores, "500M", "like 500m"),
        (parse_cores, "2Gi", "not an amount of CPU"),
        (parse_duration, "30", "needs a unit; write 30s"),
        (parse_duration, "2d", "write 48h"),
        (parse_duration, "-5s", "negative"),
        (parse_duration, "1m30", "not a duration"),
        (parse_duration, "5 minutes", "not a duration"),
        (parse_duration, "", "not a duration"),
        (parse_duration, "9999999h", "too long"),
    ],
)
def test_mistakes_get_their_cure(parse, text, words):
    with pytest.raises(Invalid, match=re.escape(words)):
        parse(text)


@given(NEARLY_VALID)
def test_any_text_is_an_amount_that_the_schema_allows_or_is_invalid(text):
    for kind, parse in ((Bytes, parse_bytes), (Cores, parse_cores), (Duration, parse_duration)):
        try:
            amount = parse(text)
        except Invalid:
            continue
        assert 0 <= amount <= 2**63
        assert re.search(TypeAdapter(kind).json_schema()["pattern"], text) or amount == 0


@given(st.integers(0, 2**20), st.sampled_from(list(enumerate(["", "Ki", "Mi", "Gi", "Ti"]))))
def test_binary_suffixes_are_exact(count, unit):
    power, suffix = unit
    assert parse_bytes(f"{count}{suffix}") == parse_quantity(f"{count}{suffix}") == count << (10 * power)


@given(st.integers(0, 9999), st.integers(0, 99), st.integers(0, 99999))
def test_a_duration_is_the_sum_of_its_parts_and_survives_json(hours, minutes, millis):
    adapter = TypeAdapter(Duration)
    seconds = adapter.validate_python(f"{hours}h{minutes}m{millis}ms")
    assert seconds == (hours * 3_600_000 + minutes * 60_000 + millis) / 1000
    assert adapter.validate_json(adapter.dump_json(seconds)) == seconds


def test_python_code_may_give_numbers():
    assert TypeAdapter(Duration).validate_python(2.5) == 2.5
    assert TypeAdapter(Bytes).validate_python(1024) == 1024


@pytest.mark.parametrize("value", [True, -1, float("nan"), ["1s"], "0s"])
def test_a_positive_duration_refuses(value):
    with pytest.raises(ValidationError):
        TypeAdapter(PositiveDuration).validate_python(value)
