"""The API server's REST calls, each with a time limit and each failure an ApiError."""

import asyncio
import os
import random
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from typing import TypeVar
from urllib.parse import urlencode

import h11
import msgspec

from criproxy import __version__
from criproxy.kube.api import ApiError, Change, Collection, Json
from criproxy.kube.credentials import Credentials
from criproxy.kube.http import Connection, Pool

T = TypeVar("T")

REQUEST_SECONDS = 10.0
LIST_SECONDS = 60.0
#: The server ends each watch after about this long, so one that stays silent for longer is dead.
WATCH_SECONDS = (60, 120)
MAX_OBJECT_BYTES = 8 << 20
MAX_LIST_BYTES = 64 << 20


class _Version(msgspec.Struct, rename="camel"):
    resource_version: str


class _Versioned(msgspec.Struct):
    metadata: _Version


class _List(_Versioned):
    items: list[msgspec.Raw] | None = None


class _WatchLine(msgspec.Struct):
    type: str
    object: msgspec.Raw


class _Status(msgspec.Struct):
    code: int = 500
    message: str = ""


class HttpApi:
    """Implements `Api`."""

    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials
        self._pool = Pool(credentials.server, credentials.tls, credentials.tls_server_name)
        self._headers = {"User-Agent": f"criproxy/{__version__}", "Accept": "application/json"}
        if credentials.token:
            self._headers["Authorization"] = f"Bearer {credentials.token}"

    def close(self) -> None:
        self._pool.close()

    async def get(self, path: str) -> bytes:
        with self._explained():
            async with asyncio.timeout(REQUEST_SECONDS), self._answer("GET", path, self._headers) as answer:
                return bytes(await _read(answer, MAX_OBJECT_BYTES))

    async def create(self, path: str, body: Json) -> bytes:
        return await self._write("POST", path, body, "application/json")

    async def patch(self, path: str, body: Json) -> bytes:
        return await self._write("PATCH", path, body, "application/strategic-merge-patch+json")

    async def fetch(self, collection: Collection[T], not_older_than: str | None) -> tuple[list[T], str]:
        query = {"fieldSelector": collection.field_selector}
        if not_older_than is not None:
            query |= {"resourceVersion": not_older_than, "resourceVersionMatch": "NotOlderThan"}
        target = f"{collection.path}?{urlencode(query)}"
        with self._explained():
            async with asyncio.timeout(LIST_SECONDS), self._answer("GET", target, self._headers) as answer:
                found = msgspec.json.decode(await _read(answer, MAX_LIST_BYTES), type=_List)
            items = [collection.decode(bytes(item)) for item in found.items or ()]
        return items, found.metadata.resource_version

    async def watch(self, collection: Collection[T], version: str) -> AsyncGenerator[Change[T]]:
        seconds = random.randint(*WATCH_SECONDS)
        query = {
            "fieldSelector": collection.field_selector,
            "watch": "true",
            "resourceVersion": version,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": str(seconds),
        }
        target = f"{collection.path}?{urlencode(query)}"
        with self._explained():
            async with AsyncExitStack() as stack:
                async with asyncio.timeout(REQUEST_SECONDS):
                    answer = await stack.enter_async_context(self._answer("GET", target, self._headers))
                yield Change(version)
                rest = b""
                while chunk := await _read_within(answer, seconds + REQUEST_SECONDS):
                    *lines, rest = (rest + chunk).split(b"\n")
                    _check_size(rest, MAX_OBJECT_BYTES)
                    for line in filter(None, lines):
                        yield _change(line, collection)

    async def _write(self, method: str, path: str, body: Json, content_type: str) -> bytes:
        headers = self._headers | {"Content-Type": content_type}
        data = msgspec.json.encode(body)
        with self._explained():
            async with asyncio.timeout(REQUEST_SECONDS), self._answer(method, path, headers, data) as answer:
                return bytes(await _read(answer, MAX_OBJECT_BYTES))

    @asynccontextmanager
    async def _answer(
        self, method: str, target: str, headers: Mapping[str, str], body: bytes = b""
    ) -> AsyncIterator[Connection]:
        async with self._pool.request(method, target, headers, body) as answer:
            if answer.status == 401:
                self._credentials.were_rejected()
            if answer.status >= 300:
                message = "no reason given"
                with suppress(msgspec.MsgspecError, UnicodeError):
                    reason = await _read(answer, MAX_OBJECT_BYTES)
                    message = msgspec.json.decode(reason, type=_Status).message or message
                raise ApiError(answer.status, f"{answer.status} {message}")
            yield answer

    @contextmanager
    def _explained(self) -> Iterator[None]:
        server = self._credentials.server
        try:
            yield
        except TimeoutError:
            raise ApiError(None, f"{server} didn't answer in time") from None
        except ssl.SSLError as error:
            cause = (
                getattr(error, "verify_message", None) or getattr(error, "reason", None) or "it ended early"
            )
            raise ApiError(None, f"TLS with {server} failed: {cause}") from None
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise ApiError(None, f"can't reach {server}: {cause or 'the connection failed'}") from None
        except h11.RemoteProtocolError:
            raise ApiError(None, f"{server} broke off, or doesn't speak HTTP") from None
        except (msgspec.MsgspecError, UnicodeError) as error:
            raise ApiError(None, f"{server} doesn't answer like an API server: {error}") from None


def _change(line: bytes, collection: Collection[T]) -> Change[T]:
    event = msgspec.json.decode(line, type=_WatchLine)
    if event.type == "ERROR":
        status = msgspec.json.decode(event.object, type=_Status)
        raise ApiError(status.code, f"{status.code} {status.message}")
    version = msgspec.json.decode(event.object, type=_Versioned).metadata.resource_version
    if event.type == "BOOKMARK":
        return Change(version)
    return Change(version, collection.decode(bytes(event.object)), event.type == "DELETED")


async def _read(answer: Connection, limit: int) -> bytearray:
    data = bytearray()
    while chunk := await answer.read():
        data += chunk
        _check_size(data, limit)
    return data


async def _read_within(answer: Connection, seconds: float) -> bytes:
    async with asyncio.timeout(seconds):
        return await answer.read()


def _check_size(data: bytes | bytearray, limit: int) -> None:
    if len(data) > limit:
        raise ApiError(None, f"the API server's answer is longer than {limit >> 20} MiB")
