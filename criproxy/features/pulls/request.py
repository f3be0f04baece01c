"""What a PullImage call asks for, and which other calls ask for the very same."""

import math
import time
from collections.abc import Hashable
from dataclasses import dataclass, field

from criproxy.core.subject import Subject
from criproxy.cri.client import decode
from criproxy.cri.images import is_short, registry_of, repository_of
from criproxy.cri.subjects import images_of, pod_of
from criproxy.cri.v1 import cri_pb2 as cri
from criproxy.features.pulls.credentials import secrets_in, stated_expiry
from criproxy.relay.call import Call, Metadata
from criproxy.runtimes.base import Runtime
from criproxy.runtimes.detect import PULL_ANNOTATIONS, PULL_HEADERS

#: Of a short name that the runtime may find anywhere. No host can be called this.
UNKNOWN_REGISTRY = "(unknown)"
_MAX_HOST_LENGTH = 261
#: How long credentials that state no expiry are taken to last.
TRUSTED_SECONDS = 180.0
#: The registry's clock may be ahead of the node's.
SKEW_SECONDS = 30.0


@dataclass(frozen=True, slots=True)
class PullRequest:
    image: str
    handler: str
    registry: str
    #: Without the pod's labels.
    subject: Subject
    #: Those that matter to the runtime.
    headers: Metadata = field(repr=False)
    #: Tells credentials apart, within this process.
    account: int = field(repr=False)
    #: Equal for calls that may share a pull. It holds credentials: never show or store it.
    identity: Hashable = field(repr=False)
    #: What to conceal in the runtime's error.
    secrets: tuple[str, ...] = field(default=(), repr=False)
    #: As it arrived, so with credentials and with all the text that its pod controls.
    body: bytes = field(default=b"", repr=False)
    has_credentials: bool = False
    expires_unix: float | None = None

    @property
    def pausable_seconds(self) -> float:
        """Half of a stated life is left to the pull itself, since each of its layers may have to log in."""
        if self.expires_unix is not None:
            return (self.expires_unix - time.time() - SKEW_SECONDS) / 2
        return TRUSTED_SECONDS if self.has_credentials else math.inf

    @property
    def is_by_digest(self) -> bool:
        return "@" in self.image

    @property
    def name(self) -> str:
        """With no tag, digest or path: a runtime may complete a short name in its own way."""
        return repository_of(self.image).rpartition("/")[2]


def read_request(call: Call, runtime: Runtime) -> PullRequest | None:
    """None if the request can't be decoded."""
    if (request := decode(cri.PullImageRequest, call.request)) is None:
        return None
    spec, sandbox = request.image, request.sandbox_config
    headers = tuple(each for each in call.metadata if each[0].startswith((*PULL_HEADERS, "authorization")))
    auth = request.auth.SerializeToString(deterministic=True)
    # A successful pull entitles its credentials to the image for good. The namespace may pick a
    # signature policy, and the handler a snapshotter.
    identity = (
        spec.image,
        auth,
        sandbox.metadata.namespace,
        spec.runtime_handler,
        *((sandbox.annotations.get(name), spec.annotations.get(name)) for name in PULL_ANNOTATIONS),
        headers,
    )
    is_searched = runtime.searches_registries and is_short(spec.image)
    return PullRequest(
        image=spec.image,
        handler=spec.runtime_handler,
        registry=UNKNOWN_REGISTRY if is_searched else registry_of(spec.image)[:_MAX_HOST_LENGTH].lower(),
        subject=Subject(pod_of(sandbox, labels=False), images=runtime.names(images_of(spec))),
        headers=headers,
        account=hash(auth),
        identity=identity,
        secrets=secrets_in(request.auth),
        body=call.request,
        has_credentials=bool(auth) or any(name.startswith("authorization") for name, _ in headers),
        expires_unix=stated_expiry(request.auth),
    )
