"""What the API server says about this node's pods, for features that must work without it too."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from criproxy.core.subject import Pod


@dataclass(frozen=True, slots=True)
class PodFacts:
    labels: Mapping[str, str] = field(default_factory=dict)
    priority: int = 0
    #: Of the init containers and then the others, as written in the pod, each once.
    images: tuple[str, ...] = ()


class PodWatch:
    """Knows nothing. The API-server link replaces it when there is one. No method waits or does I/O."""

    def facts(self, pod: Pod) -> PodFacts | None:
        return None

    def is_deleted(self, pod: Pod) -> bool:
        """True only on positive evidence: never for a static pod, or one that the watch hasn't seen."""
        return False

    def on_change(self, listener: Callable[[str], None]) -> None:
        """Call `listener(uid)` on the event loop when a pod appears, is deleted or its facts change."""

    def refreshed(self, pod: Pod) -> Pod:
        """The pod with today's labels. Those in CRI date from the sandbox's creation."""
        facts = self.facts(pod)
        return pod if facts is None else replace(pod, labels=facts.labels)
