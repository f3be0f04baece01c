"""Public: talk to a running daemon from Python."""

from criproxy.admin.client.connection import AdminError
from criproxy.admin.client.daemon import Client

__all__ = ["AdminError", "Client"]
