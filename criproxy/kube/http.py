"""HTTP/1.1 to one server, with h11 as the protocol. A general client would cost 14 MiB; this costs one."""

import asyncio
import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

import h11

#: Shorter than the idle limits of load balancers, which drop connections without a word.
IDLE_SECONDS = 20.0
READ_BYTES = 1 << 16


class Connection:
    """Raises OSError or h11.ProtocolError."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        #: Of the answer being read.
        self.status = 0
        self._reader = reader
        self._writer = writer
        self._protocol = h11.Connection(h11.CLIENT)

    @property
    def is_open(self) -> bool:
        return not (self._writer.is_closing() or self._reader.at_eof())

    async def ask(self, request: h11.Request, body: bytes) -> None:
        events = (request, h11.Data(body), h11.EndOfMessage())
        self._writer.write(b"".join(self._protocol.send(event) or b"" for event in events))
        while not isinstance(answer := await self._next_event(), h11.Response):
            pass
        self.status = answer.status_code

    async def read(self) -> bytes:
        """The next part of the answer's body. Empty at its end."""
        event = await self._next_event()
        return bytes(event.data) if isinstance(event, h11.Data) else b""

    def recycle(self) -> bool:
        """Get ready for another request, if the last one ended cleanly."""
        if not self._protocol.our_state is self._protocol.their_state is h11.DONE:
            return False
        self._protocol.start_next_cycle()
        return True

    def close(self) -> None:
        self._writer.transport.abort()  # TLS's polite farewell would wait for a dead server

    async def _next_event(self) -> object:
        while (event := self._protocol.next_event()) is h11.NEED_DATA:
            self._protocol.receive_data(await self._reader.read(READ_BYTES))
        if isinstance(event, h11.ConnectionClosed):
            raise ConnectionResetError
        return event


class Pool:
    """It sets no time limits: its callers do."""

    def __init__(self, url: str, tls: ssl.SSLContext | None, tls_server_name: str | None) -> None:
        self._url = urlsplit(url)
        self._tls = tls
        self._tls_server_name = tls_server_name if tls else None
        self._idle: dict[Connection, asyncio.TimerHandle] = {}

    @asynccontextmanager
    async def request(
        self, method: str, target: str, headers: Mapping[str, str], body: bytes = b""
    ) -> AsyncIterator[Connection]:
        own = {"Host": self._url.netloc, "Content-Length": str(len(body))}
        request = h11.Request(
            method=method,
            target=self._url.path.rstrip("/") + target,
            headers=[*own.items(), *headers.items()],
        )
        connection = await self._connection()
        try:
            await connection.ask(request, body)
            yield connection
        finally:
            if connection.recycle():
                expiry = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._retire, connection)
                self._idle[connection] = expiry
            else:
                connection.close()

    def close(self) -> None:
        for connection in list(self._idle):
            self._retire(connection)

    async def _connection(self) -> Connection:
        while self._idle:
            connection, expiry = self._idle.popitem()
            expiry.cancel()
            if connection.is_open:
                return connection
            connection.close()
        port = self._url.port or (443 if self._tls else 80)
        streams = await asyncio.open_connection(
            self._url.hostname, port, ssl=self._tls, server_hostname=self._tls_server_name
        )
        return Connection(*streams)

    def _retire(self, connection: Connection) -> None:
        self._idle.pop(connection).cancel()
        connection.close()
