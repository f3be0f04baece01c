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


def _operators(expression: str) -> int:
    """How many there are outside strings and comments."""
    return len(re.findall(r"[&|<>=!?+*/%(\[]|\s-|\sin [\w.]*\.\w", _STRING_OR_COMMENT.sub(" ", expression)))


def check_comments(written: object, key: str) -> Iterator[Caution]:
    # Only the comment's own words are lost if it was wrapped. A piece of a rule brings an operator along.
    if (
        isinstance(written, Folded)
        and "//" in written
        and _operators(written.unfolded()) > _operators(written)
    ):
        message = "YAML joins these lines, so the // comment swallows the part of the rule that follows it"
        yield Caution(message, f"write `{key}: |`, which keeps the lines apart", (key,))
