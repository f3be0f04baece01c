"""The Faults service."""

import grpc

from criproxy.admin.v1 import faults_pb2_grpc
from criproxy.faults.feature import FaultFeature


class FaultsService(faults_pb2_grpc.FaultsServicer):
    full_name = "criproxy.admin.v1.Faults"

    def __init__(self, feature: FaultFeature) -> None:
        self._feature = feature

    def add_to(self, server: grpc.aio.Server) -> None:
        faults_pb2_grpc.add_FaultsServicer_to_server(self, server)
