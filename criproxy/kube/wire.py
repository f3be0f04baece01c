"""The API server's JSON, read into plain values.

The decoders skip whatever isn't named here, so a pod's environment, arguments and annotations, secrets and
all, never become objects.
"""

from urllib.parse import quote

import msgspec
from msgspec import Struct, field

from criproxy.core.pods import PodFacts
from criproxy.kube.api import Collection
from criproxy.kube.configmap import SeenConfigMap
from criproxy.kube.pods import Condition, Images, SeenPod
from criproxy.notices.cluster import CONDITION_PREFIX
from criproxy.policy.files import Source

_IMAGE_TROUBLE = frozenset(
    {"ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName", "ImageInspectError"}
    | {"RegistryUnavailable", "SignatureValidationFailed"}
)
#: The kubelet gets this far only with the image in hand.
_LATER_TROUBLE = frozenset({"CreateContainerConfigError", "CreateContainerError", "RunContainerError"})


class _Annotations(Struct):
    static_uid: str = field(name="kubernetes.io/config.mirror", default="")


class _Metadata(Struct, rename="camel"):
    name: str
    namespace: str
    uid: str
    resource_version: str = ""
    deletion_timestamp: str | None = None
    labels: dict[str, str] = {}
    annotations: _Annotations = field(default_factory=_Annotations)


class _ContainerSpec(Struct):
    image: str = ""


class _Spec(Struct, rename="camel"):
    priority: int = 0
    init_containers: list[_ContainerSpec] = []
    containers: list[_ContainerSpec] = []


class _Waiting(Struct):
    reason: str = ""


class _State(Struct):
    waiting: _Waiting = field(default_factory=_Waiting)


class _Container(Struct):
    name: str
    image_id: str = field(name="imageID", default="")
    container_id: str = field(name="containerID", default="")
    state: _State = field(default_factory=_State)


class _Condition(Struct, rename="camel"):
    type: str
    status: str = ""
    reason: str = ""
    message: str = ""
    last_transition_time: str | None = None


class _Status(Struct, rename="camel"):
    conditions: list[_Condition] = []
    init_container_statuses: list[_Container] = []
    container_statuses: list[_Container] = []
    ephemeral_container_statuses: list[_Container] = []


class _Pod(Struct):
    metadata: _Metadata
    spec: _Spec = field(default_factory=_Spec)
    status: _Status = field(default_factory=_Status)


class _ConfigMap(Struct, rename="camel"):
    metadata: _Metadata
    data: dict[str, str] = {}
    binary_data: dict[str, bytes] = {}


def pods_of(node_name: str) -> Collection[SeenPod]:
    return Collection("/api/v1/pods", f"spec.nodeName={node_name}", read_pod)


def configmap_named(namespace: str, name: str) -> Collection[SeenConfigMap]:
    path = f"/api/v1/namespaces/{quote(namespace, safe='')}/configmaps"
    return Collection(path, f"metadata.name={name}", read_configmap)


def read_pod(data: bytes) -> SeenPod:
    pod = msgspec.json.decode(data, type=_Pod)
    metadata, spec = pod.metadata, pod.spec
    images = dict.fromkeys(container.image for container in spec.init_containers + spec.containers)
    return SeenPod(
        namespace=metadata.namespace,
        name=metadata.name,
        uid=metadata.annotations.static_uid or metadata.uid,
        api_uid=metadata.uid,
        facts=PodFacts(metadata.labels, spec.priority, tuple(images)),
        terminating=metadata.deletion_timestamp is not None,
        images=_images(pod.status),
        conditions={
            c.type: Condition(c.status == "True", c.reason, c.message, c.last_transition_time or "")
            for c in pod.status.conditions
            if c.type.startswith(CONDITION_PREFIX)
        },
    )


def _images(status: _Status) -> Images:
    containers = status.init_container_statuses + status.container_statuses
    containers += status.ephemeral_container_statuses
    # An image ID alone may be that of an earlier image, or of an earlier pull of this one.
    failing = [
        (c.name, c.state.waiting.reason) for c in containers if c.state.waiting.reason in _IMAGE_TROUBLE
    ]
    have_images = all(c.image_id or c.state.waiting.reason in _LATER_TROUBLE for c in containers)
    return Images(
        all_present=bool(status.container_statuses) and have_images and not failing,
        failing=failing[0] if failing else None,
        container_ids=frozenset(c.container_id for c in containers if c.container_id),
    )


def read_configmap(data: bytes) -> SeenConfigMap:
    found = msgspec.json.decode(data, type=_ConfigMap)
    files = {key: text.encode() for key, text in found.data.items()} | found.binary_data
    sources = tuple(Source(key, files[key]) for key in sorted(files))
    return SeenConfigMap(found.metadata.uid, found.metadata.resource_version, sources)
