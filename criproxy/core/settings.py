"""How one daemon was asked to run. `criproxy serve --help` describes each field."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

EventSource = Literal["auto", "runtime", "synthetic"]


@dataclass(frozen=True, kw_only=True)
class Settings:
    listen: Path
    runtime_endpoint: Path
    image_endpoint: Path
    policies: Path
    admin_socket: Path
    state_dir: Path
    #: Host and port. None is off.
    metrics_address: tuple[str, int] | None = None
    kubeconfig: Path | None = None
    node_name: str = ""
    #: Namespace and name.
    policy_configmap: tuple[str, str] | None = None
    enable_faults: bool = False
    event_source: EventSource = "auto"
    drain_seconds: float = 5.0

    @property
    def policy_origin(self) -> str | None:
        """What policies come from besides the files, as messages name it."""
        return self.policy_configmap and "configmap " + "/".join(self.policy_configmap)
