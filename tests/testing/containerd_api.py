"""containerd's own API, for tests that ask the simulator and containerd the same things."""

import json

import grpc

from criproxy.cri.containerd.v1 import content_pb2, events_pb2, leases_pb2, snapshots_pb2
from criproxy.cri.methods import METHODS
from criproxy.cri.v1 import cri_pb2 as pb

NAMESPACE = (("containerd-namespace", "k8s.io"),)


def code_of(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except grpc.RpcError as error:
        return error.code().name
    return "OK"


def _path(name):
    service = name.partition("/")[0]
    return f"/containerd.services.{service.lower()}.v1.{name}"


class Containerd:
    def __init__(self, endpoint):
        self.channel = grpc.insecure_channel(endpoint, [("grpc.use_local_subchannel_pool", 1)])

    def close(self):
        self.channel.close()

    def call(self, name, request, reply_type=pb.Empty, metadata=NAMESPACE):
        method = self.channel.unary_unary(_path(name), response_deserializer=reply_type.FromString)
        return method(request.SerializeToString(), metadata=metadata, timeout=60)

    def stream(self, name, request, reply_type):
        method = self.channel.unary_stream(_path(name), response_deserializer=reply_type.FromString)
        return method(request.SerializeToString(), metadata=NAMESPACE, timeout=120)

    def create_lease(self, name, labels=None):
        self.call("Leases/Create", leases_pb2.CreateRequest(id=name, labels=labels))

    def delete_lease(self, name):
        self.call("Leases/Delete", leases_pb2.DeleteRequest(id=name, sync=True))

    def leases(self, *filters):
        reply = self.call("Leases/List", leases_pb2.ListRequest(filters=filters), leases_pb2.ListResponse)
        return sorted(lease.id for lease in reply.leases)

    def resources(self, lease, kind):
        request = leases_pb2.ListResourcesRequest(id=lease)
        reply = self.call("Leases/ListResources", request, leases_pb2.ListResourcesResponse)
        return [resource.id for resource in reply.resources if resource.type == kind]

    def start_pull(self, image, lease):
        pull = self.channel.unary_unary(METHODS["PullImage"].path)
        request = pb.PullImageRequest(image=pb.ImageSpec(image=image))
        return pull.future(request.SerializeToString(), metadata=[("containerd-lease", lease)], timeout=120)

    def size(self, digest):
        return self.call(
            "Content/Info", content_pb2.InfoRequest(digest=digest), content_pb2.InfoResponse
        ).info.size

    def read(self, digest, **span):
        request = content_pb2.ReadContentRequest(digest=digest, **span)
        return b"".join(
            piece.data for piece in self.stream("Content/Read", request, content_pb2.ReadContentResponse)
        )

    def documents(self, lease):
        """The JSON blobs that a lease holds, by kind: `index`, `manifest`, `config`."""
        found = [
            json.loads(self.read(each)) for each in self.resources(lease, "content") if self.size(each) < 4096
        ]
        return {
            "index" if "manifests" in it else "manifest" if "layers" in it else "config": it for it in found
        }

    def partial(self, *filters):
        request = content_pb2.ListStatusesRequest(filters=filters)
        return list(self.call("Content/ListStatuses", request, content_pb2.ListStatusesResponse).statuses)

    def stat_snapshot(self, key):
        self.call("Snapshots/Stat", snapshots_pb2.StatSnapshotRequest(snapshotter="overlayfs", key=key))

    def subscribe(self, *filters):
        return self.stream(
            "Events/Subscribe", events_pb2.SubscribeRequest(filters=filters), events_pb2.Envelope
        )
