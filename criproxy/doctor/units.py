"""What systemd would start a service with, as far as one file tells."""

import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from criproxy.doctor.root import Root


def _assignments(root: Root, path: Path) -> Iterator[tuple[str, list[str]]]:
    with suppress(OSError):
        for line in root.read(path).replace("\\\n", " ").splitlines():
            name, _, value = line.partition("=")
            with suppress(ValueError):  # an open quote
                yield name.strip(), shlex.split(value)


def environment_in(root: Root, path: Path) -> dict[str, str]:
    """An EnvironmentFile's variables. Empty if there is no such file."""
    return {name: " ".join(words) for name, words in _assignments(root, path)}


def command_in(root: Root, path: Path) -> list[str]:
    """The last ExecStart of a unit or drop-in. Empty if there is none."""
    return dict(_assignments(root, path)).get("ExecStart", [])
