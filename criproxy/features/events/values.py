"""What the parts of this feature hand each other."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from criproxy.core.subject import NOBODY, Pod, Subject
from criproxy.core.text import safe
from criproxy.cri.images import is_image_id
from criproxy.cri.v1 import cri_pb2 as cri
from criproxy.features.events.notices import Origin

MAX_NAME = 256


class Stage(enum.IntEnum):
    """The steps of a sandbox or container in their order, numbered as the CRI numbers its events."""

    NOTHING = -1
    CREATED = 0
    STARTED = 1
    STOPPED = 2
    DELETED = 3


STEPS = {int(stage): stage for stage in Stage if stage is not Stage.NOTHING}


@dataclass(frozen=True, slots=True)
class Change:
    """One step of one sandbox or container. `subject` and `reason` are safe to keep and show."""

    id: str
    stage: Stage
    is_sandbox: bool
    subject: Subject = NOBODY
    exit_code: int | None = None
    reason: str = ""
    #: 0 if it is unknown.
    finished_ns: int = 0
    attempt: int | None = None
    sandbox_id: str = ""
    #: For a container that was removed before its end could be read: its status, pieced together.
    last_status: cri.ContainerStatus | None = field(default=None, repr=False, compare=False)

    @property
    def type(self) -> str:
        return type_name(self.is_sandbox, self.stage)


@dataclass(frozen=True, slots=True)
class Event:
    body: bytes = field(repr=False)
    origin: Origin
    #: None if the runtime sent something that we don't understand.
    change: Change | None
    #: Earlier steps that the runtime has left out, or will send late.
    skipped: Sequence[Change] = ()
    #: The runtime sent it as it happened, and not from its backlog.
    is_live: bool = False
    #: The rest of the message, after `body`. A pod's events of one moment share it.
    tail: bytes = field(default=b"", repr=False)


class Listing(NamedTuple):
    sandboxes: Sequence[cri.PodSandbox]
    containers: Sequence[cri.Container]


@dataclass(frozen=True, slots=True)
class Snapshot:
    """One pod's statuses. None is for what the runtime no longer has."""

    sandbox_id: str
    sandbox: cri.PodSandboxStatus | None
    #: A container that wasn't asked about is left out.
    containers: Mapping[str, cri.ContainerStatus | None]


@cache
def type_name(is_sandbox: bool, stage: Stage) -> str:
    return f"{'sandbox' if is_sandbox else 'container'}.{stage.name.lower()}"


def pod_named(metadata: cri.PodSandboxMetadata) -> Pod | None:
    return _pod(metadata.namespace, metadata.name, metadata.uid) if metadata.name else None


def container_named(
    pod: Pod | None, container: cri.Container | cri.ContainerStatus | cri.ContainerConfig
) -> Subject:
    image = container.image.user_specified_image or container.image.image
    if isinstance(container, cri.Container) and not container.image.user_specified_image and "@" in image:
        image = container.image_id or image  # a list may give a digest where the status has the tag
    return _subject(pod, container.metadata.name, image)


def has_image_name(subject: Subject) -> bool:
    return subject.image is not None and not is_image_id(subject.image)


def names_only(subject: Subject) -> Subject:
    """Without labels, and with text that is safe and short enough to keep."""
    pod = subject.pod and _pod(subject.pod.namespace, subject.pod.name, subject.pod.uid)
    return _subject(pod, subject.container, subject.image)


def _pod(*names: str) -> Pod:
    namespace, name, uid = (safe(text, MAX_NAME) for text in names)
    return Pod(namespace, name, uid)


def _subject(pod: Pod | None, container: str | None, image: str | None) -> Subject:
    return Subject(
        pod, safe(container, MAX_NAME) if container else None, (safe(image, MAX_NAME),) if image else ()
    )
