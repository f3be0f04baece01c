"""Text for people: amounts, and strings from pods or the runtime made safe to keep and show."""

import re

MAX_TEXT = 1024

# A URL's credentials, query and fragment can hold signatures. Runtimes quote whole URLs in errors.
_URL_USER = re.compile(r"(?<=://)[^\s/\"']*@")
_URL_QUERY = re.compile(r"(://[^\s?#\"]*)[?#][^\s\"]*")
_AUTHORIZATION = re.compile(r"\b(Bearer|Basic) (?!realm=)[\w.~+/=-]{12,}")


def redact(text: str) -> str:
    text = _URL_USER.sub("REDACTED@", text)
    text = _URL_QUERY.sub(r"\1?REDACTED", text)
    return _AUTHORIZATION.sub(r"\1 REDACTED", text)


def inert(text: str) -> str:
    """Spell out control characters and anything else that a terminal wouldn't simply print."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def safe(text: str, limit: int = MAX_TEXT) -> str:
    """Outside text as it may be logged, stored or listed: redacted, inert and at most `limit` long."""
    # The first cut bounds the work. It falls on a space, so that no half of a secret escapes redaction.
    if len(text) > 8 * limit:
        head = text[: 8 * limit]
        text = (head.rpartition(" ")[0] or head) + "…"
    text = inert(redact(text))
    return text if len(text) <= limit else text[: limit - 1] + "…"


def format_bytes(count: float) -> str:
    """`512 B`, `1.2 GiB`, `30 MiB`."""
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if round(count) < 1024 or unit == "TiB":
            break
        count /= 1024
    number = f"{count:.1f}".removesuffix(".0") if count < 10 and unit != "B" else f"{count:.0f}"
    return f"{number} {unit}"


def format_seconds(seconds: float) -> str:
    """In Go's style: `350ms`, `2.5s`, `25s`, `1m30s`, `2h5m`."""
    if 0 < seconds < 0.9995:
        return f"{seconds * 1000:.0f}ms" if seconds >= 0.01 else f"{seconds * 1000:.1f}ms"
    if seconds < 10:
        return f"{seconds:.1f}".removesuffix(".0") + "s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    parts = ((hours, "h"), (minutes, "m"), (0 if hours else rest, "s"))
    return "".join(f"{count}{unit}" for count, unit in parts if count)
