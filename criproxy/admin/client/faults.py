"""`Client.faults`."""

from criproxy.admin.client.connection import Connection


class Faults:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
