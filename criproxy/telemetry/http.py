"""Serves a few GET paths from the event loop, so that an answer also shows that the loop is turning."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus

MAX_CONNECTIONS = 64
MAX_REQUEST_BYTES = 16 * 2**10
TIMEOUT_SECONDS = 10.0


@dataclass(frozen=True)
class Page:
    status: HTTPStatus
    body: bytes
    content_type: str = "text/plain; charset=utf-8"


class HttpServer:
    def __init__(self, pages: Mapping[str, Callable[[], Awaitable[Page]]]) -> None:
        self.address = ""
        self._pages = pages
        self._connections = 0
        self._server: asyncio.Server | None = None

    async def start(self, host: str, port: int) -> None:
        self._server = await asyncio.start_server(self._serve, host, port, limit=MAX_REQUEST_BYTES)
        host, port = self._server.sockets[0].getsockname()[:2]
        self.address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"

    def close(self) -> None:
        if self._server is not None:
            self._server.close()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._connections += 1
        try:
            if self._connections > MAX_CONNECTIONS:
                return
            with suppress(OSError, asyncio.IncompleteReadError, asyncio.LimitOverrunError):
                async with asyncio.timeout(TIMEOUT_SECONDS):
                    writer.write(await self._answer(await reader.readuntil(b"\r\n\r\n")))
                    writer.close()
                    await writer.wait_closed()
        finally:
            self._connections -= 1
            writer.transport.abort()

    async def _answer(self, request: bytes) -> bytes:
        verb, _, rest = request.decode("latin-1").partition(" ")
        render = self._pages.get(rest.partition(" ")[0].partition("?")[0])
        if verb not in ("GET", "HEAD"):
            page = Page(HTTPStatus.METHOD_NOT_ALLOWED, b"only GET and HEAD\n")
        elif render is None:
            page = Page(HTTPStatus.NOT_FOUND, f"try {', '.join(self._pages)}\n".encode())
        else:
            page = await render()
        head = (
            f"HTTP/1.1 {page.status.value} {page.status.phrase}\r\nContent-Type: {page.content_type}\r\n"
            f"Content-Length: {len(page.body)}\r\nConnection: close\r\n\r\n"
        )
        return head.encode() + (b"" if verb == "HEAD" else page.body)
