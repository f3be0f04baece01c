"""What a feature is to the daemon, and what the daemon gives it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ParamSpec

from criproxy.core.cluster import Cluster
from criproxy.core.pods import PodWatch
from criproxy.core.settings import Settings
from criproxy.core.state import StateFolder
from criproxy.cri.client import RuntimeClient
from criproxy.cri.directory import Directory
from criproxy.notices.bus import Notices
from criproxy.policy.load import PolicySet
from criproxy.relay.call import Forward, Interceptor
from criproxy.runtimes.detect import Runtimes

P = ParamSpec("P")


@dataclass(frozen=True, kw_only=True)
class Context:
    settings: Settings
    notices: Notices
    state: StateFolder
    runtime: RuntimeClient
    runtimes: Runtimes
    directory: Directory
    pods: PodWatch
    cluster: Cluster = field(default_factory=Cluster)
    #: Call this when the answer of `wants` changes. The daemon does so after each `configure`.
    rewire: Callable[[], None]
    #: Sends a unary call through the whole chain, as if the kubelet had made it.
    dispatch: Forward


@dataclass(frozen=True)
class Report:
    """A feature's part of `criproxy status`."""

    #: camelCase keys and JSON values. They are part of the admin API.
    facts: Mapping[str, object] = field(default_factory=dict)
    #: What an operator should act on, a sentence each.
    #: Each is `the problem; its cure`, which `doctor` shows apart.
    warnings: Sequence[str] = ()
    #: The feature's line, for a person: `2 running, 1 waiting`.
    summary: str = ""


class Feature(Interceptor):
    """An interceptor with a life cycle. Everything is called on the event loop."""

    def check(self) -> list[str]:
        """For `serve --check`: what would keep it from working."""
        return []

    def configure(self, policies: PolicySet) -> None:
        """Called before the first call is served, and after each reload."""

    async def run(self) -> None:
        """Background work. It is started again after a bug, and cancelled after the drain."""

    def begin_shutdown(self) -> None:
        """The daemon is about to cancel streams and pulls, and to drain the other calls."""

    def report(self) -> Report:
        return Report()


def guarded(notices: Notices, feature: str, callback: Callable[P, object]) -> Callable[P, object]:
    """For a timer's or a future's callback, whose bug the event loop would tell nobody of."""
    return notices.guard(feature, "a callback")(callback)
