"""Says when a pull's credentials lapse, and keeps them out of what is shown of its error."""

import base64
import json
import math
from contextlib import suppress
from urllib.parse import quote

from criproxy.cri.v1 import cri_pb2 as cri

#: Replacing anything shorter would garble the text, and so give it away.
MIN_LENGTH = 4
#: No token is longer, and decoding one is work for the event loop.
MAX_TOKEN_LENGTH = 64 * 1024


def _secrets(auth: cri.AuthConfig) -> set[str]:
    secrets = {auth.password, auth.auth, auth.identity_token, auth.registry_token}
    with suppress(ValueError):
        secrets.add(base64.b64decode(auth.auth).decode(errors="replace").split(":", 1)[-1])
    return secrets - {""}


def stated_expiry(auth: cri.AuthConfig) -> float | None:
    """In Unix time: the earliest of a JWT's `exp`, and the `expiration` in a token of Amazon ECR."""
    times = []
    for secret in _secrets(auth):
        parts = secret[:MAX_TOKEN_LENGTH].split(".")
        text, key = (parts[1], "exp") if len(parts) == 3 else (parts[0], "expiration")
        with suppress(ValueError, LookupError, TypeError, OverflowError, RecursionError):
            times.append(float(json.loads(base64.urlsafe_b64decode(text + "=="))[key]))
    return min(filter(math.isfinite, times), default=None)


def secrets_in(auth: cri.AuthConfig) -> tuple[str, ...]:
    """Each secret in the spellings that a runtime's or registry's error may quote, the longest first."""
    secrets = _secrets(auth)
    if auth.password:
        secrets.add(base64.b64encode(f"{auth.username}:{auth.password}".encode()).decode())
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
