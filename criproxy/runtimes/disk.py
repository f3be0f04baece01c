"""The file system that holds a runtime's images."""

import asyncio
import math
import shutil
import time
from collections.abc import Callable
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
            usage = await asyncio.to_thread(shutil.disk_usage, self.folders[0])
        except OSError:
            return None
        return Space(usage.total, usage.total - usage.used, usage.free) if usage.total else None

    async def holds_downloads(self) -> bool:
        """Whether a layer is known to lie here twice: as it came, and unpacked."""
        return False

    async def can_free(self, byte_count: int, is_kept: Callable[[cri.Image], bool]) -> int | None:
        """The most that removing unused images frees. None if that is unknown, or `byte_count` or more."""
        return None
