"""`Client.resizes`."""

from criproxy.admin.client.connection import Connection


class Resizes:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
