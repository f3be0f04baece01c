"""What an installation is: the operator's choices, completed from what the node shows."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from criproxy.core.endpoints import DEFAULT_LISTEN, RUNTIME_SOCKETS
from criproxy.core.errors import UserError
from criproxy.installer.kubelet import KubeletUnit
from criproxy.node.kubelet import CRIO_SUFFIX
from criproxy.node.root import Root
from criproxy.service.bypass import RUN_FOLDER


@dataclass(frozen=True)
class Setup:
    runtime_endpoint: Path
    images_only: bool = False
    fail_closed: bool = False

    @property
    def listen(self) -> Path:
        is_crio = self.runtime_endpoint.name == "crio.sock"
        return RUN_FOLDER / CRIO_SUFFIX if is_crio else DEFAULT_LISTEN

    def encode(self) -> object:
        return {
            "runtimeEndpoint": str(self.runtime_endpoint),
            "imagesOnly": self.images_only,
            "failClosed": self.fail_closed,
        }

    @classmethod
    def decode(cls, data: Any) -> Self:
        return cls(Path(data["runtimeEndpoint"]), bool(data["imagesOnly"]), bool(data["failClosed"]))


@dataclass(frozen=True)
class Choices:
    """None keeps what is installed."""

    runtime_endpoint: Path | None = None
    images_only: bool | None = None
    fail_closed: bool | None = None


def is_ours(root: Root, endpoint: Path) -> bool:
    return any(path.is_relative_to(RUN_FOLDER) for path in (endpoint, root.resolve(endpoint)))


def choose(root: Root, choices: Choices, installed: Setup | None, kubelet: KubeletUnit) -> Setup:
    setup = installed or Setup(choices.runtime_endpoint or _find_runtime(root, kubelet))
    setup = replace(setup, **{name: value for name, value in vars(choices).items() if value is not None})
    if is_ours(root, setup.runtime_endpoint):
        raise UserError(f"{setup.runtime_endpoint} is the proxy's own; give --runtime-endpoint the runtime's")
    return setup


def separate_image_service(root: Root, setup: Setup, kubelet: KubeletUnit) -> Path | None:
    """Such as a lazy-pulling snapshotter's, which the kubelet must go on using."""
    endpoint = kubelet.image_endpoint
    if endpoint is None or is_ours(root, endpoint):
        return None
    return None if root.resolve(endpoint) == root.resolve(setup.runtime_endpoint) else endpoint


def _find_runtime(root: Root, kubelet: KubeletUnit) -> Path:
    if kubelet.runtime_endpoint and not is_ours(root, kubelet.runtime_endpoint):
        return kubelet.runtime_endpoint
    found = [path for path in RUNTIME_SOCKETS if os.path.exists(root.locate(path))]
    if len(found) > 1:
        listed = ", ".join(map(str, found))
        raise UserError(f"several runtime sockets exist: {listed}; name one with --runtime-endpoint")
    return (found or RUNTIME_SOCKETS)[0]  # containerd's, which is also the kubelet's default
