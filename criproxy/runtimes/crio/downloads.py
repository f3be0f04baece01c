"""Counts a pull's bytes in the folder that CRI-O downloads it to.

Nothing in a folder names its image. A new one may belong to any pull that was sent and has none yet, and it
is a pull's once no other is left. To keep that simple, a pull is sent when the last has its folder, which
takes a few milliseconds. Where it can't be told, no bytes are shown.
"""

import asyncio
import os
import time
from contextlib import closing, suppress
from pathlib import Path

from criproxy.cri.client import RuntimeClient
from criproxy.relay.call import Metadata
from criproxy.runtimes.base import Leftovers, Observer, Sample

DEFAULT_PARENT = Path("/var/tmp")
PREFIX = "container_images_storage"
#: How long a pull may take to show its folder, and the most that another waits for those before it.
SHOW_SECONDS = 0.05
TURN_SECONDS = 0.25
_LOOK_SECONDS = 0.002
_CONFIG_SECONDS = 60.0


class Downloads:
    def __init__(self, client: RuntimeClient) -> None:
        self._client = client
        self._parent = DEFAULT_PARENT
        self._asked_at = float("-inf")
        self._turn = asyncio.Lock()
        #: The pulls that were sent, and when.
        self._sent: dict[Observer, float] = {}
        #: Each folder, with the pulls that it may belong to.
        self._folders: dict[str, set[Observer]] = {}
        self._listing: asyncio.Future[list[str]] | None = None

    async def begin(self, pull: Observer) -> None:
        self.end(pull)
        with suppress(TimeoutError):
            async with asyncio.timeout(TURN_SECONDS), self._turn:
                await self._find_parent()
                await self._look()
                while any(self._is_due(other) for other in self._sent):
                    await asyncio.sleep(_LOOK_SECONDS)
                    await self._look()
        self._sent[pull] = time.monotonic()

    def end(self, pull: Observer) -> None:
        self._sent.pop(pull, None)
        for candidates in self._folders.values():
            candidates.discard(pull)

    async def sizes(self, pull: Observer) -> dict[str, int]:
        """Of its files, by path."""
        await self._look()
        name = self._folder_of(pull)
        return await asyncio.to_thread(_sizes, self._parent / name) if name else {}

    def _folder_of(self, pull: Observer) -> str | None:
        own = [name for name, candidates in self._folders.items() if candidates == {pull}]
        return own[0] if len(own) == 1 else None

    def _is_due(self, pull: Observer) -> bool:
        is_new = time.monotonic() < self._sent[pull] + SHOW_SECONDS
        return is_new and not any(pull in candidates for candidates in self._folders.values())

    async def _look(self) -> None:
        """One listing at a time, so a disk that hangs takes one thread."""
        if self._listing is None or self._listing.done():
            self._listing = asyncio.ensure_future(asyncio.to_thread(_list, self._parent))
        names = await asyncio.shield(self._listing)
        self._folders = {name: self._folders[name] for name in names if name in self._folders}
        placed = {pull for pull in self._sent if self._folder_of(pull)}
        for name in names:
            candidates = self._folders.setdefault(name, set(self._sent) - placed)
            if len(candidates) > 1:
                candidates -= placed

    async def _find_parent(self) -> None:
        """CRI-O's socket also speaks HTTP, and tells its configuration."""
        if time.monotonic() < self._asked_at + _CONFIG_SECONDS:
            return
        import tomllib

        self._asked_at = time.monotonic()
        with suppress(OSError, ValueError, LookupError, TypeError):
            reader, writer = await asyncio.open_unix_connection(self._client.socket_path)
            with closing(writer):
                writer.write(b"GET /config HTTP/1.0\r\n\r\n")
                body = (await reader.read()).partition(b"\r\n\r\n")[2]
            image = tomllib.loads(body.decode())["crio"]["image"]
            self._parent = Path(image.get("big_files_temporary_dir") or DEFAULT_PARENT)


class FolderObserver(Observer):
    def __init__(self, downloads: Downloads) -> None:
        self._downloads = downloads
        self._sizes: dict[str, int] = {}

    async def prepare(self, reference: str) -> Metadata:
        await self._downloads.begin(self)
        return ()

    async def sample(self) -> Sample:
        """A cancel deletes the files, and silence may be unpacking, so the pull is always opaque."""
        sizes = await self._downloads.sizes(self)
        moved = {name: size for name, size in sizes.items() if size > self._sizes.get(name, 0)}
        self._sizes |= moved
        return Sample(offsets=moved, opened=moved, is_opaque=True)

    def end(self, leftovers: Leftovers) -> None:
        self._downloads.end(self)


def _list(parent: Path) -> list[str]:
    with suppress(OSError):
        return [name for name in os.listdir(parent) if name.startswith(PREFIX)]
    return []


def _sizes(folder: Path) -> dict[str, int]:
    with suppress(OSError), os.scandir(folder) as entries:  # it goes when the pull ends
        return {entry.path: entry.stat(follow_symlinks=False).st_size for entry in entries}
    return {}
