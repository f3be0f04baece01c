"""How the proxy is set up: what a running one says, or else what it would start with."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from google.protobuf.json_format import MessageToDict

from criproxy.admin.v1.daemon_pb2 import Status
from criproxy.client import AdminError, Client
from criproxy.core.endpoints import socket_path
from criproxy.core.errors import UserError
from criproxy.core.settings import namespaced_name
from criproxy.doctor.sockets import PROBE_SECONDS, Socket, reach
from criproxy.node.kubelet import parse_flags
from criproxy.node.root import Root
from criproxy.node.units import environment, environment_in, expand_command, in_force, read_service

T = TypeVar("T")

_ENVIRONMENT = Path("/etc/criproxy/criproxy.env")
#: A kubelet makes one of these at least every 30 s, at either endpoint. Our probes make none of them.
_ROUTINE_CALLS = ("Status", "ListPodSandbox", "ListImages")


@dataclass(frozen=True, kw_only=True)
class Setup:
    """None is unknown, or off."""

    listen: Path | None = None
    runtime_endpoint: Path | None = None
    image_endpoint: Path | None = None
    kubeconfig: Path | None = None
    node_name: str | None = None
    policy_configmap: tuple[str, str] | None = None
    enable_faults: bool | None = None

    def over(self, other: "Setup") -> "Setup":
        return Setup(**vars(other) | {name: value for name, value in vars(self).items() if value is not None})


@dataclass
class Daemon:
    admin: Socket
    status: Status | None = None
    #: Since its start or the last call of a kubelet.
    quiet_seconds: float = 0.0

    def facts(self, feature: str) -> dict[str, Any]:
        if self.status is None or feature not in self.status.features:
            return {}
        return MessageToDict(self.status.features[feature])

    @property
    def setup(self) -> Setup | None:
        if self.status is None:
            return None
        link = self.facts("kube")
        return Setup(
            listen=socket_path(self.status.listen),
            runtime_endpoint=socket_path(self.status.runtime.endpoint),
            image_endpoint=socket_path(self.status.runtime.image_endpoint),
            kubeconfig=Path(link["kubeconfig"]) if link else None,
            node_name=link.get("node"),
            policy_configmap=_parsed(namespaced_name, link.get("configMap", {}).get("name", "")),
            enable_faults=self.facts("faults").get("enabled", False),
        )


def _parsed(parse: Callable[[str], T], text: str) -> T | None:
    with suppress(UserError):  # the daemon's log says what is wrong with it
        return parse(text)
    return None


def installed_setup(root: Root) -> Setup:
    """From the files that `criproxy install` and the operator wrote. A flag wins over a variable."""
    lines = read_service(root, "criproxy.service", {})
    starts = in_force(lines, "ExecStart")
    flags = parse_flags(expand_command(root, lines, starts[-1].value) if starts else ())
    variables = environment(root, lines) | environment_in(root, _ENVIRONMENT)

    def value(flag: str) -> str:
        return flags.get(flag) or variables.get("CRIPROXY_" + flag.upper().replace("-", "_"), "")

    return Setup(
        listen=_parsed(socket_path, value("listen")),
        runtime_endpoint=_parsed(socket_path, value("runtime-endpoint")),
        image_endpoint=_parsed(socket_path, value("image-endpoint")),
        kubeconfig=Path("/", value("kubeconfig")) if value("kubeconfig") else None,
        node_name=value("node-name") or None,
        policy_configmap=_parsed(namespaced_name, value("policy-configmap")),
        enable_faults=value("enable-faults").lower() in ("1", "true", "t", "yes", "y", "on"),
    )


def ask_daemon(root: Root, admin_socket: Path) -> Daemon:
    with reach(root, admin_socket) as (admin, short):
        if short is None:
            return Daemon(admin)
        try:
            with Client(short, timeout_seconds=2 * PROBE_SECONDS) as client:
                status, calls = client.status(), client.calls(_ROUTINE_CALLS, limit=1)
        except AdminError as error:
            admin.problem = f"its answer is {error.code}"
            return Daemon(admin)
    heard_at = calls[-1].started_at if calls else status.started_at
    return Daemon(admin, status, time.time() - heard_at.seconds)
