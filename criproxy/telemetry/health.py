"""Whether the runtime is there, and the pages that say so."""

import asyncio
from collections.abc import Callable, Iterable
from http import HTTPStatus

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, generate_latest

from criproxy.cri.client import LookupFailed, RuntimeClient
from criproxy.notices.bus import Notices
from criproxy.notices.daemon import RuntimeConnected, RuntimeUnreachable
from criproxy.relay.call import Code
from criproxy.relay.upstream import Upstream
from criproxy.telemetry.http import HttpServer, Page

PROBE_SECONDS = 2.0
WATCH_INTERVAL_SECONDS = 1.0


def is_silence(error: LookupFailed) -> bool:
    """Any other error is an answer, so the runtime is there."""
    return error.code in (Code.UNAVAILABLE, Code.DEADLINE_EXCEEDED)


async def watch_connections(upstreams: Iterable[Upstream], notices: Notices) -> None:
    """Report changes of the channels' state. This makes no call, and keeps the connections ready."""
    last = dict[Upstream, bool | None].fromkeys(upstreams)
    while True:
        for upstream, before in last.items():
            if (now := upstream.connected()) not in (None, before):
                last[upstream] = now
                notices.publish(
                    (RuntimeConnected if now else RuntimeUnreachable)(endpoint=str(upstream.path))
                )
        await asyncio.sleep(WATCH_INTERVAL_SECONDS / 20 if None in last.values() else WATCH_INTERVAL_SECONDS)


def health_server(
    registry: CollectorRegistry, runtime: RuntimeClient, serving: Callable[[], bool]
) -> HttpServer:
    async def metrics() -> Page:
        return Page(HTTPStatus.OK, generate_latest(registry), CONTENT_TYPE_PLAIN_0_0_4)

    async def healthz() -> Page:
        return Page(HTTPStatus.OK, b"ok\n")

    async def readyz() -> Page:
        if not serving():
            return Page(HTTPStatus.SERVICE_UNAVAILABLE, b"starting or stopping\n")
        try:
            await runtime.version(PROBE_SECONDS)
        except LookupFailed as error:
            if is_silence(error):
                return Page(HTTPStatus.SERVICE_UNAVAILABLE, b"the runtime doesn't answer\n")
        return Page(HTTPStatus.OK, b"ok\n")

    return HttpServer({"/metrics": metrics, "/healthz": healthz, "/readyz": readyz})
