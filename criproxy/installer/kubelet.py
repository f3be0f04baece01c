"""How the kubelet's unit starts it when we leave it alone."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

from criproxy.core.endpoints import socket_path
from criproxy.core.errors import UserError
from criproxy.node.kubelet import DROP_IN, Kubelet, read_kubelet
from criproxy.node.processes import Process
from criproxy.node.root import Root
from criproxy.node.units import expand_command, in_force, read_service

UNIT = "kubelet.service"


@dataclass(frozen=True)
class KubeletUnit:
    #: As the unit spells it. None if there is no such unit.
    command: str | None = None
    #: With the unit's variables filled in.
    words: tuple[str, ...] = ()
    #: None where it has none set.
    runtime_endpoint: Path | None = None
    image_endpoint: Path | None = None

    @property
    def takes_flags(self) -> bool:
        """Not after a shell's -c, where further words would never reach the kubelet."""
        return not any(re.fullmatch(r"-[a-z]*c", word) for word in self.words)


def read_unit(root: Root) -> KubeletUnit:
    lines = read_service(root, UNIT, {DROP_IN: None})
    if not (starts := in_force(lines, "ExecStart")):
        return KubeletUnit()
    start = starts[-1]
    words = expand_command(root, lines, start.value) or [""]
    # What a process with these arguments would run on.
    settings = read_kubelet(root, Process(0, root.folder, tuple(words[1:]), Path("/"), math.inf, 0), None)
    assert settings is not None
    return KubeletUnit(
        command=start.value,
        words=tuple(words),
        runtime_endpoint=_endpoint(settings, "containerRuntimeEndpoint"),
        image_endpoint=_endpoint(settings, "imageServiceEndpoint"),
    )


def check_drop_in_wins(root: Root) -> None:
    for line in read_service(root, UNIT, {DROP_IN: None}):
        if line.key == "ExecStart" and line.file.suffix == ".conf" and line.file.name > DROP_IN.name:
            raise UserError(
                f"{line.file} sets the kubelet's command after {DROP_IN.name} would; "
                "give it a name that sorts earlier"
            )


def _endpoint(kubelet: Kubelet, name: str) -> Path | None:
    if not (setting := kubelet.settings.get(name)) or not setting.value:
        return None
    try:
        return socket_path(setting.value)
    except UserError as error:
        raise UserError(f"the kubelet's {name}, from {setting.origin}: {error}") from error
