"""Keeps a pull's credentials out of what is shown of its error. Runtimes and registries may quote them."""

import base64
import json
from contextlib import suppress
from urllib.parse import quote

from criproxy.cri.v1 import cri_pb2 as cri

#: Replacing anything shorter would garble the text, and so give it away.
MIN_LENGTH = 4


def secrets_in(auth: cri.AuthConfig) -> tuple[str, ...]:
    """Each secret in the spellings that an error may use, the longest first."""
    secrets = {auth.password, auth.auth, auth.identity_token, auth.registry_token}
    if auth.password:
        secrets.add(base64.b64encode(f"{auth.username}:{auth.password}".encode()).decode())
    with suppress(ValueError):
        secrets.add(base64.b64decode(auth.auth).decode(errors="replace").split(":", 1)[-1])
    spellings = {
        spelling
        for secret in secrets
        if len(secret) >= MIN_LENGTH
        for spelling in (secret, json.dumps(secret, ensure_ascii=False)[1:-1], quote(secret, safe=""))
    }
    return tuple(sorted(spellings, key=len, reverse=True))


def conceal(text: str, secrets: tuple[str, ...]) -> str:
    for secret in secrets:
        text = text.replace(secret, "REDACTED")
    return text
