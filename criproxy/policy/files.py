"""Finding and reading the files of a policy folder."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from criproxy.core.state import read_start
from criproxy.policy.problems import PolicyError, Problem
from criproxy.policy.tree import MAX_FILE_BYTES

MAX_FILES = 2000
MAX_TOTAL_BYTES = 8 * MAX_FILE_BYTES

_SUFFIXES = (".yaml", ".yml", ".json")
_CASES_SUFFIXES = tuple(f".cases{suffix}" for suffix in _SUFFIXES)
#: Hidden files include a ConfigMap volume's `..data`. Other editor and backup files fail by their suffix.
_IGNORED_PREFIXES = (".", "#", "~")


@dataclass(frozen=True, slots=True)
class Source:
    #: What errors call it: a path, or a ConfigMap's key.
    name: str
    data: bytes = field(repr=False)


def is_cases_file(name: str) -> bool:
    return name.lower().endswith(_CASES_SUFFIXES) and not name.startswith(_IGNORED_PREFIXES)


def is_policy_file(name: str) -> bool:
    return (
        name.lower().endswith(_SUFFIXES)
        and not name.startswith(_IGNORED_PREFIXES)
        and not is_cases_file(name)
    )


def holds_policies(key: str) -> bool:
    """Of a ConfigMap, as in a folder. A key without any suffix can hardly be meant as anything else."""
    return is_policy_file(key) or "." not in key


def list_files(path: Path, wanted: Callable[[str], bool] = is_policy_file) -> list[Path]:
    """A folder's wanted files in name order, without subfolders; or a file itself. Raises OSError."""
    try:
        with os.scandir(path) as entries:
            names = [entry.name for entry in entries if wanted(entry.name) and not os.path.isdir(entry)]
    except NotADirectoryError:
        return [path]
    return [path / name for name in sorted(names)]


def read_sources(path: Path | str, wanted: Callable[[str], bool] = is_policy_file) -> tuple[Source, ...]:
    """Raises PolicyError, also if `path` is absent."""
    try:
        files = list_files(Path(path), wanted)
    except OSError as error:
        raise PolicyError([_unreadable(path, error)]) from None
    if len(files) > MAX_FILES:
        message = f"more than {MAX_FILES} files"
        raise PolicyError([Problem(file=str(path), message=message, cure="put several policies in one file")])
    sources, problems, total_bytes = [], [], 0
    for file in files:
        try:
            sources.append(Source(str(file), read_start(file, MAX_FILE_BYTES)))
        except OSError as error:
            problems.append(_unreadable(file, error))
            continue
        total_bytes += len(sources[-1].data)
        if total_bytes > MAX_TOTAL_BYTES:
            problems.append(Problem(file=str(path), message="more than 8 MiB of files", cure="remove some"))
            break
    if problems:
        raise PolicyError(problems)
    return tuple(sources)


def _unreadable(path: Path | str, error: OSError) -> Problem:
    if isinstance(error, PermissionError):
        cure = "let criproxy's user read it"
    else:
        cure = "repair or remove the link" if os.path.islink(path) else "check the path"
    return Problem(file=str(path), message=f"can't be read: {error.strerror}", cure=cure)
