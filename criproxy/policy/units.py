"""Kubernetes quantities and Go durations. A Python number, which no file yields, is taken as it is."""

import re
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from math import ceil
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, PlainSerializer, WithJsonSchema

from criproxy.policy.problems import Invalid

MAX_LENGTH = 64
#: Kubernetes and Go count quantities, and nanoseconds, in 64 bits.
MAX_COUNT = 2**63 - 1

_NUMBER = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
_MULTIPLES = {
    **{suffix: Fraction(1024) ** n for n, suffix in enumerate(("Ki", "Mi", "Gi", "Ti", "Pi", "Ei"), 1)},
    **{suffix: Fraction(1000) ** n for n, suffix in enumerate(("n", "u", "m", "", *"kMGTPE"), -3)},
}
_QUANTITY = re.compile(rf"([+-]?{_NUMBER})(?:[eE]([+-]?[0-9]{{1,2}})|([KMGTPE]i|[numkMGTPE])?)")
_NEARLY_QUANTITY = re.compile(rf"({_NUMBER}) *(?:([KMGTPE])i?)?(?:B|bytes)?", re.IGNORECASE | re.ASCII)

_MICRO = ("us", "\N{MICRO SIGN}s", "\N{GREEK SMALL LETTER MU}s")
_NANOSECONDS = {"ns": 1, **dict.fromkeys(_MICRO, 10**3), "ms": 10**6}
_NANOSECONDS |= {"s": 10**9, "m": 60 * 10**9, "h": 3600 * 10**9}
_DURATION_PART = re.compile(rf"({_NUMBER})({'|'.join(_NANOSECONDS)})")
_DURATION = re.compile(rf"\+?(?:0|(?:{_DURATION_PART.pattern})+)")


def _exact_quantity(text: str) -> Fraction:
    found = _QUANTITY.fullmatch(text) if len(text) <= MAX_LENGTH else None
    if found is None:
        nearly = _NEARLY_QUANTITY.fullmatch(text) if len(text) <= MAX_LENGTH else None
        cure = "write it like 512Mi, 4Gi, 500m or 2"
        if nearly:
            cure = f"write {nearly[1]}{nearly[2].upper()}i" if nearly[2] else f"write {nearly[1]}"
        raise Invalid("not a Kubernetes quantity", cure)
    number, exponent, suffix = found.groups()
    amount = Fraction(number) * (Fraction(10) ** int(exponent) if exponent else _MULTIPLES[suffix or ""])
    if abs(amount) > MAX_COUNT:
        raise Invalid("too large", "keep it below 8Ei")
    return amount


def _amount(text: str) -> Fraction:
    amount = _exact_quantity(text)
    if amount < 0:
        raise Invalid("can't be negative", "remove the minus sign")
    return amount


def parse_quantity(text: str) -> float:
    """`500m` is 0.5 and `1Ki` is 1024."""
    return float(_exact_quantity(text.strip()))


def parse_bytes(text: str) -> int:
    text = text.strip()
    amount = _amount(text)
    if text.endswith("m"):
        raise Invalid("m means thousandths of a byte", f"write {text[:-1]}Mi")
    if text.endswith(("n", "u")):
        raise Invalid("n and u mean fractions of a byte", "write it like 512Mi or 4Gi")
    return ceil(amount)


def parse_cores(text: str) -> float:
    text = text.strip()
    if not _QUANTITY.fullmatch(text) or text.endswith(("i", *"kMGTPE")):
        raise Invalid("not an amount of CPU", "write cores like 2 or 0.5, or thousandths like 500m")
    return float(_amount(text))


def parse_duration(text: str) -> float:
    """In seconds: `1m30s` is 90."""
    text = text.strip()
    if len(text) > MAX_LENGTH:
        raise Invalid("too long for a duration", "write it like 500ms, 30s or 1h30m")
    if not _DURATION.fullmatch(text):
        if re.fullmatch(_NUMBER, text):
            raise Invalid("a duration needs a unit", f"write {text}s for seconds, or use ms, m or h")
        if days := re.fullmatch(r"([0-9]+)d", text):
            raise Invalid("the largest unit is the hour", f"write {int(days[1]) * 24}h")
        if text.startswith("-"):
            raise Invalid("can't be negative", "remove the minus sign")
        raise Invalid("not a duration", "write it like 500ms, 30s or 1h30m")
    total = sum(Fraction(number) * _NANOSECONDS[unit] for number, unit in _DURATION_PART.findall(text))
    if total > MAX_COUNT:
        raise Invalid("too long", "keep it below 2562047h")
    return int(total) / 10**9


def _reader(parse: Callable[[str], float], example: str) -> BeforeValidator:
    def read(value: object) -> float:
        if isinstance(value, str):
            return parse(value)
        if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value <= MAX_COUNT:
            return value
        raise Invalid("expected one amount", f"write it like {example}")

    return BeforeValidator(read)


def _above_zero(seconds: float) -> float:
    if seconds == 0:
        raise Invalid("must be longer than 0s", "leave the key out to get its default")
    return seconds


def _schema(title: str, pattern: str, number: dict[str, Any]) -> WithJsonSchema:
    return WithJsonSchema(
        {"title": title, "type": ["string", "number"], "pattern": rf"^\s*(?:{pattern})\s*$", **number}
    )


def _quantity_pattern(suffixes: str) -> str:
    return rf"\+?{_NUMBER}(?:[eE][+-]?[0-9]{{1,2}}|{suffixes})?"


Bytes = Annotated[
    int,
    _reader(parse_bytes, "512Mi"),
    _schema("quantity", _quantity_pattern("[KMGTPE]i|[kMGTPE]"), {"minimum": 0}),
]
Cores = Annotated[
    float, _reader(parse_cores, "500m"), _schema("quantity", _quantity_pattern("[num]"), {"minimum": 0})
]
#: In seconds.
Duration = Annotated[
    float,
    _reader(parse_duration, "30s"),
    PlainSerializer(lambda seconds: f"{Decimal(repr(seconds)):f}".removesuffix(".0") + "s", when_used="json"),
    _schema("duration", _DURATION.pattern, {"minimum": 0, "maximum": 0}),
]
PositiveDuration = Annotated[Duration, AfterValidator(_above_zero)]
