"""Follows one pull through its lease.

The lease reveals the manifest. It misses layers that are shared or present, so bytes are counted by
the manifest: a layer is done if its blob or its snapshot exists, and else stands at its download's offset.
"""

import asyncio
from collections.abc import Collection
from dataclasses import dataclass, field

from criproxy.runtimes.containerd import manifest
from criproxy.runtimes.containerd.api import Containerd, digest_in
from criproxy.runtimes.progress import Progress

DEFAULT_SNAPSHOTTER = "overlayfs"
FIRST_READ_BYTES = 64 * 1024
#: What registries accept for a manifest.
MAX_DOCUMENT_BYTES = 4 * 2**20
MAX_DOCUMENTS = 64
#: Another pull can fetch a small layer between two samples, so every so often all are looked up.
THOROUGH_EVERY = 8


@dataclass(frozen=True, slots=True)
class Sample:
    #: Of this pull's layers that moved since the last sample, by digest.
    offsets: dict[str, int] = field(default_factory=dict)
    #: Some other download on the node moved.
    others_advanced: bool = False
    #: None of its missing layers is its own to fetch just now, and one is on its way for another pull.
    shares: bool = False


class Tracker:
    def __init__(self, containerd: Containerd) -> None:
        #: None until the pull is sized. A tag that moves during a pause replaces it.
        self.progress: Progress | None = None
        self._containerd = containerd
        self._snapshotter = DEFAULT_SNAPSHOTTER
        self._documents: dict[str, manifest.Document] = {}
        self._manifest: manifest.Manifest | None = None
        self._chain_ids: tuple[str, ...] = ()
        self._downloads: dict[str, int] | None = None
        self._samples = 0

    def restart(self) -> None:
        """Make the next sample a thorough one, because anything may have happened in a pause."""
        self._samples = 0

    async def sample(self, lease_id: str) -> Sample:
        """Bring `progress` up to date. Raises LookupFailed, and then changes none of it."""
        resources = await self._containerd.resources(lease_id)
        blobs = {resource.id for resource in resources if resource.type == "content"}
        ingests = {digest_in(resource.id) for resource in resources if resource.type == "ingests"}
        for resource in resources:
            if resource.type.startswith("snapshots/"):
                self._snapshotter = resource.type.removeprefix("snapshots/")

        progress = await self._size(blobs, blobs | ingests) or self.progress
        self._samples += 1
        if progress is None and self._samples < THOROUGH_EVERY:
            return Sample()  # these first samples come fast, so they must be cheap

        downloads = await self._containerd.downloads()
        before = downloads if self._downloads is None else self._downloads
        moved = {digest for digest, offset in downloads.items() if offset != before.get(digest, 0)}
        if progress is None:
            self._downloads = downloads
            return Sample(others_advanced=bool(moved))

        is_new = progress is not self.progress
        thorough = is_new or self._samples % THOROUGH_EVERY == 1
        pending = {layer.digest for layer in progress.pending()}
        unsure = pending - blobs - downloads.keys()
        whole = pending & blobs | await self._on_node(
            unsure if thorough else unsure & before.keys(), thorough
        )
        offsets = {
            digest: downloads[digest] for digest in pending & downloads.keys() if is_new or digest in moved
        }
        offsets |= {digest: progress.layers[digest].bytes_total for digest in whole}

        # A download is another's if it was there before this look at the lease, and isn't in it.
        foreign = (self._downloads or {}).keys() - ingests
        for digest in pending & (ingests | blobs - foreign):
            progress.layers[digest].own = True
        self.progress, self._downloads = progress, downloads
        progress.advance(offsets, sampled=True)
        missing = pending - whole
        shares = missing.isdisjoint(ingests) and not missing.isdisjoint(foreign)
        return Sample(offsets, others_advanced=bool(moved - pending), shares=shares)

    async def _size(self, blobs: set[str], begun: set[str]) -> Progress | None:
        """A new Progress, if the lease has come to hold a manifest that isn't followed yet."""
        known = self.progress.layers.keys() if self.progress else set[str]()
        unread = sorted(blobs - self._documents.keys() - known)[: MAX_DOCUMENTS - len(self._documents)]
        self._documents.update(zip(unread, await asyncio.gather(*map(self._read, unread)), strict=True))
        found = manifest.find_manifest(self._documents)
        if found is None:
            return None
        config = self._documents.get(found.config)
        # The config names the snapshots. Without it, layers whose blobs were discarded would seem to be due.
        if config is None and begun.isdisjoint(digest for digest, _ in found.layers):
            return None
        self._manifest, self._chain_ids = found, manifest.chain_ids(config or {}, found)
        if self.progress is None or known != dict(found.layers).keys():
            return Progress(found.layers)
        if config is not None:  # they have served, and the next manifest to appear is then the newest
            self._documents = {digest: {} for digest in self._documents}
        return None

    async def _read(self, digest: str) -> manifest.Document:
        data = await self._containerd.read(digest, FIRST_READ_BYTES)
        if len(data) >= FIRST_READ_BYTES and data.lstrip().startswith(b"{"):
            data = await self._containerd.read(digest, MAX_DOCUMENT_BYTES)
        return manifest.parse(data)

    async def _on_node(self, digests: Collection[str], unpacked_too: bool) -> set[str]:
        ordered = list(digests)
        answers = await asyncio.gather(*map(self._containerd.has_blob, ordered))
        found = {digest for digest, is_there in zip(ordered, answers, strict=True) if is_there}
        if unpacked_too and self._manifest:
            for (digest, _), chain_id in zip(self._manifest.layers, self._chain_ids, strict=False):
                if digest in digests and digest not in found:
                    if not await self._containerd.has_snapshot(self._snapshotter, chain_id):
                        break  # a snapshot rests on those before it
                    found.add(digest)
        return found
