"""Reads the configuration files of the kubelet and its kin."""

from pathlib import Path
from typing import Any

import yaml
from yaml.composer import Composer

from criproxy.core.state import read_start

MAX_BYTES = 1 << 20


class Loader(Composer, yaml.CSafeLoader):
    """libyaml takes tabs where Go does, as in JSON. Its own composer would crash on deep nesting."""

    def __init__(self, data: bytes) -> None:
        yaml.CSafeLoader.__init__(self, data)
        Composer.__init__(self)


def read_yaml(path: Path) -> dict[str, Any]:
    """The first document, in YAML or JSON. Raises ValueError, with a cause that doesn't quote the file."""
    try:
        data = read_start(path, MAX_BYTES)
    except OSError as error:
        raise ValueError(error.strerror) from None
    if len(data) > MAX_BYTES:
        raise ValueError("it is larger than 1 MiB")
    try:
        content = next(yaml.load_all(data, Loader), None) or {}
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        raise ValueError("it isn't YAML" + (f" at line {mark.line + 1}" if mark else "")) from None
    if not isinstance(content, dict):
        raise ValueError("it isn't a mapping")
    return content
