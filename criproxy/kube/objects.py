"""Reads single objects for features, over whichever connection the link has now."""

from datetime import datetime
from typing import TypeVar
from urllib.parse import quote

import msgspec
from msgspec import Struct, field

from criproxy.core.cluster import Cluster
from criproxy.core.errors import UserError
from criproxy.kube.api import Api, ApiError

T = TypeVar("T")
#: By the Secret's type. The kubelet ignores any other.
_KEYS = {"kubernetes.io/dockerconfigjson": ".dockerconfigjson", "kubernetes.io/dockercfg": ".dockercfg"}


class _Secret(Struct):
    type: str = ""
    data: dict[str, bytes] = {}


class _RuntimeClass(Struct):
    handler: str


class _NodeInfo(Struct, rename="camel"):
    kubelet_version: str = ""


class _Condition(Struct, rename="camel"):
    type: str
    last_heartbeat_time: datetime | None = None


class _NodeStatus(Struct, rename="camel"):
    node_info: _NodeInfo = field(default_factory=_NodeInfo)
    conditions: list[_Condition] = []


class _Node(Struct):
    status: _NodeStatus = field(default_factory=_NodeStatus)


class Objects(Cluster):
    def __init__(self, node_name: str, api: Api | None = None) -> None:
        self.api = api
        self._node_name = node_name

    async def pull_secret(self, namespace: str, name: str) -> bytes:
        secret = await self._get(_Secret, "api/v1/namespaces", namespace, "secrets", name)
        if secret.type not in _KEYS:
            raise UserError("its type isn't kubernetes.io/dockerconfigjson")
        return secret.data.get(_KEYS[secret.type], b"")

    async def runtime_handler(self, runtime_class: str) -> str:
        return (await self._get(_RuntimeClass, "apis/node.k8s.io/v1/runtimeclasses", runtime_class)).handler

    async def kubelet_version(self) -> tuple[str, float]:
        status = (await self._get(_Node, "api/v1/nodes", self._node_name)).status
        beat = next((each.last_heartbeat_time for each in status.conditions if each.type == "Ready"), None)
        return status.node_info.kubelet_version, beat.timestamp() if beat else 0.0

    async def _get(self, kind: type[T], prefix: str, *names: str) -> T:
        if self.api is None:
            raise UserError("the link to the API server isn't up")
        path = "/".join(["", prefix, *(quote(name, safe="") for name in names)])
        try:
            return msgspec.json.decode(await self.api.get(path), type=kind)
        except ApiError as error:
            raise UserError(str(error)) from None
        except (msgspec.MsgspecError, UnicodeError):
            raise UserError(f"the API server's answer is no {kind.__name__.lstrip('_')}") from None
