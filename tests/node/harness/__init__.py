"""A real Kubernetes node for tests and benchmarks. It needs no pytest. Start with `Node`."""

from tests.node.harness.api import ApiError
from tests.node.harness.images import Blob, Image
from tests.node.harness.link import OTHER_REGISTRY, PASSWORD, PRIVATE_REGISTRY, REGISTRY, USERNAME
from tests.node.harness.namespaces import Process
from tests.node.harness.node import Node
from tests.node.harness.pods import BUSYBOX, NODE_NAME
from tests.node.harness.programs import CONTAINERD_VERSIONS, DEFAULT_CONTAINERD, find_program, why_unavailable

__all__ = [
    "BUSYBOX",
    "CONTAINERD_VERSIONS",
    "DEFAULT_CONTAINERD",
    "NODE_NAME",
    "OTHER_REGISTRY",
    "PASSWORD",
    "PRIVATE_REGISTRY",
    "REGISTRY",
    "USERNAME",
    "ApiError",
    "Blob",
    "Image",
    "Node",
    "Process",
    "find_program",
    "why_unavailable",
]
