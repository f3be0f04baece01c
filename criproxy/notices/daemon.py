"""The daemon's own life."""

from dataclasses import dataclass

from criproxy.notices.bus import Notice


@dataclass(frozen=True, kw_only=True)
class Serving(Notice):
    name = "daemon.serving"

    version: str
    listen: str
    runtime_endpoint: str
    image_endpoint: str
    admin_socket: str
    metrics_address: str


@dataclass(frozen=True, kw_only=True)
class Draining(Notice):
    name = "daemon.draining"

    calls_in_flight: int
    grace_seconds: float


@dataclass(frozen=True, kw_only=True)
class Stopped(Notice):
    name = "daemon.stopped"


@dataclass(frozen=True, kw_only=True)
class Degraded(Notice):
    """Something that the daemon can serve without isn't working."""

    name = "daemon.degraded"
    level = "warning"

    problem: str


@dataclass(frozen=True, kw_only=True)
class RuntimeConnected(Notice):
    name = "runtime.connected"

    endpoint: str


@dataclass(frozen=True, kw_only=True)
class RuntimeUnreachable(Notice):
    name = "runtime.unreachable"
    level = "warning"

    endpoint: str
