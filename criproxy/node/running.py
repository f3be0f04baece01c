"""The kubelet that runs on this node now, for a daemon that must act as it would."""

from contextlib import suppress
from pathlib import Path

from criproxy.core.errors import UserError
from criproxy.node.kubelet import Kubelet, read_kubelet
from criproxy.node.processes import find_kubelet
from criproxy.node.root import Root

PROC = Path("/proc")


def running_kubelet() -> Kubelet | None:
    """It blocks. It reads afresh each time, since the kubelet may have been restarted with other settings."""
    with suppress(UserError):
        if process := find_kubelet(PROC, to_obey=True):
            return read_kubelet(Root(process.root), process)
    return None
