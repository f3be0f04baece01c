"""Whether an installation works: the kubelet's calls pass through it and succeed, and the node is Ready."""

import time
from collections.abc import Callable

from criproxy.client import AdminError, Client
from criproxy.core.endpoints import DEFAULT_ADMIN_SOCKET, DEFAULT_LISTEN
from criproxy.core.errors import UserError
from criproxy.core.text import format_seconds
from criproxy.node.root import Root
from criproxy.service.bypass import BYPASS_SOCKET, is_bypassed
from criproxy.service.installed import Setup
from criproxy.service.own_node import OwnNode

#: A kubelet makes each of these at least every 30 s.
_ROUTINE = ("Status", "ListPodSandbox", "ListContainers")
_IMAGE_ROUTINE = ("ListImages",)
_QUIET_SECONDS = 90
#: The kubelet checks its runtime and reports on the node within this long, so a fault would show.
STEADY_SECONDS = 10.0
BYPASSED = "criproxy is bypassed"


def why_not_serving(root: Root, daemon: Setup, *, images_only: bool = False) -> str | None:
    if is_bypassed(root.locate(daemon.listen or DEFAULT_LISTEN), root.locate(BYPASS_SOCKET)):
        return BYPASSED
    try:
        with Client(root.locate(daemon.admin_socket or DEFAULT_ADMIN_SOCKET)) as client:
            for method in _IMAGE_ROUTINE if images_only else _ROUTINE:
                ended = [call for call in client.calls(method, limit=3) if call.code]
                if not ended or time.time() - ended[-1].started_at.seconds > _QUIET_SECONDS:
                    return f"the kubelet's {method} calls don't reach criproxy"
                if ended[-1].code != "OK":
                    return f"the kubelet's {method} calls fail with {ended[-1].code}"
    except AdminError:
        return "criproxy doesn't answer"
    return None


def why_not_ready(daemon: Setup) -> str | None:
    """With no link to the API server, nothing speaks against it."""
    try:
        ready = OwnNode(daemon).read().conditions.get("Ready") if daemon.kubeconfig else ("True", "", "")
    except UserError as error:
        return f"the node's state is unknown: {error}"
    status, _, message = ready or ("", "", "it has no such condition")
    return None if status == "True" else f"the node isn't Ready: {message}"


def wait_until_steady(why_not: Callable[[], str | None], seconds: float) -> None:
    """Raises UserError. What is well when the time is up gets its chance to stay so."""
    deadline, good_since = time.monotonic() + seconds, None
    while True:
        now = time.monotonic()
        if problem := why_not():
            if now > deadline:
                raise UserError(f"after {format_seconds(seconds)}, {problem}")
            good_since = None
        elif now - (good_since := good_since or now) >= STEADY_SECONDS:
            return
        time.sleep(STEADY_SECONDS / 5)
