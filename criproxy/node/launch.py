"""How a node starts its kubelet, as its files say."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from criproxy.node import rancher
from criproxy.node.root import Root
from criproxy.node.units import (
    Line,
    default_environment,
    environment,
    environment_in,
    expand_command,
    in_force,
    read_service,
)

KUBELET_UNIT = "kubelet.service"
UNITS = Path("/etc/systemd/system")
#: The name of our drop-ins. It sorts after 10-kubeadm.conf and override.conf.
OURS = "zz-criproxy"

_KUBELET = re.compile(r"kubelet([-_.]v?\d[\w.-]*)?")
#: Each becomes the command that follows its own options, so flags at the end reach the kubelet.
_WRAPPERS = ("kubenswrapper", "env", "nice", "ionice", "chrt", "taskset", "numactl")
#: By their ID in os-release.
_CLOSED_SYSTEMS = {"talos": "Talos", "bottlerocket": "Bottlerocket"}
_OTHER_UNITS = ("k0sworker.service", "k0scontroller.service", "snap.microk8s.daemon-kubelite.service")


@dataclass(frozen=True, kw_only=True)
class Launch:
    unit: str = KUBELET_UNIT
    #: The kubelet's. None if they can't be told.
    arguments: tuple[str, ...] | None = None
    #: False if a program that runs the kubelet inside itself gives it settings that no file shows.
    is_whole: bool = True
    working_folder: Path = Path("/")
    #: What systemd gives the unit's command. It may hold secrets.
    variables: Mapping[str, str] = field(default_factory=dict, repr=False, compare=False)
    #: As the unit spells it, if flags at its end reach the kubelet.
    command: str | None = None
    #: All that the unit's command says, understood or not.
    spelling: str = ""
    #: Where k3s or RKE2 takes more flags for it.
    settings_file: Path | None = None
    #: Why neither will do, although there is a kubelet.
    obstacle: str | None = None

    @property
    def drop_in(self) -> Path:
        return _drop_in(self.unit)


class Unsupported(Launch):
    """No unit can be added to this system."""


def read_launch(root: Root, *, with_ours: bool = False) -> Launch:
    """With no unit it has neither a command nor an obstacle: one may be written at boot."""
    if name := _CLOSED_SYSTEMS.get(environment_in(root, Path("/etc/os-release")).get("ID", "")):
        return Unsupported(obstacle=f"{name} takes no systemd units of ours")
    services = {
        unit: read_service(root, unit, {} if with_ours else {_drop_in(unit): None})
        for unit in (KUBELET_UNIT, *rancher.UNITS, *_OTHER_UNITS)
    }
    present = [unit for unit, lines in services.items() if in_force(lines, "ExecStart")]
    enabled = [
        unit for unit in present if os.path.lexists(root.locate(UNITS / "multi-user.target.wants") / unit)
    ]
    unit = next(iter(enabled or present or rancher.expected_units(root)), KUBELET_UNIT)
    lines = services[unit]
    start = next(reversed(in_force(lines, "ExecStart")), None)
    words = expand_command(root, lines, start.value) if start else []
    user, folder = (_last(lines, key) for key in ("User", "WorkingDirectory"))
    # systemd sets HOME only for a unit that names its user, and knows root's without looking it up.
    home = "/root"
    login = {"HOME": home} if user in ("root", "0") else {}
    variables = environment(root, lines, default_environment(root) | login)
    working_folder = Path("/", home if folder == "~" else folder)
    launch = Launch(unit=unit, working_folder=working_folder, variables=variables, spelling=" ".join(words))
    if unit in rancher.UNITS:
        return replace(
            launch,
            **rancher.read(root, rancher.UNITS[unit], words, variables, OURS, with_ours=with_ours)._asdict(),
        )
    if start is None:
        return Launch()
    if (arguments := _kubelets_own(words)) is None:
        obstacle = f"{unit} runs {Path([*words, '?'][0]).name}, not the kubelet itself"
        return replace(launch, obstacle=obstacle)
    wrapping = (word.partition("=") for word in words[: len(words) - len(arguments)])
    launch = replace(
        launch,
        unit=KUBELET_UNIT,
        arguments=arguments,
        command=start.value,
        variables=variables
        | {name: value for name, equals, value in wrapping if equals and name.isidentifier()},
    )
    if len(in_force(lines, "ExecStart")) + words.count(";") > 1:
        return replace(launch, command=None, obstacle=f"{unit} runs several commands")
    if late := _overriding(lines, launch.drop_in.name):
        return replace(launch, command=None, obstacle=f"{late} sets the kubelet's command after ours would")
    return launch


def _last(lines: Sequence[Line], key: str) -> str:
    return next((line.value.lstrip("-") for line in in_force(lines, key)[-1:]), "")


def _drop_in(unit: str) -> Path:
    return UNITS / f"{unit}.d/{OURS}.conf"


def _kubelets_own(words: Sequence[str]) -> tuple[str, ...] | None:
    """Where the first word has systemd's prefix @, the next is only a name for the process."""
    names = [Path(word).name for word in words]
    if not words or (first := Path(words[0].lstrip("@-:+!")).name) not in _WRAPPERS:
        is_kubelet = bool(words and _KUBELET.fullmatch(first))
        return tuple(words[1 + ("@" in words[0].partition("/")[0]) :]) if is_kubelet else None
    for index, word in enumerate(words[1:], 1):
        if _KUBELET.fullmatch(names[index]) and "=" not in word:
            return tuple(words[index + 1 :])
        if not (names[index] in _WRAPPERS or re.fullmatch(r"-.*|\w+=.*|[\dx,-]+", word)):
            break
    return None


def _overriding(lines: Collection[Line], name: str) -> Path | None:
    files = (line.file for line in lines if line.key == "ExecStart")
    return next((file for file in files if file.suffix == ".conf" and file.name > name), None)
