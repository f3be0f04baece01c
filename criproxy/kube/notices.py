"""How the API-server link is doing."""

from dataclasses import dataclass
from typing import Literal

from criproxy.notices.bus import Notice

WriteKind = Literal["event", "condition"]
WriteResult = Literal["queued", "coalesced", "sent", "failed", "refused", "obsolete", "dropped"]


@dataclass(frozen=True, kw_only=True)
class CredentialsLoaded(Notice):
    """At start, and after each change to the kubeconfig or its certificates."""

    name = "kube.credentials_loaded"

    kubeconfig: str
    server: str


@dataclass(frozen=True, kw_only=True)
class CredentialsUnusable(Notice):
    name = "kube.credentials_unusable"
    level = "warning"

    problem: str


@dataclass(frozen=True, kw_only=True)
class WatchStarting(Notice):
    name = "kube.watch_starting"
    level = None

    resource: str


@dataclass(frozen=True, kw_only=True)
class WatchUp(Notice):
    name = "kube.watch_up"

    resource: str


@dataclass(frozen=True, kw_only=True)
class WatchDown(Notice):
    """Once for each outage."""

    name = "kube.watch_down"
    level = "warning"

    resource: str
    problem: str


@dataclass(frozen=True, kw_only=True)
class PodsCounted(Notice):
    name = "kube.pods"
    level = None

    count: int


@dataclass(frozen=True, kw_only=True)
class WriteCounted(Notice):
    name = "kube.write"
    level = None

    kind: WriteKind
    result: WriteResult
    queue_length: int


@dataclass(frozen=True, kw_only=True)
class WriteFailing(Notice):
    """Once, until a write of that kind succeeds."""

    name = "kube.write_failing"
    level = "warning"

    kind: WriteKind
    problem: str


@dataclass(frozen=True, kw_only=True)
class ConfigMapRead(Notice):
    name = "kube.configmap_read"
    level = "debug"

    configmap: str
    version: str


@dataclass(frozen=True, kw_only=True)
class ConfigMapMissing(Notice):
    name = "kube.configmap_missing"
    level = "warning"

    configmap: str
