"""containerd's disk: blobs in its content store, and a snapshot for each unpacked layer."""

import asyncio
from contextlib import suppress
from pathlib import Path

from criproxy.cri.client import LookupFailed, RuntimeClient
from criproxy.cri.v1 import cri_pb2 as cri
from criproxy.runtimes.containerd import manifest
from criproxy.runtimes.containerd.api import Containerd
from criproxy.runtimes.disk import Disk, not_in_use

#: In containerd's root, each plugin has a folder that bears its name.
_CONTENT = "io.containerd.content.v1.content"
_SNAPSHOTTER = "io.containerd.snapshotter.v1."
#: These unpack to plain files in that folder. Others may compress a layer, or put it on another device.
_PLAIN = ("overlayfs", "native")


class ContainerdDisk(Disk):
    def __init__(self, client: RuntimeClient, containerd: Containerd) -> None:
        super().__init__(client)
        self._containerd = containerd

    async def holds_downloads(self) -> bool:
        for folder in self.folders[:1]:
            with suppress(OSError):
                paths = (folder, folder.parent / _CONTENT)
                return len({(await asyncio.to_thread(path.stat)).st_dev for path in paths}) == 1
        return False

    async def snapshotter(self) -> str:
        """The default one, or empty."""
        await self.space()
        return "".join(folder.name.removeprefix(_SNAPSHOTTER) for folder in self.folders[:1])

    async def can_free(self, byte_count: int) -> int | None:
        if (snapshotter := await self.snapshotter()) in _PLAIN and len(self.folders) == 1:
            with suppress(LookupFailed):
                return await self._count(snapshotter, byte_count)
        return None

    async def _count(self, snapshotter: str, enough: int) -> int | None:
        """The kubelet removes dead containers too, with their files, their logs and their images."""
        images, containers = await self._client.images(), await self._client.containers()
        running = [each for each in containers if each.state == cri.CONTAINER_RUNNING]
        unused = {each.id for each in not_in_use(images, running)}
        count = sum(each.size for each in images if each.id in unused)
        for dead in (each for each in containers if each.state != cri.CONTAINER_RUNNING and count < enough):
            log = (await self._client.container_status(dead.id)).log_path
            count += await self._containerd.snapshot_bytes(snapshotter, dead.id)
            count += await asyncio.to_thread(_log_bytes, Path(log), self.folders[0]) if log else 0
        seen: set[str] = set()
        for image in sorted(images, key=lambda each: each.id in unused):
            if count >= enough:
                return None
            config = manifest.parse(await self._containerd.read(image.id, manifest.MAX_DOCUMENT_BYTES))
            for chain_id in set(manifest.chain_ids(config)) - seen:
                seen.add(chain_id)
                if image.id in unused:
                    count += await self._containerd.snapshot_bytes(snapshotter, chain_id)
        return count if count < enough else None


def _log_bytes(log: Path, disk: Path) -> int:
    """With its rotated files, if they are on that disk."""
    with suppress(OSError):
        if log.parent.stat().st_dev == disk.stat().st_dev:
            return sum(each.stat().st_size for each in log.parent.iterdir() if each.name.startswith(log.name))
    return 0
