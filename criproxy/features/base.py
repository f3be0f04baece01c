"""What a feature is to the daemon, and what the daemon gives it."""

from collections.abc import Callable
from dataclasses import dataclass

from criproxy.core.objects import ObjectReader
from criproxy.core.report import Report
from criproxy.core.scope import Scope
from criproxy.core.settings import Settings
from criproxy.core.state import StateFolder
from criproxy.cri.client import RuntimeClient
from criproxy.inventory.inventory import Inventory
from criproxy.inventory.pods import PodTable
from criproxy.notices.bus import Notices
from criproxy.policy.load import PolicySet
from criproxy.relay.call import Forward, Interceptor
from criproxy.runtimes.detect import Runtimes


@dataclass(frozen=True, kw_only=True)
class Context:
    settings: Settings
    #: What a feature subscribes to here ends with its `scope`.
    notices: Notices
    state: StateFolder
    runtime: RuntimeClient
    runtimes: Runtimes
    inventory: Inventory
    cluster: ObjectReader
    #: Call this when the answer of `wants` changes. The daemon does so after each `configure`.
    rewire: Callable[[], None]
    #: Sends a unary call through the whole chain, as if the kubelet had made it.
    dispatch: Forward
    #: When the latest call of a method arrived, by `time.monotonic`. It keeps a feature out of that chain.
    last_arrival: Callable[[str], float]
    #: This build follows a bug, so the feature may have missed calls, or stored less than it knew.
    is_rebuilt: bool = False
    #: Those in force, for `after_bug`: a build that has ended is not configured again.
    policies: Callable[[], PolicySet] = PolicySet

    @property
    def scope(self) -> Scope:
        """Start tasks and timers here, unless they end with the call or the task that starts them."""
        return self.notices.scope

    @property
    def pods(self) -> PodTable:
        return self.inventory.pods


class Feature(Interceptor):
    """An interceptor with a life cycle. Everything is called on the event loop.

    It handles none of its own bugs: after one, it is thrown away and built anew.
    """

    def check(self) -> list[str]:
        """For `serve --check`: what would keep it from working."""
        return []

    def configure(self, policies: PolicySet) -> None:
        """Called before the first call is served, and after each reload."""

    async def run(self) -> None:
        """Background work. It is cancelled after a bug or the drain, and then has a second to clean up."""

    def begin_shutdown(self) -> None:
        """The daemon is about to cancel streams and pulls, and to drain the other calls."""

    def report(self) -> Report:
        """It must change nothing."""
        return Report()
