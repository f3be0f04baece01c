"""Whom a call, a notice or a policy is about."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Pod:
    namespace: str
    name: str
    uid: str
    labels: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)
    #: Defined by a file on the node. The API server knows only its mirror, under another UID.
    static: bool = field(default=False, compare=False)

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


@dataclass(frozen=True, slots=True)
class Subject:
    """None stands for a part that is unknown or doesn't apply."""

    pod: Pod | None = None
    container: str | None = None
    #: Every spelling of the image that is known, the pod's own first.
    images: tuple[str, ...] = ()

    @property
    def image(self) -> str | None:
        return self.images[0] if self.images else None


NOBODY = Subject()
