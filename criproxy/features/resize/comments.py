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
#: With `and` and `or`, which CEL lacks: what a comment swallows is never checked.
_JOIN = re.compile(r"&&|\|\||^\s*(?:and|or)\b.*[<>=]", re.MULTILINE)


def _code(expression: str) -> str:
    """With no comments, and nothing inside its strings."""
    return _STRING_OR_COMMENT.sub(lambda found: "" if found[0][0] == "/" else "''", expression)


def _is_prose(line: str) -> bool:
    """In CEL no word follows another, and a line with a word has a field or a call."""
    code = re.sub(r"\b(?:in|true|false|null|sinceLastResize)\b", "=", _code(line))
    bare_word = re.search(r"\b[^\W\d]", code) and not re.search(r"\.[a-z]|\w\(", code)
    return bool(bare_word or re.search(r"\w\s+\w", code)) and not _JOIN.search(code)


def check_comments(written: object, key: str) -> Iterator[Caution]:
    if not (isinstance(written, Folded) and "//" in written):
        return
    from criproxy.features.resize.cel.program import parses  # the rule has loaded the library by now

    # Only the comment's own words are lost if it was wrapped. Those aren't CEL, and join no conditions.
    meant = "\n".join(line for line in written.unfolded().split("\n") if not _is_prose(line))
    whole, left = _code(meant), _code(written)
    more_joins = len(_JOIN.findall(whole)) > len(_JOIN.findall(left))
    if more_joins or (whole.split() != left.split() and parses(meant)):
        message = "YAML joins these lines, so the // comment swallows the part of the rule that follows it"
        yield Caution(message, f"write `{key}: |`, which keeps the lines apart", (key,))
