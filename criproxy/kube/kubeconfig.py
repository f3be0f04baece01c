"""The fields of a kubeconfig that we act on, and the choice of its current context."""

from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec
import yaml
from msgspec import Struct

MAX_BYTES = 1 << 20


class Unusable(Exception):
    """The text gives the cause and never quotes the file, which may hold a key."""


class Cluster(Struct, rename="kebab"):
    server: str = ""
    certificate_authority: str = ""
    certificate_authority_data: bytes = b""
    insecure_skip_tls_verify: bool = False
    tls_server_name: str = ""
    proxy_url: str = ""


class Variable(Struct):
    name: str
    value: str


class Plugin(Struct, rename="camel"):
    api_version: str
    command: str
    args: list[str] | None = None
    env: list[Variable] | None = None


class User(Struct, rename="kebab"):
    client_certificate: str = ""
    client_certificate_data: bytes = b""
    client_key: str = ""
    client_key_data: bytes = b""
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
    clusters: list[_Entry] | None = None
    users: list[_Entry] | None = None
    contexts: list[_Entry] | None = None


def read_kubeconfig(path: Path) -> tuple[Cluster, User]:
    """Raises Unusable or OSError. There is no default server: credentials go only where the file says."""
    if path.stat().st_size > MAX_BYTES or not path.is_file():
        raise Unusable("it isn't a file of at most 1 MiB")
    try:
        config = msgspec.convert(yaml.safe_load(path.read_bytes()) or {}, _Kubeconfig)
    except msgspec.ValidationError as error:
        raise Unusable(str(error)) from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        raise Unusable("it isn't YAML" + (f" at line {mark.line + 1}" if mark else "")) from None
    if not config.current_context:
        raise Unusable("it has no current-context")
    context = _find("context", config.current_context, config.contexts).context or _Context()
    cluster = _find("cluster", context.cluster, config.clusters).cluster or Cluster()
    user = (_find("user", context.user, config.users).user if context.user else None) or User()
    if not _is_server_url(cluster.server):
        raise Unusable("its cluster has no valid server; write server: https://HOST:PORT")
    unsupported = {
        "proxy-url": cluster.proxy_url,
        "auth-provider": user.auth_provider,
        "password": user.password,
        "impersonation (as)": user.impersonated,  # ignoring it would act with more rights than were meant
    }
    for field, value in unsupported.items():
        if value:
            raise Unusable(f"{field} isn't supported; give criproxy a kubeconfig without it")
    return cluster, user


def _find(kind: str, name: str, entries: list[_Entry] | None) -> _Entry:
    for entry in entries or ():
        if entry.name == name:
            return entry
    raise Unusable(f"it has no {kind} named {name!r}")


def _is_server_url(text: str) -> bool:
    try:
        url = urlsplit(text)
        is_plain = text.isascii() and text.isprintable() and not set(text) & set(" @?#")
        return is_plain and url.scheme in ("https", "http") and bool(url.hostname) and url.port != 0
    except ValueError:
        return False
