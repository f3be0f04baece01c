"""Reads whom a call is about from its request, without I/O."""

from google.protobuf.message import Message

from criproxy.core.subject import NOBODY, Pod, Subject
from criproxy.cri.client import M, decode
from criproxy.cri.images import is_image_id, spellings
from criproxy.cri.methods import CONTAINER_ID_METHODS, SANDBOX_ID_METHODS
from criproxy.cri.v1 import cri_pb2 as cri
from criproxy.relay.call import Call

_ID_METHODS = SANDBOX_ID_METHODS | CONTAINER_ID_METHODS
_MAX_ID_LENGTH = 256
_NAMING: dict[str, type[Message]] = {
    "CreateContainer": cri.CreateContainerRequest,
    "PullImage": cri.PullImageRequest,
    "ImageStatus": cri.ImageStatusRequest,
    "RemoveImage": cri.ImageStatusRequest,
}
#: The methods whose requests may name a pod, a container or an image.
ABOUT_SOMEONE = _ID_METHODS | {"RunPodSandbox", "RestorePod", *_NAMING}

# The kubelet adds these to a sandbox. They aren't among the pod's labels.
_KUBELET_LABELS = frozenset(
    {"io.kubernetes.pod.name", "io.kubernetes.pod.namespace", "io.kubernetes.pod.uid"}
)
_SOURCE_ANNOTATION = "kubernetes.io/config.source"


def pod_of(
    sandbox: cri.PodSandboxConfig | cri.PodSandboxStatus | cri.PodSandbox | cri.PodSandboxAttributes,
    *,
    labels: bool = True,
) -> Pod | None:
    """A pod can have any number of labels, so leave them out unless a policy is to be matched."""
    if not sandbox.metadata.name:
        return None
    return Pod(
        sandbox.metadata.namespace,
        sandbox.metadata.name,
        sandbox.metadata.uid,
        {key: value for key, value in sandbox.labels.items() if key not in _KUBELET_LABELS} if labels else {},
        static=sandbox.annotations.get(_SOURCE_ANNOTATION, "api") != "api",
    )


def images_of(*specs: cri.ImageSpec) -> tuple[str, ...]:
    """An ID comes last: the kubelet creates containers by ID, but people know the name."""
    names = [spec.user_specified_image for spec in specs] + [spec.image for spec in specs]
    return tuple(sorted(spellings(*names), key=is_image_id))


def read(call: Call, kind: type[M]) -> M | None:
    """The request, decoded once for all who ask, so none may change it. None if it is malformed."""
    if kind not in call.decoded:
        if kind is cri.PullImageRequest:  # thousands may wait, and each would keep its pod's labels twice
            return decode(kind, call.request)
        call.decoded[kind] = decode(kind, call.request)
    request: M | None = call.decoded[kind]
    return request


def id_in(call: Call) -> str | None:
    """The sandbox or container that the call names, if it names one by ID alone."""
    if call.method.name not in _ID_METHODS:
        return None
    request = read(call, cri.IdRequest)
    return None if request is None else request.id[:_MAX_ID_LENGTH] or None


def sandbox_in(call: Call) -> cri.PodSandboxConfig | None:
    """The sandbox that the call makes, if it makes one."""
    if call.method.name == "RunPodSandbox" and (run := read(call, cri.RunPodSandboxRequest)):
        return run.config
    if call.method.name == "RestorePod" and (restore := read(call, cri.RestorePodRequest)):
        # The field's number is from the proposal. Another message in its place would have no UID.
        return restore.config if restore.config.metadata.uid else None
    return None


def subject_in(call: Call, *, labels: bool = True) -> Subject:
    """What the request itself says."""
    if config := sandbox_in(call):
        return Subject(pod_of(config, labels=labels))
    if (kind := _NAMING.get(call.method.name)) is None:
        return NOBODY
    match request := read(call, kind):
        case cri.CreateContainerRequest():
            name, image = request.config.metadata.name, request.config.image
            return Subject(pod_of(request.sandbox_config, labels=labels), name or None, images_of(image))
        case cri.PullImageRequest():
            return Subject(pod_of(request.sandbox_config, labels=labels), images=images_of(request.image))
        case cri.ImageStatusRequest():
            return Subject(images=images_of(request.image))
    return NOBODY
