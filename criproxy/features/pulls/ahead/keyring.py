"""Picks the credentials for an image from a Docker configuration, as the kubelet does."""

import base64
import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

import msgspec

from criproxy.core.errors import UserError
from criproxy.cri.images import DOCKER_HUB
from criproxy.cri.v1 import cri_pb2 as cri

MAX_PATTERN = 512
_ADDRESS = re.compile(r"(?:https?://)?(\[[^\]]*\]|[^/:]*)(?::(\d+))?(/.*|)", re.DOTALL)


class Entry(msgspec.Struct):
    username: str | None = None
    password: str | None = None
    #: Both in one, in base64. It wins.
    auth: str | None = None


def entries_in(config: bytes) -> Mapping[str, Entry]:
    """In either form: with `auths`, or the older one without. Raises UserError, which quotes nothing."""
    try:
        found = msgspec.json.decode(config, type=dict[str, Any])
        return msgspec.convert(found.get("auths", found), dict[str, Entry])
    except (msgspec.MsgspecError, UnicodeError, RecursionError):
        raise UserError("it is no Docker configuration") from None


def credentials_for(repository: str, entries: Mapping[str, Entry]) -> list[cri.AuthConfig]:
    """The most specific first."""
    found = []
    for pattern in sorted((each for each in entries if matches(each, repository)), key=_parts, reverse=True):
        entry = entries[pattern]
        username, password = entry.username, entry.password
        if entry.auth:
            try:
                username, password = base64.b64decode(entry.auth + "==").decode().split(":", 1)
            except ValueError:
                raise UserError("an `auth` in it isn't USER:PASSWORD in base64") from None
        found.append(cri.AuthConfig(username=username or "", password=password or ""))
    return found


def matches(pattern: str, repository: str) -> bool:
    """A * stands for part of one label of the host. The port must be the same, and the path is a prefix."""
    (host, port, path), (own_host, own_port, own_path) = _parts(pattern), _parts(repository)
    path = re.sub("^/v[12]/", "/", path)  # that is the registry's API, and no repository
    labels, own_labels = host.split("."), own_host.split(".")
    return (
        (port, len(labels)) == (own_port, len(own_labels))
        and own_path.startswith(path)
        and (host == own_host or all(map(fnmatchcase, own_labels, labels)))
    )


def _parts(address: str) -> tuple[str, str, str]:
    found = _ADDRESS.fullmatch(address) if len(address) <= MAX_PATTERN else None
    host, port, path = found.groups("") if found else ("", "", "")
    return DOCKER_HUB if host == "index.docker.io" else host, port, path
