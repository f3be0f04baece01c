"""What the inventory publishes. Each comes once the inventory shows it, and before its call is answered."""

from dataclasses import dataclass
from functools import cached_property

from criproxy.core.subject import Subject
from criproxy.cri.v1 import cri_pb2 as cri
from criproxy.notices.bus import Notice


@dataclass(frozen=True)
class Item:
    """A sandbox or a container."""

    id: str
    #: A sandbox has its own.
    sandbox_id: str
    #: With the labels that the sandbox was created with.
    subject: Subject

    @cached_property
    def brief(self) -> Subject:
        """One for all the journal's entries."""
        return self.subject.brief()


class NodeChanged(Notice):
    """These are never logged, and a listener must copy what it keeps of a request."""

    level = None


class SandboxCreated(NodeChanged):
    name = "sandbox.created"

    sandbox: Item
    config: cri.PodSandboxConfig
    #: Its containers came with it, and have no calls of their own.
    is_restored: bool


class ContainerCreated(NodeChanged):
    name = "container.created"

    container: Item
    request: cri.CreateContainerRequest


class Changed(NodeChanged):
    """The ID may be one that the inventory doesn't know."""

    id: str


class Started(Changed):
    name = "started"


class Stopped(Changed):
    name = "stopped"


class Removed(Changed):
    """A sandbox's containers go with it."""

    name = "removed"


class PodChanged(NodeChanged):
    """The API server shows a pod for the first time, differently, or no longer."""

    name = "pod.changed"

    uid: str
    #: It wasn't shown before, or the listener has come late.
    is_new: bool = False
    #: It comes from a list, so it may have been like this for some time.
    is_listed: bool = False
    #: It is neither new nor deleted, and its facts are the same.
    is_status_only: bool = False
