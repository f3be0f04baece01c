"""A relay in front of the runtime, to see the pulls that reach it and to hold their replies back."""

import threading
from concurrent.futures import ThreadPoolExecutor

import grpc

from criproxy.cri.v1 import cri_pb2 as cri


class Tap(grpc.GenericRpcHandler):
    def __init__(self, node, *, as_image_service=False):
        """As a snapshotter's image service, it knows only image calls, and drops their headers."""
        self._as_image_service = as_image_service
        self.endpoint = f"unix://{node.dir}/tap.sock"
        self.pulls = []  # each PullImageRequest
        self.hold_replies = False
        self.held = []  # the images that containerd has stored, with no reply to tell of it
        self._channel = grpc.insecure_channel(node.runtime_endpoint)
        self._server = grpc.server(ThreadPoolExecutor(32), [self])

    def __enter__(self):
        self._server.add_insecure_port(self.endpoint)
        self._server.start()
        return self

    def __exit__(self, *_):
        self._server.stop(0).wait()
        self._channel.close()

    def service(self, details):
        if self._as_image_service and ".ImageService/" not in details.method:
            return None

        def relay(request, context):
            pull = details.method.endswith("/PullImage") and cri.PullImageRequest.FromString(request)
            if pull:
                self.pulls.append(pull)
            replies = self._channel.unary_stream(details.method)(
                request, metadata=() if self._as_image_service else details.invocation_metadata
            )
            left = threading.Event()
            context.add_callback(replies.cancel)
            context.add_callback(left.set)
            try:
                for reply in replies:
                    if pull and self.hold_replies:
                        self.held.append(pull.image.image)
                        left.wait()
                    yield reply
            except grpc.RpcError as error:
                context.abort(error.code(), error.details())

        return grpc.unary_stream_rpc_method_handler(relay)
