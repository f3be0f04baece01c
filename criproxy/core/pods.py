"""What the API server says about this node's pods, for features that must work without it too."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from criproxy.core.subject import Pod


@dataclass(frozen=True, slots=True)
class PodFacts:
    labels: Mapping[str, str] = field(default_factory=dict)
    priority: int = 0
    #: Of its volumes, its init containers and then the others, as written in the pod, each once.
    images: tuple[str, ...] = ()
    #: Empty if the pod's status doesn't say.
    qos_class: str = ""


class Resources(NamedTuple):
    """In cores and bytes. What is not set is 0."""

    cpu_request: float = 0.0
    cpu_limit: float = 0.0
    memory_request: float = 0.0
    memory_limit: float = 0.0


class ContainerSpec(NamedTuple):
    name: str
    image: str
    resources: Resources = Resources()
    role: Literal["init", "sidecar", "app"] = "app"
    #: Of `cpu` and `memory`, those that are resized by a restart.
    restarts_for: tuple[str, ...] = ()


class PodSpec(NamedTuple):
    #: The init containers and then the others.
    containers: tuple[ContainerSpec, ...] = ()
    #: Those of the pod as a whole.
    resources: Resources = Resources()


class PodProgress(NamedTuple):
    """How far a pod has come. Times are the API's stamps, in Unix seconds and cut to whole ones."""

    pod: Pod
    #: None for a static pod, which is never bound.
    bound_at: float | None = None
    #: None while it isn't Ready.
    ready_at: float | None = None
    has_containers: bool = False
    #: It has succeeded or failed for good.
    has_ended: bool = False
    #: It comes from a list, so it may have been like this for some time.
    is_listed: bool = False


class PodNeeds(NamedTuple):
    """What the kubelet will use to pull for a pod that has yet to start."""

    pod: Pod
    #: In the order in which it pulls them, without those that it must never pull.
    images: tuple[str, ...]
    pull_secrets: tuple[str, ...] = ()
    runtime_class: str = ""
    #: Only those that change what a pull does.
    annotations: Mapping[str, str] = {}


class PodWatch:
    """Knows nothing. The API-server link replaces it when there is one. No method waits or does I/O."""

    def facts(self, pod: Pod) -> PodFacts | None:
        return None

    def spec(self, pod: Pod) -> PodSpec | None:
        """The last one seen, however long ago."""
        return None

    def specs_in_force(self, pod: Pod) -> list[PodSpec] | None:
        """Those that the kubelet may be applying, the newest first. None if the pod isn't being watched."""
        return None

    def progress(self, uid: str) -> PodProgress | None:
        return None

    def needs(self, uid: str) -> PodNeeds | None:
        """None once it has started, or is being deleted."""
        return None

    def node_labels(self) -> Mapping[str, str] | None:
        """None until they are known."""
        return None

    def is_deleted(self, pod: Pod) -> bool:
        """True only on positive evidence: never for a static pod, or one that the watch hasn't seen."""
        return False

    def on_change(self, listener: Callable[[str], object]) -> None:
        """Call `listener(uid)` on the event loop when a pod appears, is deleted or its facts change."""

    def on_any_change(self, observer: Callable[[str], object]) -> None:
        """Like `on_change`, and for changes of status too."""

    def refreshed(self, pod: Pod) -> Pod:
        """The pod with today's labels. Those in CRI date from the sandbox's creation."""
        facts = self.facts(pod)
        return pod if facts is None else replace(pod, labels=facts.labels)
