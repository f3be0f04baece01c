"""The file system that holds a runtime's images."""

import asyncio
import math
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from criproxy.cri.client import LookupFailed, RuntimeClient
from criproxy.cri.v1 import cri_pb2 as cri

#: A runtime may walk its whole store to answer, so it is asked no more often than this.
FRESH_SECONDS = 60.0
#: Until it has answered once.
RETRY_SECONDS = 10.0


class Space(NamedTuple):
    """In bytes. The runtime can fill what is `free`; the kubelet counts on what is `available` to anybody."""

    total: int
    free: int
    available: int
    #: Both are 0 where files need none.
    inodes: int
    inodes_free: int


class Disk:
    def __init__(self, client: RuntimeClient) -> None:
        #: Where images are unpacked, as the runtime last said. The first is its default.
        self.folders: list[Path] = []
        self._client = client
        self._asked_at = -math.inf

    async def space(self) -> Space | None:
        """None if it can't be told."""
        if time.monotonic() > self._asked_at + (FRESH_SECONDS if self.folders else RETRY_SECONDS):
            with suppress(LookupFailed):
                reply = await self._client.call("ImageFsInfo", cri.Empty(), cri.ImageFsInfoResponse)
                self.folders = [Path(each.fs_id.mountpoint) for each in reply.image_filesystems]
            self._asked_at = time.monotonic()
        if not (self.folders and self.folders[0].is_absolute()):
            return None
        try:
            found = await asyncio.to_thread(os.statvfs, self.folders[0])
        except OSError:
            return None
        total, free, available = (
            found.f_frsize * each for each in (found.f_blocks, found.f_bfree, found.f_bavail)
        )
        return Space(total, free, available, found.f_files, found.f_ffree) if total else None

    async def holds_downloads(self) -> bool:
        """Whether a layer is known to lie here twice: as it came, and unpacked."""
        return False

    async def can_free(self, byte_count: int) -> int | None:
        """The most that the kubelet can free without evicting. None if unknown, or `byte_count` or more."""
        return None


def not_in_use(images: Iterable[cri.Image], containers: Iterable[cri.Container]) -> list[cri.Image]:
    """Those that aren't pinned either."""
    used = {name for each in containers for name in (each.image_ref, each.image_id, each.image.image)}
    return [
        each for each in images if not (each.pinned or used & {each.id, *each.repo_tags, *each.repo_digests})
    ]
