"""The library's errors in a policy author's terms."""

import re

from criproxy.features.resize.cel.variables import VARIABLES
from criproxy.policy.problems import Invalid, suggest

_STATUS = re.compile(r"^[A-Z_]+: | \[[A-Z_]+\]$")
_PLACED = re.compile(r"<input>:(\d+):(\d+): (.*)")
_UNDECLARED = re.compile(r"undeclared reference to '([^']*)'")
_NO_OVERLOAD = re.compile(r"no matching overload for '_?(.*?)_?' applied to '\((.*)\)'")
_WHOLE_NUMBER = re.compile(r"(?<![\w.])\d+(?![\w.])")
_BARE_QUANTITY = re.compile(r"(?<![\w.\"'])\d+(?:\.\d+)?(?:[KMGTPE]i|[mkMGT])\b")
_UNBOUND = re.compile(r'No value with name "([\w.]+)" found')
_NO_KEY = re.compile(r'Key not found in map : "(.*)"', re.DOTALL)


class EvaluationError(Exception):
    def __init__(self, message: str, unbound: str | None = None) -> None:
        super().__init__(message)
        #: The variable that had no value, if that was the cause.
        self.unbound = unbound


def explain_compilation(source: str, error: str) -> Invalid:
    placed = _PLACED.search(error)
    if placed is None:
        if "recursion limit" in error:
            return Invalid("nested too deeply", "split it into several validations")
        return Invalid(_STATUS.sub("", error))
    line, column, text = int(placed[1]), int(placed[2]), _STATUS.sub("", placed[3])
    lines = source.split("\n")
    place = (
        f"column {column}" if len(source.strip().split("\n")) == 1 else f"its line {line}, column {column}"
    )
    offset = sum(len(earlier) + 1 for earlier in lines[: line - 1]) + column
    message, cure = _diagnose(source, offset, text)
    return Invalid(f"{message} (at {place})", cure)


def _diagnose(source: str, offset: int, text: str) -> tuple[str, str]:
    if undeclared := _UNDECLARED.search(text):
        name = undeclared[1]
        if re.search(rf"{re.escape(name)}\s*\(", source):
            return f"unknown function {name}", "use CEL's own functions, quantity, formatCpu or formatMemory"
        group = name.partition(".")[0] + "."
        related = [variable.removeprefix(group) for variable in VARIABLES if variable.startswith(group)]
        if name + "." == group and related:
            return f"{name} can't be used as a whole", f"name one of its fields: {', '.join(related)}"
        if related:
            return f"unknown field {name}", suggest(_field(name.removeprefix(group), related), related)
        return f"unknown variable {name}", suggest(name, VARIABLES)
    if overload := _NO_OVERLOAD.search(text):
        message, types = f"{overload[1]} doesn't apply to ({overload[2]})", set(overload[2].split(", "))
        if any("duration" in each.lower() for each in types):
            return message, 'write a time like duration("5m")'
        if {"double", "int"} <= types:
            numbers = _WHOLE_NUMBER.finditer(source)
            nearest = min(numbers, key=lambda number: abs(number.start() - offset), default=None)
            literal = f"write {nearest[0]}.0 for {nearest[0]}, or " if nearest else ""
            return message, f"sizes are doubles: {literal}convert with double()"
        if types == {"double", "string"}:
            return message, 'read an amount with quantity("4Gi"), or show one with formatMemory or formatCpu'
        return message, "convert with double(), int() or string()"
    if re.search("<EOF>|expected '", text) and re.search(r"(?<!\S)//.*$", source):
        return text, "a // comment runs to the end of its line, and YAML keeps lines apart only after `|`"
    if bare := _BARE_QUANTITY.search(source):
        return text, f'write quantity("{bare[0]}")'
    return text, ""


def _field(path: str, fields: list[str]) -> str:
    """Without the key of a map that may follow it."""
    first = path.partition(".")[0]
    return path if any(field.startswith(f"{first}.") for field in fields) else first


def explain_evaluation(source: str, error: str, *, confidential: bool) -> EvaluationError:
    """The library quotes values in its errors. If `confidential`, only what the author wrote is repeated."""
    text = _STATUS.sub("", error)
    if unbound := _UNBOUND.match(text):
        return EvaluationError(f"{unbound[1]} is unknown", unbound[1])
    if no_key := _NO_KEY.match(text):
        key = "" if confidential and no_key[1] not in source else f' "{no_key[1]}"'
        return EvaluationError(f"no such key{key}; test for it with `in` first")
    if text == "Iteration budget exceeded":
        return EvaluationError("it is over the cost limit of 10000 loop turns")
    if confidential:
        return EvaluationError("it can't be evaluated on this pod (the error may quote an annotation)")
    return EvaluationError(text)
