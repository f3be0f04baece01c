"""What CRI-O can do."""

import json
from contextlib import suppress
from pathlib import PurePosixPath

from criproxy.core.cgroups import relative_path
from criproxy.core.state import StateFolder
from criproxy.cri.client import LookupFailed, RuntimeClient
from criproxy.cri.v1 import cri_pb2 as cri
from criproxy.notices.bus import Notices
from criproxy.relay.call import Metadata
from criproxy.runtimes.base import Observer, Runtime
from criproxy.runtimes.crio.downloads import Downloads, FolderObserver


class CrioRuntime(Runtime):
    searches_registries = True
    #: It does whenever it restarts.
    forgets_resizes = True

    def __init__(self, client: RuntimeClient, state: StateFolder, notices: Notices) -> None:
        super().__init__(client, state, notices)
        self._downloads = Downloads(client)

    @property
    def loses_events(self) -> bool:
        """It drops those that it has no room for, and never tells that a sandbox was deleted."""
        return True

    async def cgroup_of(self, container_id: str) -> PurePosixPath | None:
        request = cri.ContainerStatusRequest(container_id=container_id, verbose=True)
        with suppress(LookupFailed, LookupError, TypeError, ValueError, AttributeError):
            info = (await self._client.call("ContainerStatus", request, cri.ContainerStatusResponse)).info
            return relative_path(json.loads(info["info"])["runtimeSpec"]["linux"]["cgroupsPath"])
        return None

    def observe(self, image: str, headers: Metadata, *, layers_only: bool = False) -> Observer:
        return FolderObserver(self._downloads)
