"""k3s and RKE2, which make the kubelet's flags from settings of their own."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from criproxy.core.configs import read_yaml
from criproxy.node.root import Root

#: With the product that each belongs to.
UNITS = {
    "k3s.service": "k3s",
    "k3s-agent.service": "k3s",
    "rke2-server.service": "rke2",
    "rke2-agent.service": "rke2",
}
_CONTAINERD = "/run/k3s/containerd/containerd.sock"
_DOCKER = "/run/k3s/cri-dockerd/cri-dockerd.sock"
_PROVIDERS = "/var/lib/rancher/credentialprovider"
_SHORT_FLAGS = {"c": "config", "d": "data-dir"}


class Found(NamedTuple):
    arguments: tuple[str, ...] | None = None
    is_whole: bool = False
    settings_file: Path | None = None
    obstacle: str | None = None


def expected_units(root: Root) -> list[str]:
    """Of a product whose folders are here, although its installer has yet to write a unit."""
    return [
        unit
        for unit, product in UNITS.items()
        if any(os.path.isdir(root.locate(Path(top, "rancher", product))) for top in ("/etc", "/var/lib"))
    ]


def read(
    root: Root,
    product: str,
    words: Sequence[str],
    variables: Mapping[str, str],
    ours: str,
    *,
    with_ours: bool,
) -> Found:
    """The settings are those of the file, its drop-ins, the variables and the flags, each over the last."""
    flags = _flags(words)
    given = {
        name: [value]
        for name in ("config-file", "node-name", "data-dir")
        if (value := variables.get(f"{product}_{name}".upper().replace("-", "_")))
    }
    config = Path(
        "/", (given.get("config-file") or flags.get("config") or [f"/etc/rancher/{product}/config.yaml"])[-1]
    )
    own_file = Path(f"{config}.d", f"{ours}.yaml")
    settings: dict[str, list[str]] = {}
    for path in _files(root, config):
        try:
            content = read_yaml(root.locate(path)) if with_ours or path != own_file else {}
        except ValueError as error:
            return Found(obstacle=f"{path} can't be read: {error}")
        for key, value in content.items():
            name, values = str(key).removesuffix("+"), value if isinstance(value, list) else [value]
            kept = settings.get(name, []) if name != key else []
            settings[name] = [*kept, *(str(each) for each in values if each is not None)]
    extra = [*settings.get("kubelet-arg", ()), *flags.get("kubelet-arg", ())]
    last = {name: values[-1] for name, values in (settings | given | flags).items() if values}
    if last.get("disable-agent", "").lower() == "true":
        return Found(obstacle=f"{product} runs no kubelet")

    agent = Path("/", last.get("data-dir", f"/var/lib/rancher/{product}"), "agent")
    has_files = os.path.isdir(root.locate(folder := agent / "etc/kubelet.conf.d"))
    runtime = _DOCKER if last.get("docker", "").lower() == "true" else _CONTAINERD
    providers = {
        name: last.get(name, f"{_PROVIDERS}/{default}")
        for name, default in (
            ("image-credential-provider-bin-dir", "bin"),
            ("image-credential-provider-config", "config.yaml"),
        )
    }
    has_providers = all(os.path.exists(root.locate(Path("/", path))) for path in providers.values())
    made = {
        **(providers if has_providers else {}),
        "config-dir": folder if has_files else None,
        "kubeconfig": agent / "kubelet.kubeconfig",
        "hostname-override": _node_name(root, last),
        "container-runtime-endpoint": last.get("container-runtime-endpoint", runtime),
        "image-service-endpoint": last.get("image-service-endpoint"),
    }
    arguments = [f"--{name}={value}" for name, value in made.items() if value]
    return Found((*arguments, *(f"--{each.lstrip('-')}" for each in extra)), has_files, own_file)


def _files(root: Root, config: Path) -> Iterator[Path]:
    if os.path.exists(root.locate(config)):
        yield config
    for path in sorted(root.locate(folder := Path(f"{config}.d")).glob("*")):
        if path.suffix.lower() in (".yaml", ".yml"):
            yield folder / path.name


def _flags(words: Sequence[str]) -> dict[str, list[str]]:
    flags: dict[str, list[str]] = {}
    remaining = list(words)
    while remaining:
        if (word := remaining.pop(0)).startswith("-"):
            name, equals, value = word.lstrip("-").partition("=")
            if not equals:
                takes_next = remaining and (name == "kubelet-arg" or not remaining[0].startswith("-"))
                value = remaining.pop(0) if takes_next else "true"
            flags.setdefault(_SHORT_FLAGS.get(name, name), []).append(value)
    return flags


def _node_name(root: Root, settings: Mapping[str, str]) -> str | None:
    if settings.get("with-node-id", "").lower() == "true":
        with suppress(OSError):  # %H is the host name, to systemd
            return f"{settings.get('node-name', '%H')}-{root.read(Path('/etc/rancher/node/id')).strip()}"
    return settings.get("node-name")
