"""containerd's store: a blob, a partial download or a snapshot stays while a lease or a name holds it."""

import secrets
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from datetime import UTC, datetime

from google.protobuf.empty_pb2 import Empty

from criproxy.cri.containerd.v1 import content_pb2, images_pb2, leases_pb2, snapshots_pb2
from criproxy.cri.images import repository_of
from criproxy.relay.call import CallError, Code
from criproxy.testing.simulator.filters import matches
from criproxy.testing.simulator.registry import Blob, Image
from criproxy.testing.simulator.routes import Routes, Stream, Unary, containerd


@dataclass(slots=True)
class Lease:
    view: leases_pb2.Lease
    #: Whole blobs and partial ones alike.
    digests: set[str] = field(default_factory=set)

    def is_expired(self) -> bool:
        try:
            return datetime.fromisoformat(self.view.labels.get("containerd.io/gc.expire", "")) < datetime.now(
                UTC
            )
        except (ValueError, TypeError):  # no label, or one that containerd would ignore too
            return False


class ContentStore:
    def __init__(self) -> None:
        self.blobs: dict[str, Blob] = {}
        self.partial: dict[str, content_pb2.Status] = {}
        self.leases: dict[str, Lease] = {}
        #: By name: each image has its reference, its ID and its repository with its digest.
        self.names: dict[str, images_pb2.ImageRecord] = {}
        #: Those that have been stored, by the digest that their names stand for.
        self.images: dict[str, Image] = {}
        #: By chain ID.
        self.snapshots: set[str] = set()

    def routes(self) -> Routes:
        return {
            **containerd(
                "Leases",
                Create=Unary(leases_pb2.CreateRequest, self.create_lease),
                Delete=Unary(leases_pb2.DeleteRequest, lambda request: self.delete_lease(request.id)),
                List=Unary(leases_pb2.ListRequest, self._list_leases),
                AddResource=Unary(
                    leases_pb2.AddResourceRequest, lambda r: self.lease(r.id).digests.add(r.resource.id)
                ),
                ListResources=Unary(leases_pb2.ListResourcesRequest, self._list_resources),
            ),
            **containerd(
                "Content",
                Info=Unary(content_pb2.InfoRequest, self._info),
                Read=Stream(content_pb2.ReadContentRequest, self._read),
                ListStatuses=Unary(content_pb2.ListStatusesRequest, self._list_statuses),
            ),
            **containerd(
                "Images",
                Get=Unary(images_pb2.ImageNameRequest, self._get_name),
                List=Unary(Empty, lambda _: images_pb2.ImageRecords(images=self.names.values())),
                Create=Unary(images_pb2.ImageRecordMessage, self._create_name),
                Update=Unary(images_pb2.ImageRecordMessage, self._update_name),
                Delete=Unary(images_pb2.ImageNameRequest, self._delete_name),
            ),
            **containerd("Snapshots", Stat=Unary(snapshots_pb2.StatSnapshotRequest, self._stat_snapshot)),
        }

    def add_image(self, reference: str, image: Image, *, unpacked: bool = True) -> None:
        target = image.documents[0].digest
        self.images[target] = image
        for name in (reference, image.id, f"{repository_of(reference)}@{target}"):
            self._name(name, target)
        self.blobs.update((blob.digest, blob) for blob in (image.blobs if unpacked else image.documents))
        self.snapshots.update(image.chain_ids if unpacked else ())

    def collect(self) -> None:
        self.leases = {name: lease for name, lease in self.leases.items() if not lease.is_expired()}
        held = {record.target.digest for record in self.names.values()}
        held.update(*(lease.digests for lease in self.leases.values()))
        self.images = {target: image for target, image in self.images.items() if target in held}
        held.update(blob.digest for image in self.images.values() for blob in image.blobs)
        self.blobs = {digest: blob for digest, blob in self.blobs.items() if digest in held}
        self.partial = {digest: status for digest, status in self.partial.items() if digest in held}
        self.snapshots &= {chain_id for image in self.images.values() for chain_id in image.chain_ids}

    def lease(self, lease_id: str) -> Lease:
        if lease_id not in self.leases:
            raise CallError(Code.NOT_FOUND, f'lease "{lease_id}": not found')
        return self.leases[lease_id]

    def create_lease(self, request: leases_pb2.CreateRequest) -> leases_pb2.CreateResponse:
        if request.id in self.leases:
            raise CallError(Code.ALREADY_EXISTS, f'lease "{request.id}": already exists')
        view = leases_pb2.Lease(id=request.id or secrets.token_hex(8), labels=request.labels)
        view.created_at.GetCurrentTime()
        self.leases[view.id] = Lease(view)
        return leases_pb2.CreateResponse(lease=view)

    def delete_lease(self, lease_id: str) -> None:
        del self.leases[self.lease(lease_id).view.id]
        self.collect()

    def _list_leases(self, request: leases_pb2.ListRequest) -> leases_pb2.ListResponse:
        reply = leases_pb2.ListResponse()
        for lease_id, lease in self.leases.items():
            labels = {f"labels.{key}": value for key, value in lease.view.labels.items()}
            if matches(request.filters, {"id": lease_id, **labels}):
                reply.leases.append(lease.view)
        return reply

    def _list_resources(self, request: leases_pb2.ListResourcesRequest) -> leases_pb2.ListResourcesResponse:
        reply = leases_pb2.ListResourcesResponse()
        for digest in sorted(self.lease(request.id).digests):
            if digest in self.blobs:
                reply.resources.add(id=digest, type="content")
            elif digest in self.partial:
                reply.resources.add(id=self.partial[digest].ref, type="ingests")
        return reply

    def _name(self, name: str, target: str) -> None:
        if name not in self.names:
            self.names[name] = images_pb2.ImageRecord(name=name)
            self.names[name].created_at.GetCurrentTime()
        if self.names[name].target.digest != target:
            self.names[name].target.digest = target
            self.names[name].updated_at.GetCurrentTime()

    def _record(self, name: str) -> images_pb2.ImageRecord:
        if name not in self.names:
            raise CallError(Code.NOT_FOUND, f'image "{name}": not found')
        return self.names[name]

    def _get_name(self, request: images_pb2.ImageNameRequest) -> images_pb2.ImageRecordMessage:
        return images_pb2.ImageRecordMessage(image=self._record(request.name))

    def _create_name(self, request: images_pb2.ImageRecordMessage) -> None:
        if request.image.name in self.names:
            raise CallError(Code.ALREADY_EXISTS, f'image "{request.image.name}": already exists')
        self._name(request.image.name, request.image.target.digest)

    def _update_name(self, request: images_pb2.ImageRecordMessage) -> None:
        self._name(self._record(request.image.name).name, request.image.target.digest)

    def _delete_name(self, request: images_pb2.ImageNameRequest) -> None:
        del self.names[self._record(request.name).name]
        self.collect()

    def _blob(self, digest: str) -> Blob:
        if digest not in self.blobs:
            raise CallError(Code.NOT_FOUND, f"content digest {digest}: not found")
        return self.blobs[digest]

    def _info(self, request: content_pb2.InfoRequest) -> content_pb2.InfoResponse:
        blob = self._blob(request.digest)
        info = content_pb2.Info(digest=blob.digest, size=blob.size)
        for image in self.images.values():
            if image.id == blob.digest and image.chain_ids:
                info.labels["containerd.io/gc.ref.snapshot.overlayfs"] = image.chain_ids[-1]
        return content_pb2.InfoResponse(info=info)

    async def _read(self, request: content_pb2.ReadContentRequest) -> AsyncGenerator[bytes]:
        blob = self._blob(request.digest)
        start = max(request.offset, 0)
        if start > blob.size:
            raise CallError(Code.OUT_OF_RANGE, f"read past object length {blob.size} bytes")
        end = min(start + request.size, blob.size) if request.size > 0 else blob.size
        for offset in range(start, end, 2**20):
            data = bytes(min(end - offset, 2**20)) if blob.data is None else blob.data[offset:end][: 2**20]
            yield content_pb2.ReadContentResponse(offset=offset, data=data).SerializeToString()

    def _list_statuses(self, request: content_pb2.ListStatusesRequest) -> content_pb2.ListStatusesResponse:
        statuses = [
            status for status in self.partial.values() if matches(request.filters, {"ref": status.ref})
        ]
        return content_pb2.ListStatusesResponse(statuses=statuses)

    def _stat_snapshot(self, request: snapshots_pb2.StatSnapshotRequest) -> None:
        if request.key not in self.snapshots:
            raise CallError(Code.NOT_FOUND, f"snapshot {request.key} does not exist: not found")
