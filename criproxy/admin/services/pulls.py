"""The Pulls service."""

import grpc

from criproxy.admin.v1 import pulls_pb2_grpc
from criproxy.pulls.feature import PullFeature


class PullsService(pulls_pb2_grpc.PullsServicer):
    full_name = "criproxy.admin.v1.Pulls"

    def __init__(self, feature: PullFeature) -> None:
        self._feature = feature

    def add_to(self, server: grpc.aio.Server) -> None:
        pulls_pb2_grpc.add_PullsServicer_to_server(self, server)
