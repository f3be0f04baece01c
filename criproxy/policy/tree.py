"""YAML or JSON bytes as dicts, lists, strings and None that remember their lines.

A scalar stays text until a model says what it is. So a label's `on` or `1.10` is kept as written, and
`"6"` is as good a number as `6`. The tree is built from the parser's events without recursion, and an
alias costs what it would expand to, so every limit holds before the work is done.
"""

import codecs
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import yaml

from criproxy.policy.problems import MAX_PROBLEMS, PolicyError, Problem

MAX_FILE_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 250_000
#: What one value costs besides its text, so that one budget bounds both.
_VALUE_COST = 32

_TOO_DEEP = f"nested more than {MAX_DEPTH} deep"
_NULLS = ("", "~", "null", "Null", "NULL")
_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "map", "seq")}
_ENCODINGS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)
_FOREIGN_HABITS = (
    (r" *\t", "a tab", "indent with spaces, not tabs"),
    (r"[ -]*(?:[\w./-]+:)?\xa0", "a no-break space", "type an ordinary space in its place"),
    (r" *```", "a Markdown fence", "remove the line"),
    (r" *(?://|/\*)", "a comment that YAML and JSON don't know", "remove it, or start it with #"),
)
_JSON_ESCAPE = re.compile(r"(\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})|\\.")


class Unquoted(str):
    """A scalar that YAML's own rules might read as a number or a boolean."""

    __slots__ = ()


class Folded(str):
    """A scalar of several lines that YAML has joined: in any style but `|`."""

    #: As the file has it, with any quotes.
    source: str
    style: str

    def unfolded(self) -> str:
        """What it would be if its lines had been kept apart."""
        source = re.sub(r"^(?:[&!]\S*\s+)*", "", self.source)  # an anchor or a tag
        if self.style in ("'", '"'):
            return str(yaml.load(source.replace("\n", "\n\n"), yaml.BaseLoader))
        return source.partition("\n")[2] if self.style == ">" else source


class Mapping(dict[str, Any]):
    def __init__(self) -> None:
        self.lines: dict[str, int] = {}


class Sequence(list[Any]):
    def __init__(self) -> None:
        self.lines: list[int] = []


@dataclass(slots=True)
class Budget:
    """Shared by the files of a set, so that many small files can't add up to a bomb."""

    left: int = MAX_VALUES * _VALUE_COST


def read_trees(file: str, data: bytes, budget: Budget) -> list[tuple[int, Any]]:
    """The first line and the value of each document that isn't empty."""
    text = decode_text(file, data)
    builder = _Builder(file, text, budget)
    for event in _events(file, text):
        builder.take(event)
    if builder.problems:
        raise PolicyError(builder.problems)
    return builder.trees


def decode_text(file: str, data: bytes, most_bytes: int = MAX_FILE_BYTES) -> str:
    if len(data) > most_bytes:
        raise PolicyError(
            [
                Problem(
                    file=file,
                    message=f"larger than {most_bytes >> 20} MiB",
                    cure="split it into several files",
                )
            ]
        )
    encoding = next((name for marks, name in _ENCODINGS if data.startswith(marks)), "utf-8")
    if encoding == "utf-8" and data[:2].count(0) == 1:
        encoding = "utf-16-le" if data[0] else "utf-16-be"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        message = f"byte {data[error.start]:#04x} is not {encoding.upper()}"
        raise PolicyError([Problem(file=file, line=line, message=message, cure="save it as UTF-8")]) from None
    # Files that were joined with `cat` have a byte order mark at the start of each part.
    text = re.sub(r"\r\n?", "\n", text).removeprefix("\ufeff").replace("\n\ufeff", "\n")
    if text.lstrip().startswith(("{", "[")) and _is_json(text):
        # YAML refuses JSON's tabs between values, and the two escapes with which it spells an emoji.
        text = text.replace("\t", " ")
        text = _JSON_ESCAPE.sub(lambda found: json.loads(f'"{found[1]}"') if found[1] else found[0], text)
    if bad := yaml.reader.Reader.NON_PRINTABLE.search(text):
        line, message = text.count("\n", 0, bad.start()) + 1, f"control character U+{ord(bad[0]):04X}"
        raise PolicyError([Problem(file=file, line=line, message=message, cure="remove it")])
    return text


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _events(file: str, text: str) -> Iterator[Any]:
    try:
        yield from yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except yaml.MarkedYAMLError as error:
        raise PolicyError([_syntax_problem(file, text.rstrip("\n").split("\n"), error)]) from None
    except (yaml.YAMLError, ValueError) as error:
        raise PolicyError([Problem(file=file, message=f"not YAML: {error}")]) from None


def _syntax_problem(file: str, lines: list[str], error: yaml.MarkedYAMLError) -> Problem:
    mark, context = error.problem_mark, error.context or ""
    # What was opened and never closed is noticed far from where it began.
    if error.context_mark and ("quoted scalar" in context or "simple key" in context):
        mark = error.context_mark
    index = min(mark.line if mark else 0, len(lines) - 1)
    if "nesting depth" in (error.problem or ""):  # libyaml looks ahead, and may get there before we do
        return Problem(file=file, line=index + 1, message=_TOO_DEEP, cure="flatten it")
    # The parser often stumbles a line after the cause.
    for suspect in (index, max(index - 1, 0)):
        for habit, cause, cure in _FOREIGN_HABITS:
            if re.match(habit, lines[suspect]):
                value = lines[suspect].strip(" ")
                return Problem(
                    file=file, line=suspect + 1, value=value, message=f"not YAML: {cause}", cure=cure
                )
    if "alias" in context:
        cure = "put quotes around a value that starts with *"
    elif "flow" in context and error.context_mark:
        cure = f"check the commas, quotes and brackets from line {error.context_mark.line + 1} on"
    else:
        cure = "check the indentation, and put quotes around a value that holds : or starts with punctuation"
    message = f"not YAML: {error.problem} {context}".strip()
    return Problem(file=file, line=index + 1, value=lines[index].strip(), message=message, cure=cure)


