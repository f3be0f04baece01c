"""Finds the part of a rule that a `//` comment swallows where YAML joins lines."""

import re
from collections.abc import Iterator

from criproxy.policy.problems import Caution
from criproxy.policy.tree import Folded

_STRING_OR_COMMENT = re.compile(
    r"""//[^\n]*|\b[bB]?[rR](?P<raw>'''|\"""|['"]).*?(?P=raw)"""
    r"""|(?P<quote>'''|\"""|['"])(?:\\.|[^\\])*?(?P=quote)""",
    re.DOTALL,
)


def _code(expression: str) -> str:
    """With no comments, no spaces and nothing inside its strings."""
    return "".join(
        _STRING_OR_COMMENT.sub(lambda found: "" if found[0][0] == "/" else "''", expression).split()
    )


def _is_prose(line: str) -> bool:
    """In CEL no word follows another, but for the operator `in`."""
    code = _STRING_OR_COMMENT.sub("''", line).strip()
    return bool(re.search(r"\w\s+\w", re.sub(r"\bin\b", "=", code)) or re.fullmatch(r"in \w+", code))


def _joins(expression: str) -> int:
    return len(re.findall(r"&&|\|\|", _code(expression)))


def check_comments(written: object, key: str) -> Iterator[Caution]:
    if not (isinstance(written, Folded) and "//" in written):
        return
    from criproxy.features.resize.cel.program import parses  # the rule has loaded the library by now

    # Only the comment's own words are lost if it was wrapped. Those aren't CEL, and join no conditions.
    meant = "\n".join(line for line in written.unfolded().split("\n") if not _is_prose(line))
    if _code(meant) != _code(written) and (_joins(meant) > _joins(written) or parses(meant)):
        message = "YAML joins these lines, so the // comment swallows the part of the rule that follows it"
        yield Caution(message, f"write `{key}: |`, which keeps the lines apart", (key,))
