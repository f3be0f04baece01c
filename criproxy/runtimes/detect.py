"""Which runtime is behind the socket."""

from criproxy.cri.client import LookupFailed, RuntimeClient
from criproxy.relay.call import Code
from criproxy.runtimes.base import Runtime
from criproxy.runtimes.containerd.runtime import ContainerdRuntime

#: By the name that each gives for itself.
RUNTIMES: dict[str, type[Runtime]] = {
    "containerd": ContainerdRuntime,
}


class Runtimes:
    def __init__(self, client: RuntimeClient) -> None:
        self._client = client
        self._known = {name: kind(client) for name, kind in RUNTIMES.items()}
        self._generic = Runtime(client)

    async def identify(self) -> Runtime:
        """Asks each time, since a runtime may be upgraded. Raises LookupFailed while it is away."""
        try:
            version = await self._client.version()
        except LookupFailed as error:
            if error.code in (Code.UNAVAILABLE, Code.CANCELLED, Code.DEADLINE_EXCEEDED):
                raise
            return self._generic
        runtime = self._known.get(version.runtime_name, self._generic)
        runtime.version = version.runtime_version.removeprefix("v")
        return runtime
