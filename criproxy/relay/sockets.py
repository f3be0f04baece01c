"""Taking a unix socket's path without harming whoever else uses it.

Left to itself, grpcio unlinks whatever socket it finds when it binds, and again when it stops. So it only
ever learns a temporary name, and we move the socket into place.
"""

import os
import secrets
import socket
import stat
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import grpc

from criproxy.core.endpoints import MAX_PATH_BYTES, grpc_target, is_live
from criproxy.core.errors import UserError


def same_socket(a: Path, b: Path) -> bool:
    """Whether two paths lead to one socket, now or once it exists."""
    with suppress(OSError):
        return a.samefile(b)
    return os.path.realpath(a) == os.path.realpath(b)


def check_free(path: Path) -> None:
    """Raise unless the path is unused, or holds a socket that nobody listens on."""
    try:
        mode = path.lstat().st_mode
        if path.is_socket() and is_live(path):
            raise UserError(f"can't listen on {path}: it is in use by another program; stop that one first")
    except FileNotFoundError:
        return
    except OSError as error:
        raise UserError(f"can't listen on {path}: {error.strerror}") from error
    if not stat.S_ISSOCK(mode):
        kind = "a symlink" if stat.S_ISLNK(mode) else "a folder" if stat.S_ISDIR(mode) else "a file"
        raise UserError(f"can't listen on {path}: it is {kind}, not a socket; move it or choose another path")


@dataclass(frozen=True)
class BoundSocket:
    path: Path
    _temporary: Path
    _inode: int

    def publish(self) -> None:
        """Give the socket its real name. Call this once the server has started."""
        check_free(self.path)
        self._temporary.replace(self.path)

    def remove(self) -> None:
        """Unlink it, unless a successor has the name by now. Call this before the server stops."""
        for path in (self.path, self._temporary):
            with suppress(OSError):
                if path.lstat().st_ino == self._inode:
                    path.unlink()


def bind(server: grpc.aio.Server | grpc.Server, path: Path) -> BoundSocket:
    return _bind(lambda name: server.add_insecure_port(grpc_target(name)), path)


def bind_socket(listener: socket.socket, path: Path) -> BoundSocket:
    return _bind(lambda name: listener.bind(os.fspath(name)), path)


def _bind(bind_at: Callable[[Path], object], path: Path) -> BoundSocket:
    """Bind under a temporary name beside `path`, for the owner alone."""
    check_free(path)
    temporary = _temporary_name(path)
    umask = os.umask(0o077)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary.touch(exist_ok=False)  # grpcio wouldn't say why a bind failed
        temporary.unlink()
        bind_at(temporary)
        temporary.chmod(0o600)
        return BoundSocket(path, temporary, temporary.lstat().st_ino)
    except (OSError, RuntimeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"can't listen on {path}: {reason}") from error
    finally:
        os.umask(umask)


def _temporary_name(path: Path) -> Path:
    room = MAX_PATH_BYTES - len(os.fsencode(path.parent)) - 1
    while True:
        # Cut from the left, so that the random part survives where there is little room.
        candidate = path.with_name(f".criproxy-{secrets.token_hex(4)}"[-room:])
        if candidate != path and not os.path.lexists(candidate):
            return candidate
