"""containerd's disk: blobs in its content store, and a snapshot for each unpacked layer."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from criproxy.cri.client import LookupFailed, RuntimeClient
from criproxy.cri.v1 import cri_pb2 as cri
from criproxy.runtimes.containerd import manifest
from criproxy.runtimes.containerd.api import Containerd
from criproxy.runtimes.disk import Disk

#: In containerd's root, each plugin has a folder that bears its name.
_CONTENT = "io.containerd.content.v1.content"
_SNAPSHOTTER = "io.containerd.snapshotter.v1."
#: These unpack to plain files in that folder. Others may compress a layer, or put it on another device.
_PLAIN = (_SNAPSHOTTER + "overlayfs", _SNAPSHOTTER + "native")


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

    async def can_free(self, byte_count: int, is_kept: Callable[[cri.Image], bool]) -> int | None:
        if len(self.folders) != 1 or self.folders[0].name not in _PLAIN:
            return None
        with suppress(LookupFailed):
            return await self._count(self.folders[0].name.removeprefix(_SNAPSHOTTER), byte_count, is_kept)
        return None

    async def _count(self, snapshotter: str, enough: int, is_kept: Callable[[cri.Image], bool]) -> int | None:
        """The kubelet removes dead containers too, so only a running one keeps its image."""
        images = (await self._client.call("ListImages", cri.Empty(), cri.ListImagesResponse)).images
        running = await self._client.containers(
            cri.ContainerFilter(state=cri.ContainerStateValue(state=cri.CONTAINER_RUNNING))
        )
        in_use = {name for each in running for name in (each.image_ref, each.image_id, each.image.image)}
        staying = {
            each.id
            for each in images
            if each.pinned or in_use & {each.id, *each.repo_tags, *each.repo_digests} or is_kept(each)
        }
        count = sum(each.size for each in images if each.id not in staying)
        seen: set[str] = set()
        for image in sorted(images, key=lambda each: each.id not in staying):
            if count >= enough:
                return None
            config = manifest.parse(await self._containerd.read(image.id, manifest.MAX_DOCUMENT_BYTES))
            for chain_id in set(manifest.chain_ids(config)) - seen:
                seen.add(chain_id)
                if image.id not in staying:
                    count += await self._containerd.snapshot_bytes(snapshotter, chain_id)
        return count if count < enough else None
