"""The kubelet's own limits, which background work keeps to."""

import asyncio
import math
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from criproxy.core.endpoints import socket_path
from criproxy.core.errors import UserError
from criproxy.features.pulls.scheduling.scheduler import Scheduler
from criproxy.policy.units import parse_quantity

if TYPE_CHECKING:
    from criproxy.node.kubelet import Kubelet

FRESH_SECONDS = 5.0
#: We stay this share of the disk clear of each threshold.
MARGIN_SHARE = 0.02
#: The images may share their file system with the kubelet's files.
_DISKS = ("imagefs", "nodefs", "containerfs")


class Thresholds(NamedTuple):
    """With less free than any of these, such as `15%` or `10Gi`, the kubelet acts."""

    amounts: tuple[str, ...] = ()

    def reserve(self, total: int) -> int:
        found = [0.0]
        for text in self.amounts:
            with suppress(ValueError):
                found.append(float(text[:-1]) / 100 * total if text.endswith("%") else parse_quantity(text))
        return int(max(found) + MARGIN_SHARE * total)


class Limits(NamedTuple):
    parallel_pulls: int | None
    #: Where it evicts pods, for bytes and for inodes; and where it does that or collects images.
    eviction: Thresholds
    inodes: Thresholds
    collection: Thresholds
    #: Its pulls don't pass through us. Taking back an image could then take it from a pod.
    goes_past: bool


class KubeletLimits:
    def __init__(self, scheduler: Scheduler, listen: Path) -> None:
        self._scheduler = scheduler
        self._listen = listen
        self._limits: Limits | None = None
        self._read_at = -math.inf

    async def read(self, fresh_seconds: float = FRESH_SECONDS) -> Limits:
        """The scheduler learns of them too."""
        if self._limits is None or time.monotonic() > self._read_at + fresh_seconds:
            self._read_at = time.monotonic()
            self._limits = await asyncio.to_thread(_read, self._listen)
            self._scheduler.kubelet_limit = self._limits.parallel_pulls
        return self._limits


def _read(listen: Path) -> Limits:
    """Its libraries are loaded when they are first needed. With no kubelet, the disk has the usual limits."""
    from criproxy.node.kubelet import Kubelet
    from criproxy.node.running import running_kubelet

    running = running_kubelet()
    kubelet = running or Kubelet(None)
    eviction = _signals(kubelet, "available")
    share = 100 - kubelet["imageGCHighThresholdPercent"].value
    parallel = 1 if kubelet["serializeImagePulls"].value else kubelet["maxParallelImagePulls"].value
    return Limits(
        parallel if running and parallel else None,
        Thresholds(eviction),
        Thresholds(_signals(kubelet, "inodesFree")),
        Thresholds((*eviction, f"{share}%") if share else eviction),
        running is not None and _pulls_elsewhere(running, listen),
    )


def _pulls_elsewhere(kubelet: "Kubelet", listen: Path) -> bool:
    """Only if that is known: a kubelet in a container may have another path for our socket."""
    if kubelet.knows(kubelet.image_endpoint.name, "imageServiceEndpoint"):
        with suppress(OSError, UserError):
            return not socket_path(kubelet.image_endpoint.value).samefile(listen)
    return False


def _signals(kubelet: "Kubelet", measure: str) -> tuple[str, ...]:
    """To the kubelet, 0% and 100% turn a threshold off."""
    found = (
        str(kubelet[name].value.get(f"{disk}.{measure}", "0%"))
        for name in ("evictionHard", "evictionSoft")
        for disk in _DISKS
    )
    return tuple(each for each in found if each not in ("0%", "100%"))
