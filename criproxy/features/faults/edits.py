"""The entries of `reply.set`: checked against a reply's fields once, then written into each reply."""

import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from difflib import get_close_matches
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from criproxy.features.faults.views import View
from criproxy.policy.problems import MAX_VALUE, FieldPath, Invalid, suggest
from criproxy.policy.units import parse_bytes

#: Of a path, and of a text.
MAX_TEXT = 16_384
#: In one `set`, and in one list of mappings.
MAX_EDITS = 100

#: For a time: the moment of each reply.
_NOW = object()

_RANGES = {
    FieldDescriptor.TYPE_INT32: range(-(2**31), 2**31),
    FieldDescriptor.TYPE_UINT32: range(2**32),
    FieldDescriptor.TYPE_INT64: range(-(2**63), 2**63),
    FieldDescriptor.TYPE_UINT64: range(2**64),
}


@dataclass(frozen=True, slots=True)
class Edit:
    #: The fields on the way, each with the index of the one element meant, if it has several.
    through: tuple[tuple[Any, int | None], ...]
    field: Any
    #: None clears the field. For a list of messages, the edits that make each one.
    value: Any
    #: Where the field is a map.
    key: str | None = None

    def contradicts(self, other: "Edit") -> bool:
        return self.value != other.value and self == replace(other, value=self.value)

    def apply(self, message: Message) -> None:
        targets: list[Any] = [message]
        for field, index in self.through:
            if field.is_repeated:
                part = slice(None) if index is None else slice(index, index + 1)
                targets = [item for target in targets for item in getattr(target, field.name)[part]]
            else:
                present = [
                    target for target in targets if self.value is not None or target.HasField(field.name)
                ]
                targets = [getattr(target, field.name) for target in present]
        name = self.field.name
        for target in targets:
            if self.key is not None and self.value is None:
                getattr(target, name).pop(self.key, None)
            elif self.key is not None:
                getattr(target, name)[self.key] = self.value
            elif self.value is None:
                target.ClearField(name)
            elif self.field.message_type:
                target.ClearField(name)
                for edits in self.value:
                    element = getattr(target, name).add()
                    for edit in edits:
                        edit.apply(element)
            elif self.field.is_repeated:
                getattr(target, name)[:] = self.value
            else:
                setattr(target, name, time.time_ns() if self.value is _NOW else self.value)


def entries(values: Mapping[str, Any], at: FieldPath = ()) -> Iterator[tuple[FieldPath, Any]]:
    """Nested mappings mean the same as dotted paths."""
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            yield from entries(value, (*at, key))
        else:
            yield (*at, key), value


def edit_of(view: View, path: str, value: Any) -> Edit:
    """Raises Invalid if the reply has no such field, or the value doesn't suit it."""
    parts = _parts(path)
    message: Any = view.kind.DESCRIPTOR
    if view.is_list:
        heads = map(_plain, (view.head, view.stream_head or view.head))
        parts = parts[1:] if len(parts) > 1 and _plain(parts[0]) in heads else parts
    elif (
        view.head and not _find(message, parts[0]) and _find(_find(message, view.head).message_type, parts[0])
    ):
        parts = [view.head, *parts]
    return _edit(message, parts, path, value)


def _parts(path: str) -> list[str]:
    """As in kubectl's JSONPath, a dot may come first, and an index or a key may stand in brackets."""
    if len(path) > MAX_TEXT:
        raise Invalid("has no field with so long a path", f"keep it to {MAX_TEXT} characters")
    return (
        re.sub(r"""\[['"]?([^]['"*]+)['"]?\]""", r".\1", path.replace("[*]", "")).removeprefix(".").split(".")
    )


def _edit(message: Any, parts: list[str], path: str, value: Any) -> Edit:
    through: list[tuple[Any, int | None]] = []
    while True:
        name, *parts = parts
        if (field := _find(message, name)) is None:
            raise Invalid(
                f"has no field {name[:MAX_VALUE]!r} that criproxy knows",
                _nearest(message, name, through, path),
            )
        message = field.message_type
        is_map = message and message.GetOptions().map_entry
        if is_map and any(parts):
            text = None if value is None else _scalar(message.fields_by_name["value"], value, path)
            return Edit(tuple(through), field, text, ".".join(parts))
        if message is None and parts:
            raise Invalid(f"has no fields inside {field.json_name}", "end the path there")
        if not parts and (value is None or (field.is_repeated and value in ([], {}))):
            return Edit(tuple(through), field, None)
        if message is None:
            return Edit(tuple(through), field, _value(field, value, path))
        if not parts and field.is_repeated and not is_map and isinstance(value, list):
            return Edit(tuple(through), field, _elements(message, value))
        index = (
            int(parts.pop(0))
            if field.is_repeated and parts and re.fullmatch("[0-9]{1,6}", parts[0])
            else None
        )
        through.append((field, index))
        if not parts and message.name.endswith("Int64Value"):
            parts = ["value"]
        elif not parts:
            example = "KEY" if is_map else message.fields[0].json_name
            raise Invalid(f"has several values in {field.json_name}", f"name one, such as {path}.{example}")


