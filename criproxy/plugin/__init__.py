"""Public: what a Python resize plugin implements. It imports only the standard library.

Subclass ResizePlugin, publish the class as an entry point in the group `criproxy.resize_plugins`, and name
that entry point in a ResizePolicy.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

__all__ = [
    "ENTRY_POINT_GROUP",
    "Accept",
    "Change",
    "Container",
    "Decline",
    "Node",
    "Outcome",
    "Pod",
    "Pressure",
    "Resize",
    "ResizePlugin",
    "Size",
    "Target",
    "Usage",
]

ENTRY_POINT_GROUP = "criproxy.resize_plugins"


@dataclass(frozen=True, kw_only=True)
class Size:
    """In cores and bytes. No limit is `math.inf`, and a value that is unknown is None."""

    cpu_request: float | None = None
    cpu_limit: float | None = None
    memory_limit: float | None = None


@dataclass(frozen=True, kw_only=True)
class Target(Size):
    """What the whole patch asks for. Every value is None if the call is judged alone."""

    memory_request: float | None = None


@dataclass(frozen=True, kw_only=True)
class Pressure:
    """The percentage of the last ten seconds in which some task waited. None if the kernel doesn't tell."""

    cpu: float | None = None
    memory: float | None = None
    io: float | None = None


@dataclass(frozen=True, kw_only=True)
class Node:
    #: None unless the API server has told.
    labels: Mapping[str, str] | None = None
    pressure: Pressure = Pressure()


@dataclass(frozen=True, kw_only=True)
class Usage:
    """In cores, and in bytes of working set. None unless the policy has `needs: [usage]`, or if unknown."""

    cpu: float | None = None
    memory: float | None = None


@dataclass(frozen=True, kw_only=True)
class Pod:
    name: str = ""
    namespace: str = ""
    uid: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)
    #: Empty unless the policy has `needs: [annotations]`. They may hold secrets.
    annotations: Mapping[str, str] = field(default_factory=dict, repr=False)
    #: Both are None unless the API server has told. The class is Guaranteed, Burstable or BestEffort.
    qos_class: str | None = None
    priority: int | None = None


@dataclass(frozen=True, kw_only=True)
class Container:
    name: str = ""
    image: str = ""


@dataclass(frozen=True, kw_only=True)
class Change:
    """What another call of the same patch will do."""

    container: Container | None = None
    old: Size = Size()
    new: Size = Size()


@dataclass(frozen=True, kw_only=True)
class Resize:
    """One call that the kubelet makes, or will make for this patch. Memory and CPU have a call each."""

    #: The name of the ResizePolicy that asks.
    policy: str = ""
    pod: Pod = field(default_factory=Pod)
    #: None when the whole pod is resized.
    container: Container | None = None
    old: Size = Size()
    new: Size = Size()
    usage: Usage = Usage()
    target: Target = Target()
    #: In seconds, since any container of the pod was resized. `math.inf` if none was, and None if unknown.
    since_last_resize: float | None = None
    node: Node = Node()
    #: The calls of this patch that the policy was asked about before this one. None has been made yet.
    pending: tuple[Change, ...] = ()


@dataclass(frozen=True)
class Accept:
    """This plugin has no objection. Later policies still may."""


@dataclass(frozen=True)
class Decline:
    #: The pod's status shows it.
    reason: str


@dataclass(frozen=True)
class Outcome:
    #: Declined is by any policy. Failed is an error of the runtime's, or a kubelet that stopped waiting.
    result: Literal["Applied", "Declined", "Failed"]
    #: The text of the decline or the error.
    message: str = ""


class ResizePlugin:
    """One instance serves one policy, in a process apart from the daemon's.

    Methods may block. Each call has its own thread, so calls for different containers can overlap.
    """

    def __init__(self, config: Mapping[str, Any]) -> None:
        """`config` is the policy's `plugin.config`."""
        self.config = config

    def judge(self, resize: Resize) -> Accept | Decline:
        """An exception, or any other result, is no decline: it leaves the verdict to `failurePolicy`."""
        raise NotImplementedError

    def learn(self, resize: Resize, outcome: Outcome) -> None:
        """Optional. Hears what became of a call that the kubelet really made. Nobody waits for it."""
