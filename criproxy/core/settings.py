"""How one daemon was asked to run. `criproxy serve --help` describes each field."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from criproxy.core.errors import UserError

EventSource = Literal["auto", "runtime", "synthetic"]


def namespaced_name(text: str) -> tuple[str, str]:
    namespace, _, name = text.partition("/")
    if not namespace or not name or "/" in name:
        raise UserError(f"{text!r} is not NAMESPACE/NAME, such as kube-system/criproxy")
    return namespace, name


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
    #: Those that run. None is all.
    features: tuple[str, ...] | None = None
    enable_faults: bool = False
    event_source: EventSource = "auto"
    #: 0 is off.
    slow_start_seconds: float = 30.0
    drain_seconds: float = 5.0
    #: The second name that `listen` has while the bypass serves it.
    take_over: Path | None = None
    take_over_delay_seconds: float = 0.0

    @property
    def policy_origin(self) -> str | None:
        """What policies come from besides the files, as messages name it."""
        return self.policy_configmap and "configmap " + "/".join(self.policy_configmap)
