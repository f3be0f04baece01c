"""`Client.pulls`."""

from criproxy.admin.client.connection import Connection


class Pulls:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
