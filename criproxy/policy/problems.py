"""What is wrong with a file, where, and how to cure it."""

from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from typing import NamedTuple

from criproxy.core.errors import UserError
from criproxy.core.text import safe

MAX_PROBLEMS = 20
MAX_VALUE = 80

#: Keys as the file spells them, and list indexes.
FieldPath = tuple[str | int, ...]


class Invalid(UserError, ValueError):
    """Raised by a validator; the loader adds the file, line, field and value.

    `at` leads from what the validator was given to the culprit: `("validations", 2, "expression")`.
    """

    def __init__(self, message: str, cure: str = "", *, at: FieldPath = ()) -> None:
        super().__init__(f"{message}; {cure}" if cure else message)
        self.message = message
        self.cure = cure
        self.at = at


class Caution(NamedTuple):
    """A model's warning: it loads, but can't mean what it says. `at` is as in `Invalid`."""

    message: str
    cure: str
    at: FieldPath = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Problem:
    file: str
    line: int | None = None
    field: str = ""
    value: str | None = None
    message: str
    cure: str = ""

    def __str__(self) -> str:
        place = self.file if self.line is None else f"{self.file}:{self.line}"
        value = "" if self.value is None else f'"{safe(self.value, MAX_VALUE)}"'
        culprit = " = ".join(filter(None, (safe(self.field, 200), value)))
        verdict = "; ".join(safe(part) for part in (self.message, self.cure) if part)
        return ": ".join(filter(None, (safe(place), culprit, verdict)))


class PolicyError(UserError):
    """One line for each of the first `MAX_PROBLEMS` problems."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        # One more than is shown, so that an error which gathers this one also knows that there are more.
        self.problems = tuple(problems)[: MAX_PROBLEMS + 1]
        lines = [str(problem) for problem in self.problems[:MAX_PROBLEMS]]
        if len(self.problems) > MAX_PROBLEMS:
            lines.append(f"and more; these are the first {MAX_PROBLEMS} problems")
        super().__init__("\n".join(lines))


def suggest(word: str, choices: Iterable[str]) -> str:
    """The cure for a word that isn't one of `choices`."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    if close := get_close_matches(word[:MAX_VALUE].lower(), by_lower_case, n=1):
        return f"did you mean {by_lower_case[close[0]]}?"
    return f"use one of {', '.join(by_lower_case.values())}"
