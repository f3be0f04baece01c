"""The API server over HTTP.

lightkube supplies the credentials. Its own client isn't used: it would build every pod in full, and its
watch neither notices a silent connection nor tells when it is down.
"""

import asyncio
import importlib
import random
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from typing import TypeVar

import httpx2
import msgspec
from lightkube import ConfigError

from criproxy.kube.api import ApiError, Change, Collection, Json
from criproxy.kube.kubeconfig import Credentials

T = TypeVar("T")

REQUEST_SECONDS = 10.0
LIST_SECONDS = 60.0
#: The server ends each watch after about this long, so one that stays silent for longer is dead.
WATCH_SECONDS = (60, 120)
MAX_OBJECT_BYTES = 8 << 20
MAX_LIST_BYTES = 64 << 20

# The first request would otherwise import this, on the event loop.
with suppress(ImportError):
    importlib.import_module("anyio._backends._asyncio")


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
        self._http = credentials.http
        self._server = credentials.server

    async def aclose(self) -> None:
        await self._http.aclose()

    async def create(self, path: str, body: Json) -> bytes:
        return await self._write("POST", path, body, "application/json")

    async def patch(self, path: str, body: Json) -> bytes:
        return await self._write("PATCH", path, body, "application/strategic-merge-patch+json")

    async def fetch(self, collection: Collection[T], not_older_than: str | None) -> tuple[list[T], str]:
        query = {"fieldSelector": collection.field_selector}
        if not_older_than is not None:
            query |= {"resourceVersion": not_older_than, "resourceVersionMatch": "NotOlderThan"}
        request = self._http.build_request("GET", collection.path, params=query)
        with self._explained():
            async with asyncio.timeout(LIST_SECONDS), self._answer(request) as response:
                found = msgspec.json.decode(await _read(response, MAX_LIST_BYTES), type=_List)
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
        patience = httpx2.Timeout(REQUEST_SECONDS, read=seconds + REQUEST_SECONDS)
        request = self._http.build_request("GET", collection.path, params=query, timeout=patience)
        with self._explained():
            async with self._answer(request) as response, aclosing(_lines(response)) as lines:
                yield Change(version)
                async for line in lines:
                    yield _change(line, collection)

    async def _write(self, method: str, path: str, body: Json, content_type: str) -> bytes:
        headers: Mapping[str, str] = {"Content-Type": content_type}
        request = self._http.build_request(method, path, json=body, headers=headers)
        with self._explained():
            async with asyncio.timeout(REQUEST_SECONDS), self._answer(request) as response:
                return bytes(await _read(response, MAX_OBJECT_BYTES))

    @asynccontextmanager
    async def _answer(self, request: httpx2.Request) -> AsyncIterator[httpx2.Response]:
        async with asyncio.timeout(LIST_SECONDS):  # a credential plugin may hang, too
            response = await self._http.send(request, stream=True)
        try:
            if not response.is_success:
                message = response.reason_phrase
                with suppress(msgspec.MsgspecError):
                    body = await _read(response, MAX_OBJECT_BYTES)
                    message = msgspec.json.decode(body, type=_Status).message or message
                raise ApiError(response.status_code, f"{response.status_code} {message}")
            yield response
        finally:
            await response.aclose()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (TimeoutError, httpx2.TimeoutException):
            raise ApiError(None, f"{self._server} didn't answer in time") from None
        except httpx2.LocalProtocolError:  # its text would quote the header
            raise ApiError(None, "the kubeconfig's token isn't fit for an HTTP header") from None
        except (httpx2.HTTPError, OSError) as error:
            raise ApiError(None, f"can't reach {self._server}: {str(error) or 'connection lost'}") from None
        except msgspec.MsgspecError as error:
            raise ApiError(None, f"{self._server} doesn't answer like an API server: {error}") from None
        except (ConfigError, ValueError, LookupError, TypeError):  # a plugin's output may hold the token
            raise ApiError(
                None, "the kubeconfig's token file or exec plugin (v1beta1 at most) gave no token"
            ) from None


def _change(line: bytes, collection: Collection[T]) -> Change[T]:
    event = msgspec.json.decode(line, type=_WatchLine)
    if event.type == "ERROR":
        status = msgspec.json.decode(event.object, type=_Status)
        raise ApiError(status.code, f"{status.code} {status.message}")
    version = msgspec.json.decode(event.object, type=_Versioned).metadata.resource_version
    if event.type == "BOOKMARK":
        return Change(version)
    return Change(version, collection.decode(bytes(event.object)), event.type == "DELETED")


async def _read(response: httpx2.Response, limit: int) -> bytearray:
    data = bytearray()
    async for chunk in response.aiter_bytes():
        data += chunk
        _check_size(data, limit)
    return data


async def _lines(response: httpx2.Response) -> AsyncGenerator[bytes]:
    """The library's own would also break at the Unicode line ends that JSON leaves in strings."""
    rest = b""
    async for chunk in response.aiter_bytes():
        *lines, rest = (rest + chunk).split(b"\n")
        _check_size(rest, MAX_OBJECT_BYTES)
        for line in filter(None, lines):
            yield line


def _check_size(data: bytes | bytearray, limit: int) -> None:
    if len(data) > limit:
        raise ApiError(None, f"the API server's answer is longer than {limit >> 20} MiB")
