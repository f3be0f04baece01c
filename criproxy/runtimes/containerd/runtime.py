"""What containerd can do."""

from collections.abc import Callable

from criproxy.runtimes.base import Runtime, TaskEvent
from criproxy.runtimes.containerd import tasks


class ContainerdRuntime(Runtime):
    @property
    def loses_events(self) -> bool:
        """1.7 gives each event to just one of its subscribers, and even to one that has left."""
        return self.version.startswith("1.7.")

    async def follow_tasks(self, hear: Callable[[TaskEvent], None]) -> None:
        await tasks.follow(self._client, hear)
