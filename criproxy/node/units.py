"""Reading and writing systemd's unit files."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from criproxy.core.errors import UserError
from criproxy.node.root import Root, read_text

#: Of files with one name, the earliest here counts.
UNIT_FOLDERS = tuple(
    Path(folder)
    for folder in (
        "/etc/systemd/system.control",
        "/run/systemd/system.control",
        "/etc/systemd/system",
        "/run/systemd/system",
        "/run/systemd/generator",
        "/usr/local/lib/systemd/system",
        "/usr/lib/systemd/system",
        "/lib/systemd/system",
    )
)
_UNQUOTABLE = re.compile(r"""["'\\$\x00-\x1f\x7f\udc80-\udcff]""")


@dataclass(frozen=True)
class Line:
    """One assignment of a [Service] section."""

    key: str
    value: str
    file: Path


def quote(path: str | Path) -> str:
    """A path as one word of a command line."""
    text = os.fspath(path)
    if found := _UNQUOTABLE.search(text):
        raise UserError(f"a systemd unit can't name {text!r}, because of its {found[0]!r}; use another path")
    text = text.replace("%", "%%")
    return f'"{text}"' if re.search(r"[\s;]", text) else text


def read_service(root: Root, unit: str, planned: Mapping[Path, str | None]) -> list[Line]:
    """The unit's lines and its drop-ins', in the order in which they apply.

    `planned` is laid over the disk: files with the text that they will have, or None if they will be gone.
    """

    def text_of(path: Path) -> str | None:
        if path in planned:
            return planned[path]
        if (found := root.locate(path)) == root.folder / "dev/null":  # masked
            return ""
        try:
            return read_text(found)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise UserError(f"can't read {path}: {error.strerror}") from error

    def first(name: str) -> Iterator[Line]:
        for path in (folder / name for folder in UNIT_FOLDERS):
            if (text := text_of(path)) is not None:
                yield from _service_lines(text, path)
                return

    drop_ins = {path.name for path in planned if path.parent.name == f"{unit}.d"}
    for folder in UNIT_FOLDERS:
        drop_ins.update(path.name for path in root.locate(folder / f"{unit}.d").glob("[!.]*.conf"))
    names = [unit, *(f"{unit}.d/{name}" for name in sorted(drop_ins))]
    return [line for name in names for line in first(name)]


def in_force(lines: Iterable[Line], key: str) -> list[Line]:
    """The assignments to a key that is a list. An empty one clears those before it."""
    kept: list[Line] = []
    for line in lines:
        if line.key == key:
            kept = [*kept, line] if line.value else []
    return kept


def expand_command(root: Root, lines: Sequence[Line], command: str) -> list[str]:
    """The words of a command, with the unit's variables filled in."""
    variables = environment(root, lines)
    words = []
    for word in _split(command):
        if re.fullmatch(r"\$\w+", word):
            words += _split(variables.get(word[1:], ""))
        else:
            words.append(re.sub(r"\$\{(\w+)\}", lambda match: variables.get(match[1], ""), word))
    return words


def environment_in(root: Root, path: Path) -> dict[str, str]:
    """An EnvironmentFile's variables. Empty if it can't be read."""
    with suppress(OSError):
        pairs = (" ".join(_split(line)).partition("=") for line in _logical_lines(root.read(path)))
        return {name.strip(): value.strip() for name, _, value in pairs}
    return {}


def environment(
    root: Root, lines: Sequence[Line], inherited: Mapping[str, str] | None = None
) -> dict[str, str]:
    """Files win over Environment=, whatever their order."""
    variables = {**(inherited or {}), **_assigned(in_force(lines, "Environment"))}
    for line in in_force(lines, "EnvironmentFile"):
        variables |= environment_in(root, Path(line.value.removeprefix("-")))
    unset = {word for line in in_force(lines, "UnsetEnvironment") for word in _split(line.value)}
    return {name: value for name, value in variables.items() if not {name, f"{name}={value}"} & unset}


def default_environment(root: Root) -> dict[str, str]:
    """What systemd's own settings give every unit."""
    folders = [Path(top, "systemd") for top in ("/usr/lib", "/usr/local/lib", "/run", "/etc")]
    drop_ins = {
        path.name: folder / "system.conf.d" / path.name
        for folder in folders
        for path in root.locate(folder / "system.conf.d").glob("[!.]*.conf")
    }
    lines: list[Line] = []
    for path in (folders[-1] / "system.conf", *(drop_ins[name] for name in sorted(drop_ins))):
        with suppress(OSError):
            lines += _service_lines(root.read(path), path, "[Manager]")
    return _assigned(in_force(lines, "DefaultEnvironment"))


def _assigned(lines: Iterable[Line]) -> dict[str, str]:
    pairs = (pair.replace("%%", "%").partition("=") for line in lines for pair in _split(line.value))
    return {name.strip(): value for name, _, value in pairs}


def _split(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError:
        return text.split()


def _logical_lines(text: str) -> Iterator[str]:
    """Comments may stand between the parts of a continued line."""
    pending = ""
    for line in map(str.strip, [*text.split("\n"), ""]):
        if line.startswith(("#", ";")):
            continue
        if line.endswith("\\"):
            pending += line[:-1].rstrip() + " "
        elif whole := (pending + line).strip():
            pending = ""
            yield whole


def _service_lines(text: str, file: Path, wanted: str = "[Service]") -> Iterator[Line]:
    section = ""
    for line in _logical_lines(text):
        key, equals, value = line.partition("=")
        if line.startswith("["):
            section = line
        elif equals and section == wanted:
            yield Line(key.strip(), value.strip(), file)
