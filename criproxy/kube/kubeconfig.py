"""The fields of a kubeconfig that we act on, and the choice of its current context."""

import base64
from pathlib import Path
from typing import Any

import httpx2
import msgspec
from msgspec import Struct

from criproxy.core.configs import read_yaml

PROXY_SCHEMES = ("https", "http", "socks5", "socks5h")


class Unusable(Exception):
    """The text gives the cause and never quotes the file, which may hold a key."""


class Base64(bytes):
    """Line breaks in it mean nothing."""


class Extension(Struct):
    name: str
    extension: Any = None


class Cluster(Struct, rename="kebab"):
    server: str = ""
    certificate_authority: str = ""
    certificate_authority_data: Base64 = Base64()
    insecure_skip_tls_verify: bool = False
    tls_server_name: str = ""
    proxy_url: str = ""
    extensions: list[Extension] = []


class Variable(Struct):
    name: str
    value: str


class Plugin(Struct, rename="camel"):
    api_version: str
    command: str
    args: list[str] = []
    env: list[Variable] = []
    provide_cluster_info: bool = False


class User(Struct, rename="kebab"):
    client_certificate: str = ""
    client_certificate_data: Base64 = Base64()
    client_key: str = ""
    client_key_data: Base64 = Base64()
    token: str = ""
    token_file: str = msgspec.field(name="tokenFile", default="")
    exec: Plugin | None = None
    auth_provider: Any = None
    password: str = ""
    impersonated: str = msgspec.field(name="as", default="")


class _Context(Struct):
    cluster: str = ""
    user: str = ""


class _Entry(Struct):
    name: str
    cluster: Cluster | None = None
    user: User | None = None
    context: _Context | None = None


class _Kubeconfig(Struct, rename="kebab"):
    current_context: str = ""
    clusters: list[_Entry] = []
    users: list[_Entry] = []
    contexts: list[_Entry] = []


def read_kubeconfig(path: Path) -> tuple[Cluster, User]:
    """Raises Unusable. There is no default server: credentials go only where the file says."""
    try:
        config = msgspec.convert(_without_nulls(read_yaml(path)), _Kubeconfig, dec_hook=_decode)
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise Unusable(str(error)) from None
    if not config.current_context:
        raise Unusable("it has no current-context")
    context = _find("context", config.current_context, config.contexts).context or _Context()
    cluster = _find("cluster", context.cluster, config.clusters).cluster or Cluster()
    user = (_find("user", context.user, config.users).user if context.user else None) or User()
    if not is_url(cluster.server, ("https", "http"), " @?#"):
        raise Unusable("its cluster has no valid server; write server: https://HOST:PORT")
    if cluster.proxy_url and not is_url(cluster.proxy_url, PROXY_SCHEMES, " "):
        raise Unusable("its proxy-url isn't an http, https or socks5 URL")
    unsupported = {
        "auth-provider": user.auth_provider,
        "password": user.password,
        "impersonation (as)": user.impersonated,  # ignoring it would act with more rights than were meant
    }
    for field, value in unsupported.items():
        if value:
            raise Unusable(f"{field} isn't supported; give criproxy a kubeconfig without it")
    return cluster, user


def _without_nulls(value: Any) -> Any:
    """To kubectl, a key with nothing after it isn't there."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _decode(kind: type, text: object) -> Base64:
    try:
        return Base64(base64.b64decode("".join(str(text).split()), validate=True))
    except ValueError:
        raise ValueError("Invalid base64") from None


def _find(kind: str, name: str, entries: list[_Entry]) -> _Entry:
    for entry in entries:
        if entry.name == name:
            return entry
    raise Unusable(f"it has no {kind} named {name!r}")


def is_url(text: str, schemes: tuple[str, ...], forbidden: str) -> bool:
    try:
        url = httpx2.URL(text)
    except (httpx2.InvalidURL, ValueError):
        return False
    is_plain = text.isascii() and not set(text) & set(forbidden)
    return (
        is_plain and url.scheme in schemes and bool(url.host) and (url.port is None or 0 < url.port < 2**16)
    )
