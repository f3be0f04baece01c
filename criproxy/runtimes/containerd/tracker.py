"""Follows one pull through its lease.

The lease reveals the manifest. It misses layers that are shared or present, so bytes are counted by
the manifest: a layer is done if its blob or its snapshot exists, and else stands at its download's offset.
"""

import asyncio
import time
from collections.abc import Collection

from criproxy.cri.client import LookupFailed
from criproxy.cri.images import repository_of, stored_name
from criproxy.relay.call import Metadata
from criproxy.runtimes.base import Leftovers, Observer, Sample
from criproxy.runtimes.containerd import manifest
from criproxy.runtimes.containerd.api import LEASE_HEADER, Containerd, digest_in
from criproxy.runtimes.containerd.leases import Lease, Leases
from criproxy.runtimes.containerd.strays import Strays, Watch
from criproxy.runtimes.progress import Progress

DEFAULT_SNAPSHOTTER = "overlayfs"
FIRST_READ_BYTES = 64 * 1024
MAX_DOCUMENTS = 64
#: Another pull can fetch a small layer between two samples, so every so often all are looked up.
THOROUGH_EVERY = 16
#: containerd opens a download for each missing layer sooner than this.
HIDDEN_SECONDS = 2.0


class Tracker(Observer):
    def __init__(
        self,
        containerd: Containerd,
        leases: Leases,
        strays: Strays,
        image: str,
        *,
        is_relayed: bool,
        layers_only: bool,
    ) -> None:
        """`is_relayed` through an image service, which may drop the header that names the lease."""
        leases.want(image)
        self._is_relayed = is_relayed
        self._seen_at = 0.0
        self._containerd = containerd
        self._leases = leases
        self._strays = strays
        self._image = image
        self._layers_only = layers_only
        self._watch: Watch | None = None
        self._lease: Lease | None = None
        self._filled: set[Lease] = set()
        self._snapshotter = DEFAULT_SNAPSHOTTER
        self._documents: dict[str, manifest.Document] = {}
        self._manifest: manifest.Manifest | None = None
        #: The layers of every manifest that was followed.
        self._layers: set[str] = set()
        self._progress: Progress | None = None
        #: As last seen: the lease's whole and unfinished blobs, and all the node's unfinished ones.
        self._blobs: set[str] = set()
        self._ingests: set[str] = set()
        self._downloads: dict[str, int] | None = None
        #: The downloads that were ever seen outside the lease.
        self._foreign: set[str] = set()
        self._samples = 0

    async def prepare(self, reference: str) -> Metadata | None:
        self.leave()
        self._samples, self._seen_at = 0, time.monotonic()  # anything may have happened in a pause
        if self._lease is None or self._lease.is_old:
            self._lease = await self._leases.acquire(self._image, layers_only=self._layers_only)
        self._watch = await self._strays.watch(
            reference, self._lease.id if self._lease else "", layers_only=self._layers_only
        )
        return ((LEASE_HEADER, self._lease.id),) if self._lease and self._watch else None

    @property
    def resolved(self) -> str | None:
        if self._manifest is None:
            return None
        return f"{repository_of(self._image)}@{manifest.find_root(self._documents, self._manifest.digest)}"

    def leave(self) -> None:
        if self._watch:
            self._watch.leave()

    async def finish(self) -> bool:
        watch = self._watch
        assert watch
        if self._layers_only:
            await self._strays.take_back(watch)
            return True
        if watch.name != stored_name(self._image) and await self._strays.keep(watch):
            try:
                await self._strays.tag(self._image, watch.name)
            except LookupFailed:
                return False
            watch.name = stored_name(self._image)
        return await self._strays.keep(watch) and watch.name == stored_name(self._image)

    @property
    def is_spent(self) -> bool:
        return self._lease is not None and self._lease.is_old

    def end(self, leftovers: Leftovers) -> None:
        self.leave()
        is_complete = self._progress and not self._progress.bytes_left
        if self._watch and is_complete and leftovers is not Leftovers.NEEDLESS and not self._layers_only:
            # Its callers hear of a failure, and an image that the kubelet didn't pull is open to all pods.
            self._watch.unwanted_from_ns = self._watch.began_ns
        if self._lease and self._layers_only:  # even its manifests have counted towards a quota
            self._filled.add(self._lease)
        fetched_bytes = self._progress.bytes_fetched if self._progress else 0
        self._leases.release(self._image, self._filled, leftovers, fetched_bytes)

    async def sample(self) -> Sample:
        assert self._lease
        downloads = await self._containerd.downloads()
        before = downloads if self._downloads is None else self._downloads
        moved = {digest for digest, offset in downloads.items() if offset != before.get(digest, 0)}
        thorough = self._samples % THOROUGH_EVERY == 0
        progress = self._progress
        # While the same layers of it are on their way, its lease has no news.
        begun_or_ended = before.keys() ^ downloads.keys()
        if thorough or not (
            progress and moved & self._ingests and begun_or_ended.isdisjoint(progress.layers)
        ):
            await self._read_lease(self._lease)
            # The lease was read after the downloads, so one that isn't in it is another's.
            self._foreign |= downloads.keys() - self._ingests - self._blobs
            progress = await self._size(downloads.keys()) or progress
        self._samples += 1
        opened = {digest: downloads.get(digest, 0) for digest in self._ingests}
        if progress is None:
            offsets = {digest: opened[digest] for digest in moved & opened.keys()}
            shares = False
        else:
            offsets, shares = await self._advance(progress, before, downloads, thorough)
            self._layers.update(progress.layers)
            opened = {
                layer.digest: opened[layer.digest] for layer in progress.pending() if layer.digest in opened
            }
        if any(opened.values()) or (progress and progress.bytes_fetched):
            self._filled.add(self._lease)
        self._progress, self._downloads = progress, downloads
        image_ids = {self._manifest.config} if self._manifest else self._blobs
        is_opaque = self._is_hidden(progress, is_seen=bool(offsets or opened or shares))
        others_advanced, is_gzip = (
            bool(moved - offsets.keys()),
            bool(self._manifest and self._manifest.is_gzip),
        )
        return Sample(progress, offsets, opened, image_ids, others_advanced, shares, is_opaque, is_gzip)

    def _is_hidden(self, progress: Progress | None, *, is_seen: bool) -> bool:
        """Whether a snapshotter fetches its layers by itself, or its lease never reached containerd."""
        if is_seen or not (progress and progress.bytes_left):
            self._seen_at = time.monotonic()
        return time.monotonic() - self._seen_at > HIDDEN_SECONDS or (
            self._is_relayed and not (is_seen or self._blobs)
        )

    async def _read_lease(self, lease: Lease) -> None:
        resources = await self._containerd.resources(lease.id)
        self._blobs = {resource.id for resource in resources if resource.type == "content"}
        self._ingests = {digest_in(resource.id) for resource in resources if resource.type == "ingests"}
        self._ingests -= self._blobs
        if self._watch:
            self._watch.blobs |= self._blobs
        for resource in resources:
            if resource.type.startswith("snapshots/"):
                self._snapshotter = resource.type.removeprefix("snapshots/")

    async def _advance(
        self, progress: Progress, before: dict[str, int], downloads: dict[str, int], thorough: bool
    ) -> tuple[dict[str, int], bool]:
        """The offsets that moved, and whether the pull only waits for another's layers."""
        blobs, ingests, is_new = self._blobs, self._ingests, progress is not self._progress
        thorough = thorough or is_new
        pending = {layer.digest for layer in progress.pending()}
        unsure = pending - blobs - downloads.keys()
        found = await self._on_node(unsure if thorough else unsure & before.keys(), thorough)
        if found and self._lease:  # this pull may have fetched them since its lease was read
            blobs = blobs | found & await self._containerd.blobs(self._lease.id)
        whole = pending & blobs | found
        offsets = {
            digest: downloads[digest]
            for digest in pending & downloads.keys()
            if is_new or downloads[digest] != before.get(digest, 0)
        }
        offsets |= {digest: progress.layers[digest].bytes_total for digest in whole}
        for digest in pending & (ingests | blobs - self._foreign):
            progress.layers[digest].own = True
        progress.advance(offsets, sampled=True)
        missing = pending - whole
        return offsets, missing.isdisjoint(ingests) and not missing.isdisjoint(before | downloads)

    async def _size(self, downloading: Collection[str]) -> Progress | None:
        """A new Progress, if the runtime has turned to a manifest that isn't followed yet."""
        known = self._layers
        unread = sorted(self._blobs - self._documents.keys() - known)[: MAX_DOCUMENTS - len(self._documents)]
        self._documents.update(zip(unread, await asyncio.gather(*map(self._read, unread)), strict=True))
        found = manifest.find_manifests(self._documents)
        own, others = (self._blobs | self._ingests) - known, set(downloading) - known
        # Another pull may be fetching the image that we follow, in another compression.
        config = self._manifest and self._manifest.config
        chosen = [each for each in found if not own.isdisjoint(dict(each.layers))] or [
            each for each in found if each.config != config and not others.isdisjoint(dict(each.layers))
        ]
        # The config names the snapshots. Without it, layers whose blobs were discarded would seem to be due.
        if not chosen and len(found) == 1 and not self._progress and found[0].config in self._documents:
            chosen = found
        if not chosen:
            return None
        self._manifest = chosen[0]
        return Progress(chosen[0].layers)

    async def _read(self, digest: str) -> manifest.Document:
        data = await self._containerd.read(digest, FIRST_READ_BYTES)
        if len(data) >= FIRST_READ_BYTES and data.lstrip().startswith(b"{"):
            data = await self._containerd.read(digest, manifest.MAX_DOCUMENT_BYTES)
        return manifest.parse(data)

    async def _on_node(self, digests: Collection[str], unpacked_too: bool) -> set[str]:
        ordered = list(digests)
        answers = await asyncio.gather(*map(self._containerd.has_blob, ordered))
        found = {digest for digest, is_there in zip(ordered, answers, strict=True) if is_there}
        if unpacked_too and len(found) < len(ordered) and (followed := self._manifest):
            chain_ids = manifest.chain_ids(self._documents.get(followed.config, {}), followed)
            for (digest, _), chain_id in zip(followed.layers, chain_ids, strict=False):
                if digest in digests and digest not in found:
                    if not await self._containerd.has_snapshot(self._snapshotter, chain_id):
                        break  # a snapshot rests on those before it
                    found.add(digest)
        return found
