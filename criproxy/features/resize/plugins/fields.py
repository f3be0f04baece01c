"""What a plugin is told, as plain values."""

from dataclasses import is_dataclass
from typing import Any


def fields_of(value: object) -> dict[str, Any]:
    """Unlike `dataclasses.asdict`, it doesn't copy labels one by one."""
    return {name: fields_of(part) if is_dataclass(part) else part for name, part in vars(value).items()}
