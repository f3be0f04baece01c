"""Runs a program that prints credentials."""

import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path


class ProgramFailed(Exception):
    """Its text goes after the program's name. It quotes no output, which may hold a secret."""


def output_of(
    command: Sequence[str | Path],
    variables: Mapping[str, str],
    seconds: float,
    stdin: bytes = b"",
    folder: Path | None = None,
) -> bytes:
    """It blocks. `variables` are its whole environment."""
    try:
        return subprocess.run(
            command,
            env=variables,
            cwd=folder,
            input=stdin,
            capture_output=True,
            timeout=seconds,
            check=True,
        ).stdout
    except OSError as error:
        cause = f"can't be run: {error.strerror}"
    except subprocess.TimeoutExpired:
        cause = f"took more than {seconds:g}s"
    except subprocess.CalledProcessError as error:
        cause = f"exited with status {error.returncode}; run it by hand to see why"
    raise ProgramFailed(cause)
