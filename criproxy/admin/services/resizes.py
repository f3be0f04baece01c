"""The Resizes service."""

import grpc

from criproxy.admin.v1 import resizes_pb2_grpc
from criproxy.resize.feature import ResizeFeature


class ResizesService(resizes_pb2_grpc.ResizesServicer):
    full_name = "criproxy.admin.v1.Resizes"

    def __init__(self, feature: ResizeFeature) -> None:
        self._feature = feature

    def add_to(self, server: grpc.aio.Server) -> None:
        resizes_pb2_grpc.add_ResizesServicer_to_server(self, server)
