"""This machine's Node, for the commands that speak of it while the daemon can't."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, aclosing, nullcontext
from typing import TypeVar

from criproxy.core.errors import UserError
from criproxy.kube import wire
from criproxy.kube.api import Api, ApiError
from criproxy.kube.client import HttpApi
from criproxy.kube.credentials import Credentials, load_credentials
from criproxy.kube.node import SeenNode, condition_patch, node_path
from criproxy.notices.cluster import CONDITION_PREFIX, SERVING, VERSION_LABEL, NodeCondition
from criproxy.service.installed import Setup

T = TypeVar("T")


class OwnNode:
    """By the daemon's own identity. Each method blocks, and raises UserError, or ApiError where it says."""

    def __init__(
        self, setup: Setup, on_host: Callable[[], AbstractContextManager[None]] = nullcontext
    ) -> None:
        self.name = setup.node
        self._kubeconfig = setup.kubeconfig
        self._on_host = on_host

    def read(self) -> SeenNode:
        return self._try(self._read)

    def show_bypassed(self) -> None:
        message = "the kubelet goes around criproxy, so no policy applies; `journalctl -u criproxy` says why"
        condition = NodeCondition(type=SERVING, status=False, reason="Bypassed", message=message)
        self._try(lambda api: api.patch(f"{node_path(self.name)}/status", condition_patch(condition)))

    def clear(self) -> None:
        async def clear(api: Api) -> None:
            for kind in (await self._read(api)).conditions:
                if kind.startswith(CONDITION_PREFIX):
                    gone = condition_patch(NodeCondition(type=kind, status=None))
                    await api.patch(f"{node_path(self.name)}/status", gone)
            await api.patch(node_path(self.name), {"metadata": {"labels": {VERSION_LABEL: None}}})

        self._try(clear)

    def ask(self, work: Callable[[Api], Awaitable[T]]) -> T:
        """Raises ApiError too."""

        async def connected(credentials: Credentials) -> T:
            async with aclosing(HttpApi(credentials)) as api:
                return await work(api)

        if self._kubeconfig is None:
            raise UserError("there is no kubeconfig for the API server")
        with self._on_host():
            credentials = load_credentials(self._kubeconfig)
        return asyncio.run(connected(credentials))

    def _try(self, work: Callable[[Api], Awaitable[T]]) -> T:
        try:
            return self.ask(work)
        except ApiError as error:
            raise UserError(str(error)) from None

    async def _read(self, api: Api) -> SeenNode:
        nodes, _ = await api.fetch(wire.node_named(self.name), None)
        if not nodes:
            raise UserError(f"there is no Node {self.name}")
        return nodes[0]
