"""What the policies know about one resize. Usage and annotations are fetched on demand, and once."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from criproxy.core.subject import Pod
from criproxy.features.resize.cel.variables import SIZE_FIELDS
from criproxy.features.resize.verdicts import Broken, Resize

if TYPE_CHECKING:
    from criproxy.features.resize.cel.program import Bindings

ON_DEMAND = ("pod.annotations", "usage.memory", "usage.cpu")

#: Takes one of ON_DEMAND. Returns None if there is no such value, and raises Broken if it can't tell.
Fetch = Callable[[str], Awaitable[Any]]


class Inputs:
    def __init__(self, resize: Resize, fetch: Fetch, why_no_old_size: str = "") -> None:
        self.resize = resize
        self._fetch = fetch
        self._why_no_old_size = why_no_old_size
        self._fetching: dict[str, asyncio.Future[Any]] = {}
        self._bindings: Bindings | None = None
        self._troubles: dict[str, str] = {}
        pod, subject = resize.subject.pod or Pod("", "", ""), resize.subject
        self.values: dict[str, Any] = {
            "pod.name": pod.name,
            "pod.namespace": pod.namespace,
            "pod.uid": pod.uid,
            "pod.labels": dict(pod.labels),
            "container.name": subject.container or "",
            "container.image": subject.image or "",
        }
        for name, size in (("old", resize.old), ("new", resize.new)):
            self.values |= {f"{name}.{SIZE_FIELDS[field]}": value for field, value in size.known().items()}

    @property
    def bindings(self) -> "Bindings":
        if self._bindings is None:
            from criproxy.features.resize.cel.program import Bindings

            self._bindings = Bindings(self.values)
        return self._bindings

    def is_pending(self, name: str) -> bool:
        """Whether `obtain` may still turn up a value."""
        return name in ON_DEMAND and name not in self.values and name not in self._troubles

    async def obtain(self, name: str) -> None:
        """Afterwards it is in `values`, or `why_unknown` has the reason."""
        if not self.is_pending(name):
            return
        if name not in self._fetching:
            self._fetching[name] = asyncio.ensure_future(self._fetch_one(name))
        # One policy's time-out must not end a look-up that a more patient one will want.
        await asyncio.shield(self._fetching[name])

    def why_unknown(self, name: str) -> str:
        cause = self._troubles.get(name, "") if name in ON_DEMAND else self._why_no_old_size
        return f"{name} is unknown" + (f", because {cause}" if cause else "")

    def close(self) -> None:
        for fetching in self._fetching.values():
            fetching.cancel()

    async def _fetch_one(self, name: str) -> None:
        try:
            value = await self._fetch(name)
        except Broken as error:
            self._troubles[name] = str(error)
            return
        if value is None:
            self._troubles[name] = "the runtime reports none"
        else:
            self.values[name], self._bindings = value, None