@dataclass(slots=True)
class _Node:
    value: Any
    line: int
    anchor: str | None
    #: Its size and height with every alias expanded.
    cost: int = _VALUE_COST
    height: int = 0
    #: In an open mapping, the key that waits for its value.
    key: "_Node | None" = None
    merged: tuple[Mapping, ...] = ()


class _Builder:
    def __init__(self, file: str, text: str, budget: Budget) -> None:
        self.trees: list[tuple[int, Any]] = []
        self.problems: list[Problem] = []
        self._file = file
        self._lines = re.split("[\n\x85\u2028\u2029]", text)
        self._open: list[_Node] = []
        self._anchors: dict[str, _Node] = {}
        self._budget = budget

    def take(self, event: Any) -> None:
        line = event.start_mark.line + 1
        tag = getattr(event, "tag", None)
        if tag is not None and tag not in _TAGS:
            raise self._refusal(
                line, "YAML tags aren't supported", "put quotes around a value that starts with !", tag
            )
        if isinstance(event, yaml.ScalarEvent):
            node = _Node(_scalar(event, self._lines), line, event.anchor, _VALUE_COST + len(event.value))
            self._admit(node)
            self._finish(node)
        elif isinstance(event, yaml.CollectionStartEvent):
            value = Mapping() if isinstance(event, yaml.MappingStartEvent) else Sequence()
            node = _Node(value, line, event.anchor, height=1)
            self._admit(node)
            self._open.append(node)
        elif isinstance(event, yaml.CollectionEndEvent):
            self._finish(self._open.pop())
        elif isinstance(event, yaml.AliasEvent):
            target = self._anchors.get(event.anchor or "")
            if target is None:
                cure = "define the anchor earlier in this document, or put quotes around the value"
                raise self._refusal(line, "an alias without an anchor", cure, f"*{event.anchor}")
            node = _Node(target.value, line, None, target.cost, target.height)
            self._admit(node)
            self._finish(node)
        elif isinstance(event, yaml.DocumentStartEvent):
            self._anchors.clear()

    def _admit(self, node: _Node) -> None:
        self._budget.left -= node.cost
        if self._budget.left < 0:
            message = f"more than {MAX_VALUES:,} values in all, with aliases expanded"
            raise self._refusal(node.line, message, "use fewer aliases or shorter lists")
        if len(self._open) + node.height > MAX_DEPTH:
            raise self._refusal(node.line, _TOO_DEEP, "flatten it")

    def _finish(self, node: _Node) -> None:
        for other in node.merged:
            for key in other:
                if key not in node.value:
                    node.value[key], node.value.lines[key] = other[key], other.lines[key]
        if node.anchor:
            self._anchors[node.anchor] = node
        if not self._open:
            if node.value is not None:
                self.trees.append((node.line, node.value))
            return
        parent = self._open[-1]
        parent.cost += node.cost
        parent.height = max(parent.height, node.height + 1)
        if isinstance(parent.value, Sequence):
            parent.value.append(node.value)
            parent.value.lines.append(node.line)
        elif parent.key is not None:
            self._set(parent, parent.key, node.value)
            parent.key = None
        elif isinstance(node.value, str):
            parent.key = node
        else:
            raise self._refusal(
                node.line, "a key must be text", "fill in any {{ template }}, or put quotes around it"
            )

    def _set(self, parent: _Node, key: _Node, value: Any) -> None:
        name = str(key.value)
        if name == "<<" and isinstance(key.value, Unquoted):
            others = tuple(value) if isinstance(value, Sequence) else (value,)
            if not all(isinstance(other, Mapping) for other in others):
                raise self._refusal(key.line, "only mappings can be merged", "write <<: *ANCHOR")
            parent.merged += others
        elif name not in parent.value:
            parent.value[name], parent.value.lines[name] = value, key.line
        elif len(self.problems) <= MAX_PROBLEMS:
            cure = "put --- between documents" if name == "apiVersion" else "keep one of them"
            message = f"duplicate key, first on line {parent.value.lines[name]}"
            self.problems.append(
                self._problem(key.line, message, cure, value if isinstance(value, str) else None)
            )

    def _problem(self, line: int, message: str, cure: str, value: str | None) -> Problem:
        field = "".join(
            f"[{len(node.value)}]"
            if isinstance(node.value, Sequence)
            else f".{node.key.value}"
            if node.key
            else ""
            for node in self._open
        ).removeprefix(".")
        return Problem(file=self._file, line=line, field=field, value=value, message=message, cure=cure)

    def _refusal(self, line: int, message: str, cure: str, value: str | None = None) -> PolicyError:
        return PolicyError([*self.problems, self._problem(line, message, cure, value)])


def _scalar(event: Any, lines: list[str]) -> str | None:
    start, end = event.start_mark, event.end_mark
    if start.line < end.line and event.style != "|" and " " in event.value:
        folded = Folded(event.value)
        last = "".join(lines[end.line : end.line + 1])[: end.column]
        folded.source = "\n".join([*lines[start.line : end.line], last])[start.column :]
        folded.style = event.style
        return folded
    quoted = event.tag.endswith(":str") if event.tag else bool(event.style)
    if quoted:
        return str(event.value)
    return None if event.value in _NULLS else Unquoted(event.value)
