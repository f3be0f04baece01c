"""What a plugin is told, as plain values."""

from dataclasses import is_dataclass
from typing import Any


def fields_of(value: object) -> dict[str, Any]:
    """Unlike `dataclasses.asdict`, it doesn't copy labels one by one."""
    return {name: _plain(part) for name, part in vars(value).items()}


def _plain(part: object) -> object:
    if isinstance(part, tuple):
        return [_plain(each) for each in part]
    return fields_of(part) if is_dataclass(part) else part
