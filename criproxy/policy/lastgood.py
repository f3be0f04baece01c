"""The last good sources, as the state folder keeps them, and what a daemon starts with."""

import base64
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from criproxy.policy.load import Loader, PolicyError, PolicySet, Problem, Source, read_sources

STATE_NAME = "policies"
STATE_VERSION = 1


@dataclass(frozen=True)
class Inputs:
    """The sources of both origins, kept as they were written so that they outlive changes to our models."""

    path: str
    files: tuple[Source, ...] = ()
    external: str | None = None
    offered: tuple[Source, ...] = ()

    def parse(self, loader: Loader) -> PolicySet:
        return loader.parse((*self.files, *self.offered))

    def encode(self) -> object:
        return {
            "path": self.path,
            "files": _encode(self.files),
            "external": self.external,
            "offered": _encode(self.offered),
        }

    @classmethod
    def decode(cls, data: Any) -> Self:
        return cls(data["path"], _decode(data["files"]), data["external"], _decode(data["offered"]))


def _encode(sources: tuple[Source, ...]) -> object:
    return [{"name": source.name, "base64": base64.b64encode(source.data).decode()} for source in sources]


def _decode(items: Any) -> tuple[Source, ...]:
    return tuple(Source(str(item["name"]), base64.b64decode(item["base64"], validate=True)) for item in items)


def read_files(path: Path, last: Inputs | None) -> tuple[Source, ...]:
    """An absent path holds no policies, unless it did: a lost mount must not switch every rule off."""
    try:
        path.lstat()
    except FileNotFoundError:
        if last is None or not last.files or last.path != os.path.abspath(path):
            return ()
        cure = "restore it, or leave an empty folder or file there to have no policies"
        raise PolicyError(
            [Problem(file=str(path), message="it held policies, and is gone", cure=cure)]
        ) from None
    except OSError:
        pass  # Reading it names the cause.
    return read_sources(path)


@dataclass(frozen=True)
class Start:
    inputs: Inputs
    policies: PolicySet
    #: Why the last good files stand in for the present ones.
    error: PolicyError | None = None
    #: The present files, if they could be read.
    files: tuple[Source, ...] | None = None
    dropped_external: bool = False


def choose_start(path: Path, last: Inputs | None, loader: Loader, external: str | None) -> Start:
    """The files if they are good, or else the last good ones. With neither, raises the files' error."""
    kept = last.offered if last and last.external == external else ()
    files, error = None, None
    # The external origin's kept copy can be bad only to another version of criproxy, or with other flags.
    for offered in (kept, ()) if kept else ((),):
        try:
            files = read_files(path, last)
            inputs = Inputs(os.path.abspath(path), files, external, offered)
            return Start(inputs, inputs.parse(loader), None, files, offered != kept)
        except PolicyError as refusal:
            error = refusal
        if last is not None:
            with suppress(PolicyError):
                inputs = replace(last, external=external, offered=offered)
                return Start(inputs, inputs.parse(loader), error, files, offered != kept)
    assert error is not None
    raise error
