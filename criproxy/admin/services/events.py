"""The Events service."""

import grpc

from criproxy.admin.v1 import events_pb2_grpc
from criproxy.events.feature import EventFeature


class EventsService(events_pb2_grpc.EventsServicer):
    full_name = "criproxy.admin.v1.Events"

    def __init__(self, feature: EventFeature) -> None:
        self._feature = feature

    def add_to(self, server: grpc.aio.Server) -> None:
        events_pb2_grpc.add_EventsServicer_to_server(self, server)
