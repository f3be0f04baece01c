"""What containerd can do."""

from collections.abc import Callable

from criproxy.core.state import StateFolder
from criproxy.cri.client import RuntimeClient
from criproxy.notices.bus import Notices
from criproxy.relay.call import Code, Metadata
from criproxy.runtimes.base import Kept, Observer, Runtime, Slots, TaskEvent
from criproxy.runtimes.containerd import tasks
from criproxy.runtimes.containerd.api import LEASE_HEADER, Containerd
from criproxy.runtimes.containerd.disk import ContainerdDisk
from criproxy.runtimes.containerd.leases import Leases
from criproxy.runtimes.containerd.tracker import Tracker


class ContainerdRuntime(Runtime):
    pull_headers = ("containerd-",)
    pull_annotations = ("io.containerd.cri.runtime-handler",)

    def __init__(self, client: RuntimeClient, state: StateFolder, notices: Notices) -> None:
        super().__init__(client, state, notices)
        self._api = Containerd(client)
        self.disk = ContainerdDisk(client, self._api)
        self._leases = Leases(self._api, self.disk, state, notices)

    @property
    def loses_events(self) -> bool:
        """1.7 gives each event to just one of its subscribers, and even to one that has left."""
        return self.version.startswith("1.7.")

    async def follow_tasks(self, hear: Callable[[TaskEvent], None]) -> None:
        await tasks.follow(self._client, hear)

    @property
    def slots(self) -> Slots:
        """Its default. No call tells the setting."""
        return Slots(3, are_shared=not self.version.startswith(("1.", "2.0.")))

    @property
    def resumes_pulls(self) -> bool:
        return not self._client.has_image_service

    def observe(self, image: str, headers: Metadata) -> Observer:
        if any(name == LEASE_HEADER for name, _ in headers):  # a call can have only one lease
            return Observer()
        return Tracker(self._api, self._leases, image, is_relayed=self._client.has_image_service)

    async def tidy(self) -> None:
        await self._leases.sweep()

    @property
    def kept_pulls(self) -> Kept:
        return self._leases.kept

    def give_up_kept_pulls(self) -> None:
        self._leases.give_up_kept()

    @property
    def pull_problem(self) -> str | None:
        problem = self._leases.problem
        return f"leases fail: {problem}" if problem and problem.code is not Code.UNIMPLEMENTED else None
