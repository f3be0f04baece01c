"""Usage and annotations from the runtime, for one resize."""

import asyncio
from collections.abc import Sequence

from criproxy.cri.client import LookupFailed, RuntimeClient
from criproxy.cri.v1 import cri_pb2 as cri
from criproxy.features.resize.verdicts import Broken
from criproxy.relay.call import Code

CPU_SAMPLE_SECONDS = 0.2

_Stats = Sequence[cri.ContainerStats | cri.LinuxPodSandboxStats]


class Lookups:
    def __init__(
        self, runtime: RuntimeClient, sandbox_id: str, container_id: str | None, timeout_seconds: float
    ) -> None:
        """Without a container, usage is the whole pod's."""
        self._runtime = runtime
        self._sandbox_id = sandbox_id
        self._container_id = container_id
        self._timeout_seconds = timeout_seconds
        self._stats: _Stats | None = None

    async def fetch(self, name: str) -> object:
        try:
            async with asyncio.timeout(self._timeout_seconds):
                if name == "pod.annotations":
                    return dict((await self._runtime.sandbox_status(self._sandbox_id)).annotations)
                if self._stats is None:
                    self._stats = await self._read_stats()
                return _memory(self._stats) if name == "usage.memory" else await self._cpu(self._stats)
        except LookupFailed as error:
            raise Broken(f"the runtime answered {error}") from None
        except TimeoutError:
            raise Broken("the runtime timed out") from None

    async def _read_stats(self) -> _Stats:
        call, seconds = self._runtime.call, self._timeout_seconds
        if self._container_id is not None:
            request = cri.IdRequest(id=self._container_id)
            one = await call("ContainerStats", request, cri.ContainerStatsResponse, timeout_seconds=seconds)
            return [one.stats]
        try:
            request = cri.IdRequest(id=self._sandbox_id)
            pod = await call("PodSandboxStats", request, cri.PodSandboxStatsResponse, timeout_seconds=seconds)
            if _memory([pod.stats.linux]) is not None:
                return [pod.stats.linux]
        except LookupFailed as error:
            if error.code not in (Code.UNIMPLEMENTED, Code.UNKNOWN):
                raise
        # Older runtimes have no figures for a pod, but its containers' add up to nearly the same.
        only = cri.ListContainerStatsRequest(filter=cri.ContainerStatsFilter(pod_sandbox_id=self._sandbox_id))
        listed = await call(
            "ListContainerStats", only, cri.ListContainerStatsResponse, timeout_seconds=seconds
        )
        return listed.stats

    async def _cpu(self, stats: _Stats) -> float | None:
        rates = [each.cpu.usage_nano_cores.value for each in stats if each.cpu.HasField("usage_nano_cores")]
        if any(rates) or _counter(stats) is None:
            return sum(rates) / 1e9 if rates else None
        # A runtime may work its rate out from the request before, so that the first gets none, or zero.
        await asyncio.sleep(CPU_SAMPLE_SECONDS)
        first, second = _counter(stats), _counter(await self._read_stats())
        if first is None or second is None or second[0] <= first[0]:
            return 0.0 if rates else None
        return max(second[1] - first[1], 0) / (second[0] - first[0])


def _memory(stats: _Stats) -> float | None:
    known = [
        each.memory.working_set_bytes.value for each in stats if each.memory.HasField("working_set_bytes")
    ]
    return float(sum(known)) if known else None


def _counter(stats: _Stats) -> tuple[int, int] | None:
    """When it was read and the CPU time used until then, both in nanoseconds."""
    known = [each.cpu for each in stats if each.cpu.HasField("usage_core_nano_seconds")]
    if not known:
        return None
    return max(cpu.timestamp for cpu in known), sum(cpu.usage_core_nano_seconds.value for cpu in known)