def _elements(message: Any, items: list[Any]) -> list[list[Edit]]:
    if not all(isinstance(item, Mapping) for item in items):
        raise Invalid("has a list of mappings there", f"write [{{{message.fields[0].json_name}: ...}}]")
    fields = [[(".".join(map(str, at)), value) for at, value in entries(item)] for item in items]
    if max(len(fields), sum(map(len, fields))) > MAX_EDITS:
        raise Invalid("can't take so long a list", f"give at most {MAX_EDITS} fields")
    return [[_edit(message, _parts(path), path, value) for path, value in item] for item in fields]


def _plain(name: str) -> str:
    return name.replace("_", "").lower()


def _find(message: Any, name: str) -> Any:
    return next((field for field in message.fields if _plain(field.name) == _plain(name)), None)


def _nearest(message: Any, name: str, through: list[tuple[Any, int | None]], path: str) -> str:
    """A field at that place or else one further in, the shallowest first."""
    paths: dict[str, str] = {}
    level = [(message, "".join(f"{field.json_name}." for field, _ in through))]
    while level:
        found = [(field, prefix + field.json_name) for each, prefix in level for field in each.fields]
        for field, whole in found:
            paths.setdefault(_plain(field.name), whole)
        level = [
            (field.message_type, f"{whole}.")
            for field, whole in found
            if field.message_type and not field.message_type.GetOptions().map_entry
        ]
    for word in (name, path.rpartition(".")[2]):
        if close := get_close_matches(_plain(word[:MAX_VALUE]), paths, n=1):
            return f"did you mean {paths[close[0]]}?"
    return f"use one of {', '.join(field.json_name for field in message.fields)}"


def _value(field: Any, value: Any, path: str) -> Any:
    if not field.is_repeated:
        return _scalar(field, value, path)
    if not isinstance(value, list):
        raise Invalid("has a list there", "write [a, b]")
    return [_scalar(field, item, path) for item in value]


def _scalar(field: Any, value: Any, path: str) -> Any:
    """A file's scalars arrive as text, so the field's type decides what `137` is."""
    if not isinstance(value, str | int | float):
        raise Invalid("has one value there", "write it without brackets or braces")
    text = str(value)
    if len(text) > MAX_TEXT:
        raise Invalid("can't take so long a value", f"keep it to {MAX_TEXT} characters")
    if field.type == FieldDescriptor.TYPE_STRING:
        return text
    if field.type == FieldDescriptor.TYPE_BYTES:
        return text.encode()
    text = text.strip()
    if field.type == FieldDescriptor.TYPE_BOOL:
        if text.lower() not in ("true", "false"):
            raise Invalid("has a boolean there", "write true or false")
        return text.lower() == "true"
    if field.type == FieldDescriptor.TYPE_DOUBLE:
        if not re.fullmatch(r"-?[0-9]{1,30}(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?", text):
            raise Invalid("has a number there", "write it like 12.5")
        return float(text)
    if field.name.endswith(("_at", "timestamp")) and not text.isdecimal():
        return _NOW if text == "now" else _number(field, str(_nanoseconds(text)), path)
    return _enum(field, text) if field.enum_type else _number(field, text, path)


def _nanoseconds(text: str) -> int:
    with suppress(ValueError):
        if (moment := datetime.fromisoformat(text)).tzinfo:
            return round(moment.timestamp() * 10**6) * 1000
    raise Invalid("has a time there", "write now, 2030-01-31T12:00:00Z, or nanoseconds since 1970")


def _enum(field: Any, text: str) -> int:
    numbers: dict[str, int] = {each.name: each.number for each in field.enum_type.values}
    for name, number in numbers.items():
        if text in (name, str(number)):
            return number
    short = {name.rpartition("_")[2]: name for name in numbers}
    close = get_close_matches(text[:MAX_VALUE].upper().rpartition("_")[2], short, n=1)
    raise Invalid(f"has no such {field.json_name}", suggest(short[close[0]] if close else "", numbers))


def _number(field: Any, text: str, path: str) -> int:
    allowed = _RANGES[field.type]
    if re.fullmatch("[-+]?[0-9]{1,30}", text):
        number = int(text)
    elif allowed.stop > 2**32 and re.fullmatch(r"[0-9.]+( *[A-Za-z]+|[eE]\+?[0-9]+)", text):
        try:
            number = parse_bytes(text)
        except Invalid as error:
            cure = error.cure if re.search("bytes|size", path.lower()) else "write it in digits"
            raise Invalid("has a whole number there", cure) from None
    else:
        raise Invalid("has a whole number there", "write it in digits")
    if number not in allowed:
        raise Invalid("has no room for that there", f"keep it from {allowed[0]} to {allowed[-1]}")
    return number
