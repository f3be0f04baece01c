"""What the simulator keeps about a sandbox or a container."""

import time
from dataclasses import dataclass, field
from typing import TypeVar

from criproxy.cri.v1 import cri_pb2 as pb
from criproxy.relay.call import CallError, Code

_Record = TypeVar("_Record")


class Table(dict[str, _Record]):
    """Records by ID. As in containerd, a prefix that fits only one ID names it too."""

    def __init__(self, noun: str) -> None:
        self._noun = noun

    def find(self, prefix: str) -> _Record | None:
        if prefix in self or not prefix:
            return self.get(prefix)
        found = [record for full_id, record in self.items() if full_id.startswith(prefix)]
        return found[0] if len(found) == 1 else None

    def need(self, prefix: str) -> _Record:
        if (record := self.find(prefix)) is None:
            raise CallError(Code.NOT_FOUND, f'failed to find {self._noun} "{prefix}": not found')
        return record

    def select(self, prefix: str) -> list[_Record]:
        """For a filter, where no ID means every record."""
        if not prefix:
            return list(self.values())
        return [] if (record := self.find(prefix)) is None else [record]


@dataclass(slots=True)
class Usage:
    cpu_cores: float = 0.01
    memory_bytes: int = 8 * 2**20
    _cpu_ns: int = 0
    _counted_until_ns: int = field(default_factory=time.time_ns)

    def cpu(self) -> pb.CpuUsage:
        """Brings the counter up to date, so call it before `cpu_cores` changes."""
        now = time.time_ns()
        self._cpu_ns += round(max(now - self._counted_until_ns, 0) * self.cpu_cores)
        self._counted_until_ns = now
        return pb.CpuUsage(
            timestamp=now,
            usage_core_nano_seconds=pb.UInt64Value(value=self._cpu_ns),
            usage_nano_cores=pb.UInt64Value(value=round(self.cpu_cores * 1e9)),
        )


@dataclass(eq=False, slots=True)
class Sandbox:
    status: pb.PodSandboxStatus
    cgroup_parent: str
    containers: list["Container"] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class Container:
    status: pb.ContainerStatus
    sandbox: Sandbox
    #: Lists give the image as it was asked for, and statuses give its tag.
    image: pb.ImageSpec
    first_size: pb.LinuxContainerResources
    usage: Usage = field(default_factory=Usage)
    #: How many seconds after its start it exits, and with what code.
    fate: tuple[float, int] | None = None

    @property
    def is_running(self) -> bool:
        return self.status.state == pb.CONTAINER_RUNNING
