"""What a PullImage call asks for, and which other calls ask for the very same."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from criproxy.core.subject import Subject
from criproxy.cri.client import decode
from criproxy.cri.images import registry_of
from criproxy.cri.subjects import images_of, pod_of
from criproxy.cri.v1 import cri_pb2 as cri
from criproxy.features.pulls.credentials import secrets_in
from criproxy.relay.call import Call
from criproxy.runtimes.containerd.api import LEASE_HEADER

_HANDLER_ANNOTATION = "io.containerd.cri.runtime-handler"
_MAX_HOST_LENGTH = 261


@dataclass(frozen=True, slots=True)
class PullRequest:
    image: str
    handler: str
    registry: str
    subject: Subject
    #: The caller names a lease of its own, so we mustn't.
    leased: bool
    #: Equal for calls that may share a pull. It holds credentials: never show, hash or store it.
    identity: Hashable = field(repr=False)
    #: What to conceal in the runtime's error.
    secrets: tuple[str, ...] = field(default=(), repr=False)


def read_request(call: Call) -> PullRequest | None:
    """None if the request can't be decoded."""
    if (request := decode(cri.PullImageRequest, call.request)) is None:
        return None
    spec, sandbox = request.image, request.sandbox_config
    headers = tuple(
        (name, value) for name, value in call.metadata if name.startswith(("containerd-", "authorization"))
    )
    # A successful pull entitles its credentials to the image for good. The namespace picks CRI-O's
    # signature policy, and the handler picks containerd's snapshotter.
    identity = (
        spec.image,
        request.auth.SerializeToString(deterministic=True),
        sandbox.metadata.namespace,
        spec.runtime_handler,
        sandbox.annotations.get(_HANDLER_ANNOTATION),
        spec.annotations.get(_HANDLER_ANNOTATION),
        headers,
    )
    return PullRequest(
        image=spec.image,
        handler=spec.runtime_handler,
        registry=registry_of(spec.image)[:_MAX_HOST_LENGTH].lower(),
        subject=Subject(pod_of(sandbox), images=images_of(spec)),
        leased=any(name == LEASE_HEADER for name, _ in headers),
        identity=identity,
        secrets=secrets_in(request.auth),
    )
