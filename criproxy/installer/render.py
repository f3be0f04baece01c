"""The files of an installation. Those in systemd/ are valid as they stand; we swap their paths for ours."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from criproxy.core.endpoints import DEFAULT_LISTEN, RUNTIME_SOCKETS
from criproxy.installer.files import Entry, File, Link
from criproxy.installer.kubelet import KubeletUnit
from criproxy.installer.setup import Setup, separate_image_service
from criproxy.node.kubelet import DROP_IN
from criproxy.node.root import Root
from criproxy.node.units import quote

SERVICE = "criproxy.service"
FAIL_OPEN_UNITS = ("criproxy-failover.service", "criproxy-bypass.socket", "criproxy-bypass.service")
UNITS = Path("/etc/systemd/system")
SCRIPT = Path("/etc/criproxy/failover.sh")
_FAIL_OPEN_DROP_IN = f"{SERVICE}.d/10-fail-open.conf"
_SHIPPED_PROGRAM = "/usr/local/bin/criproxy"
_HEADER = "# Written by `criproxy install`, which will write it again. Put your own changes in a drop-in.\n"


@dataclass
class Plan:
    files: dict[Path, Entry] = field(default_factory=dict)
    kubelet_flags: list[str] = field(default_factory=list)
    #: What the operator should know, a sentence each.
    notes: list[str] = field(default_factory=list)


def shipped_folder() -> Path:
    """Inside the package in a wheel, and beside it in a checkout."""
    here = Path(__file__).parent
    return here / "systemd" if (here / "systemd").is_dir() else here.parents[1] / "systemd"


def program(python: Path) -> str:
    """-P keeps the working folder out of Python's search path."""
    return f"{quote(python)} -P -m criproxy"


def render(root: Root, setup: Setup, kubelet: KubeletUnit, python: Path) -> Plan:
    plan = Plan()
    images = separate_image_service(root, setup, kubelet)
    upstream = images if images and setup.images_only else setup.runtime_endpoint
    swaps = {
        _SHIPPED_PROGRAM: program(python),
        str(DEFAULT_LISTEN): quote(setup.listen),
        str(RUNTIME_SOCKETS[0]): quote(upstream),
    }
    if upstream != setup.runtime_endpoint:
        swaps[f"--runtime-endpoint {RUNTIME_SOCKETS[0]}"] = (
            f"--runtime-endpoint {quote(setup.runtime_endpoint)} --image-endpoint {quote(upstream)}"
        )
    plan.files[SCRIPT] = File((shipped_folder() / SCRIPT.name).read_bytes())
    for name in (SERVICE,) if setup.fail_closed else (*FAIL_OPEN_UNITS, _FAIL_OPEN_DROP_IN, SERVICE):
        plan.files[UNITS / name] = _unit(_swap((shipped_folder() / name).read_text(), swaps))
    plan.files[UNITS / "multi-user.target.wants" / SERVICE] = Link(str(UNITS / SERVICE))

    flags = [] if setup.images_only else ["--container-runtime-endpoint"]
    if images and not setup.images_only:
        plan.notes.append(
            f"The kubelet's image service at {images} stays as it is, so pulls don't pass the proxy. "
            "--images-only puts the proxy before that service instead."
        )
    else:
        flags.append("--image-service-endpoint")
    plan.kubelet_flags = [f"{flag}=unix://{setup.listen}" for flag in flags]
    _add_drop_in(plan, kubelet)
    if not os.path.exists(root.locate(upstream)):
        plan.notes.append(
            f"{upstream} doesn't exist now. If the runtime is elsewhere, use --runtime-endpoint."
        )
    return plan


def _add_drop_in(plan: Plan, kubelet: KubeletUnit) -> None:
    flags = " ".join(plan.kubelet_flags)
    shipped = (shipped_folder() / DROP_IN.relative_to(UNITS)).read_text()
    ordering, _, _ = shipped.partition("\n[Service]")
    start, _, shipped_command = shipped.rpartition("ExecStart=")
    if not kubelet.takes_flags:
        plan.notes.append(f"A shell starts the kubelet, so give it these flags yourself: {flags}")
        plan.files[DROP_IN] = _unit(ordering)
        return
    if kubelet.command is None:
        plan.notes.append(
            "There is no kubelet.service, so the drop-in has the command that kubeadm's packages use. "
            f"Install again once there is one, or give the kubelet these flags yourself: {flags}"
        )
    command = kubelet.command or shipped_command.partition(" --")[0]
    plan.files[DROP_IN] = _unit(f"{start}ExecStart={command} {flags}\n")


def _unit(text: str) -> File:
    return File((_HEADER + text).encode())


def _swap(text: str, swaps: Mapping[str, str]) -> str:
    """In one pass, so that no new path is taken for an old one."""
    return re.sub("|".join(map(re.escape, swaps)), lambda match: swaps[match[0]], text)
