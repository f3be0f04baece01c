"""The image service. Pulls take time, share layers, and resume from the bytes that a lease kept."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, contextmanager, nullcontext
from weakref import WeakValueDictionary

from criproxy.cri.containerd.v1 import content_pb2, leases_pb2
from criproxy.cri.images import is_image_id, repository_of, stored_name
from criproxy.cri.v1 import cri_pb2 as pb
from criproxy.relay.call import CallError, Code
from criproxy.testing.simulator.content import ContentStore
from criproxy.testing.simulator.registry import DEFAULT_LAYER_BYTES, Blob, Image, Link, Offer
from criproxy.testing.simulator.routes import Routes, Unary, cri, headers


class Images:
    def __init__(self, store: ContentStore, link: Link, *, leases: bool, max_downloads: int | None) -> None:
        #: By normalised reference.
        self.offers: dict[str, Offer] = {}
        self.in_flight: list[str] = []
        self.peak_in_flight = 0
        self._store = store
        self._link = link
        self._adopts_leases = leases
        self._writers: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._download_slots: AbstractAsyncContextManager[None] = (
            nullcontext() if max_downloads is None else asyncio.Semaphore(max_downloads)
        )

    def routes(self) -> Routes:
        return cri(
            PullImage=Unary(pb.PullImageRequest, self._pull),
            ImageStatus=Unary(
                pb.ImageStatusRequest, lambda r: pb.ImageStatusResponse(image=self.find(r.image.image))
            ),
            ListImages=Unary(pb.Empty, self._list),
            RemoveImage=Unary(pb.RemoveImageRequest, self._remove),
            ImageFsInfo=Unary(pb.Empty, self._filesystem),
        )

    def complete(self, name: str) -> str:
        return stored_name(name)

    def offer(self, reference: str, offer: Offer) -> None:
        """What the tag stood for before can still be pulled by its digest."""
        self.offers[reference] = offer
        self.offers[f"{repository_of(reference)}@{offer.image.documents[0].digest}"] = offer

    def find(self, name: str) -> pb.Image | None:
        """A present image, by reference, by `repository@digest` or by ID."""
        record = self._store.names.get(self.complete(name))
        return self._views()[self._store.images[record.target.digest].id] if record else None

    def _list(self, request: pb.Empty) -> pb.ListImagesResponse:
        return pb.ListImagesResponse(images=self._views().values())

    def _remove(self, request: pb.RemoveImageRequest) -> None:
        if found := self.find(request.image.image):
            for name in (self.complete(found.id), *found.repo_tags, *found.repo_digests):
                self._store.names.pop(name, None)
            self._store.collect()

    def _filesystem(self, request: pb.Empty) -> pb.ImageFsInfoResponse:
        usage = pb.FilesystemUsage(timestamp=time.time_ns(), fs_id=pb.FilesystemIdentifier(mountpoint="/"))
        usage.used_bytes.value = sum(blob.size for blob in self._store.blobs.values())
        return pb.ImageFsInfoResponse(image_filesystems=[usage])

    async def _pull(self, request: pb.PullImageRequest) -> pb.PullImageResponse:
        reference = self.complete(request.image.image)
        if not reference or " " in reference:
            raise CallError(Code.UNKNOWN, f'failed to parse image reference "{request.image.image}"')
        if reference not in self.offers:
            self.offer(reference, Offer(Image.build(reference, [Blob.layer(reference, DEFAULT_LAYER_BYTES)])))
        offer = self.offers[reference]
        with self._counted(request.image.image), self._lease() as lease_id:
            await asyncio.sleep(offer.resolve_seconds)
            if offer.error:
                raise CallError(offer.error.code, offer.error.message)
            if offer.credentials not in (None, (request.auth.username, request.auth.password)):
                raise CallError(Code.UNKNOWN, f'failed to resolve reference "{reference}": 401 Unauthorized')
            await self._fetch_image(offer, lease_id)
            await asyncio.sleep(offer.unpack_seconds)
            self._store.add_image(reference, offer.image)
        return pb.PullImageResponse(image_ref=offer.image.id)

    @contextmanager
    def _counted(self, image: str) -> Iterator[None]:
        self.in_flight.append(image)
        self.peak_in_flight = max(self.peak_in_flight, len(self.in_flight))
        try:
            yield
        finally:
            self.in_flight.remove(image)

    @contextmanager
    def _lease(self) -> Iterator[str]:
        """The caller's lease, or one that ends with the pull and takes its partial bytes along."""
        if self._adopts_leases and (named := headers.get().get("containerd-lease")):
            yield str(named)
            return
        lease_id = self._store.create_lease(leases_pb2.CreateRequest()).lease.id
        try:
            yield lease_id
        finally:
            self._store.leases.pop(lease_id, None)
            self._store.collect()

    async def _fetch_image(self, offer: Offer, lease_id: str) -> None:
        for document in offer.image.documents:
            await self._fetch(document, lease_id, resumable=False)
        try:
            async with asyncio.TaskGroup() as group:
                for layer, chain_id in zip(offer.image.layers, offer.image.chain_ids, strict=True):
                    if chain_id not in self._store.snapshots:
                        group.create_task(self._fetch(layer, lease_id, offer.resumable))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _fetch(self, blob: Blob, lease_id: str, resumable: bool) -> None:
        store, digest = self._store, blob.digest
        # One pull writes a blob. The others wait in silence, and their leases don't show it.
        async with self._writers.setdefault(digest, asyncio.Lock()):
            store.lease(lease_id).digests.add(digest)
            if digest in store.blobs:
                return
            if digest not in store.partial or not resumable:
                ref = f"{'manifest' if blob.data else 'layer'}-{digest}"
                store.partial[digest] = content_pb2.Status(ref=ref, total=blob.size, expected=digest)
            status = store.partial[digest]
            async with self._download_slots:  # a download shows as open while it waits for its slot
                with self._link.download():
                    while not blob.data and status.offset < blob.size:
                        status.offset += await self._link.carry(blob.size - status.offset)
                        self._arrived(blob, status.offset)
                        store.lease(lease_id)  # the pull fails if its lease is gone
            store.partial.pop(digest, None)
            store.blobs[digest] = blob

    def _arrived(self, blob: Blob, offset: int) -> None:
        pass

    def _id(self, digest: str) -> str:
        return digest

    def _views(self) -> dict[str, pb.Image]:
        """By ID."""
        views: dict[str, pb.Image] = {}
        for name, record in self._store.names.items():
            image = self._store.images[record.target.digest]
            if (view := views.get(image.id)) is None:
                size = sum(blob.size for blob in image.blobs)
                view = views[image.id] = pb.Image(id=self._id(image.id), size=size)
            if not is_image_id(name):
                (view.repo_digests if "@" in name else view.repo_tags).append(name)
        return views
