"""The HTTP proxy between this node and its API server, chosen by Go's rules so that it is the kubelet's."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from pathlib import Path
from urllib.parse import urlsplit

from criproxy.core.errors import UserError
from criproxy.core.state import UnreadableState, read_document
from criproxy.node.root import Root
from criproxy.node.units import environment, read_service

#: The installer's copy of the kubelet's variables. It is no unit, since anybody may read those.
PROXY_FILE = Path("/etc/criproxy/proxy.json")
_VERSION = 1
_NAMES = ("HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy", "NO_PROXY", "no_proxy")


def encode(kubelets: Mapping[str, str]) -> bytes:
    """What PROXY_FILE holds for a kubelet with this environment. Empty if it needs none."""
    variables = _over({}, kubelets)
    return json.dumps({"version": _VERSION, "data": variables}).encode() + b"\n" if variables else b""


def proxy_variables(root: Root, *, is_daemon: bool) -> dict[str, str]:
    """The daemon's: what its unit sets, over the kubelet's, over what it inherits. Raises UserError.

    On a node with an installation, other commands go the daemon's way and ignore their shell's variables.
    """
    service = read_service(root, "criproxy.service", {})
    inherited = _over({}, os.environ if is_daemon or not service else {})
    try:
        kubelets = read_document(root.locate(PROXY_FILE), _VERSION, dict[str, str]) or {}
    except UnreadableState as error:
        raise UserError(f"can't use {PROXY_FILE}: {error}; run `criproxy install` as root") from None
    return _over(_over(inherited, kubelets), environment(root, service))


def _over(below: Mapping[str, str], above: Mapping[str, str]) -> dict[str, str]:
    """Either spelling of a name replaces both."""
    own = {name: str(above[name]) for name in _NAMES if name in above}
    return {
        name: value for name, value in below.items() if not {name.upper(), name.lower()} & own.keys()
    } | own


def proxy_for(server: str, variables: Mapping[str, str]) -> str | None:
    """Its URL, which may hold a password. Like Go, this ignores one that can't be parsed."""

    def value(name: str) -> str:
        return variables.get(name.upper()) or variables.get(name, "")

    url = urlsplit(server)
    host, port = url.hostname or "", str(url.port or (443 if url.scheme == "https" else 80))
    address, rules = _address(host), value("no_proxy").lower().split(",")
    if host == "localhost" or (address and address.is_loopback):
        return None
    if any(_exempts(rule.strip(), host, port) for rule in rules):
        return None
    scheme, _, rest = (proxy := value(f"{url.scheme}_proxy")).rpartition("://")
    with suppress(ValueError):
        found = urlsplit(f"//{rest}")
        if found.hostname and found.port != 0 and not re.search(r"[^!-~]|%(?![0-9a-fA-F]{2})", proxy):
            is_known = scheme.lower() in ("https", "socks5", "socks5h")
            return f"{scheme.lower() if is_known else 'http'}://{found.netloc}"
    return None


def _exempts(rule: str, host: str, port: str) -> bool:
    address = _address(host)
    if re.fullmatch(r".+/\d+", rule):
        with suppress(ValueError):  # Kubernetes takes leading zeros
            network = ip_network(re.sub(r"(?<![^./])0+(?=\d)", "", rule), strict=False)
            return address is not None and address in network
    found = re.fullmatch(r"\[(.+)\]:([^:]*)|([^:]+):([^:]*)", rule)
    name, own_port = (found[1] or found[3], found[2] or found[4]) if found else (rule, "")
    if address:
        matches = address == _address(name)
    elif name.startswith((".", "*.")):
        matches = host.endswith(name.removeprefix("*"))
    else:
        matches = bool(name) and f".{host}".endswith(f".{name}")
    return rule == "*" or (matches and (own_port or port) == port)


def _address(host: str) -> IPv4Address | IPv6Address | None:
    try:
        address = ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address
