"""A node's file system, which needn't be ours."""

import errno
import os
from dataclasses import dataclass
from pathlib import Path

from criproxy.core.state import read_start

MAX_FILE_BYTES = 1 << 20
MAX_LINKS = 40


@dataclass(frozen=True)
class Root:
    """Methods take paths as the node spells them."""

    folder: Path

    @property
    def is_ours(self) -> bool:
        """By name: another mount namespace has the same folder for its root, with other things in it."""
        return self.folder == Path("/")

    def resolve(self, path: Path) -> Path:
        """The path without symlinks. They are followed inside the root; the kernel would leave it."""
        resolved, remaining, links = "/", list(reversed(path.parts)), 0
        while remaining:
            step = os.path.normpath(os.path.join(resolved, remaining.pop()))
            try:
                target = Path(os.readlink(f"{self.folder}{step}")) if step.strip("/") else None
            except OSError:
                target = None
            if target is None:
                resolved = step
            elif (links := links + 1) > MAX_LINKS:
                return Path("/dev/null/loop")  # nothing can be there
            else:
                remaining += reversed(target.parts)
        return Path(resolved)

    def locate(self, path: Path) -> Path:
        """Where this process finds it."""
        return self.folder.joinpath(*self.resolve(path).parts[1:])

    def read(self, path: Path) -> str:
        return read_text(self.locate(path))


def read_text(path: Path) -> str:
    """Raises OSError, also for a pipe or anything else that might never end."""
    if len(data := read_start(path, MAX_FILE_BYTES)) > MAX_FILE_BYTES:
        raise OSError(errno.EFBIG, "Larger than 1 MiB")
    return data.decode(errors="replace")
