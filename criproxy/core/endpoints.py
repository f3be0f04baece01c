"""Unix socket addresses as people write them and as gRPC wants them."""

import os
import socket
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from criproxy.core.errors import UserError

MAX_PATH_BYTES = 107
DEFAULT_LISTEN = Path("/run/criproxy/criproxy.sock")
DEFAULT_ADMIN_SOCKET = Path("/run/criproxy/admin.sock")
DEFAULT_STATE_FOLDER = Path("/var/lib/criproxy")
RUNTIME_SOCKETS = (
    Path("/run/containerd/containerd.sock"),
    Path("/run/crio/crio.sock"),
    Path("/run/k3s/containerd/containerd.sock"),
    Path("/run/cri-dockerd.sock"),
)


def socket_path(endpoint: str | os.PathLike[str]) -> Path:
    """The absolute path for `unix:///path` or a bare path."""
    text = os.fspath(endpoint)
    bare = text.removeprefix("unix://") if text.startswith("unix://") else text.removeprefix("unix:")
    if not bare or "://" in bare or "\0" in bare:
        raise UserError(f"{text!r} is not a unix socket; write unix:///path or a bare path")
    path = Path(bare).absolute()
    if (size := len(os.fsencode(path))) > MAX_PATH_BYTES:
        raise UserError(
            f"{path} is {size} bytes long, and a socket's path holds {MAX_PATH_BYTES}; shorten it"
        )
    return path


def grpc_target(path: Path) -> str:
    """gRPC reads a target as a URI, so `%`, `?` and `#` need quoting."""
    return "unix:" + quote(os.fsencode(path))  # with `unix://`, the slashes count against the path's limit


def is_live(path: Path) -> bool:
    """Whether a program listens there. Raises OSError if that can't be told."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(os.fspath(path))
        except (ConnectionRefusedError, FileNotFoundError):
            return False
        except BlockingIOError:  # its backlog is full
            pass
    return True


def find_runtime(listen: Path, candidates: Sequence[Path] = RUNTIME_SOCKETS) -> Path:
    """The one runtime socket on this node. It never guesses between two."""
    found = [path for path in candidates if os.path.exists(path) and path.is_socket()]
    found = [path for path in found if path != listen] or found
    if len(found) == 1:
        return found[0]
    problem = "several runtime sockets exist:" if found else "no runtime socket was found at"
    raise UserError(f"{problem} {', '.join(map(str, found or candidates))}; name one with --runtime-endpoint")
