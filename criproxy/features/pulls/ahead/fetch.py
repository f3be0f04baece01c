"""Sends a pull of our own, with one set of credentials after another, as the kubelet does."""

from criproxy.core.text import safe
from criproxy.cri.methods import METHODS
from criproxy.cri.v1 import cri_pb2 as cri
from criproxy.features.pulls import verdicts
from criproxy.features.pulls.ahead.access import Credentials
from criproxy.features.pulls.credentials import conceal, secrets_in
from criproxy.relay.call import Call, CallError, Forward
from criproxy.runtimes.base import is_rate_limit

PULL = METHODS["PullImage"]


async def fetch(
    request: cri.PullImageRequest, credentials: Credentials, forward: Forward, notes: dict[str, str]
) -> CallError | None:
    """The error, if all fail. Its message is safe to show. The calls share `notes`."""
    errors: list[str] = []
    for auth in credentials.found or [cri.AuthConfig()]:
        if auth.ByteSize():
            request.auth.CopyFrom(auth)
        else:
            request.ClearField("auth")
        try:
            await forward(Call(PULL, request.SerializeToString(), notes=notes))
            return None
        except CallError as error:
            code, message = error.code, conceal(error.message, secrets_in(auth)) or error.code.label
            if verdicts.is_ours(error) or is_rate_limit(message, request.image.image):
                return CallError(code, safe(message))
            errors.append(message)
    return CallError(code, safe("; ".join([*credentials.problems, errors[0]])))
