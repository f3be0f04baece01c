"""Public: talk to a running daemon from Python."""

from criproxy.admin.client.connection import AdminError
from criproxy.admin.client.daemon import Client
from criproxy.admin.client.events import EventStream, reconcile
from criproxy.admin.v1.events_pb2 import Event

__all__ = ["AdminError", "Client", "Event", "EventStream", "reconcile"]
