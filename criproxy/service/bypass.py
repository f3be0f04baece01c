"""The daemon's side of its agreement with systemd/failover.sh."""

import asyncio
import fcntl
import os
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path

RUN_FOLDER = Path("/run/criproxy")
#: A second name that the kubelet's socket has while the bypass serves it.
BYPASS_SOCKET = RUN_FOLDER / "bypass.sock"
IMAGES_SOCKET = RUN_FOLDER / "images.sock"
_LOCK_TRIES = 50
_LOCK_PAUSE_SECONDS = 0.01


def is_bypassed(listen: Path, bypass: Path | None = BYPASS_SOCKET) -> bool:
    """Whether the kubelet's socket is the plain relay's at the moment."""
    with suppress(OSError):
        return bypass is not None and listen.samefile(bypass)
    return False


@asynccontextmanager
async def keeping_bypass_out(listen: Path, bypass: Path | None) -> AsyncIterator[None]:
    """End the bypass, and hold a shared lock on the socket's folder. The script needs an exclusive one.

    The script holds its lock for an instant. Whatever else keeps us from ours doesn't keep us from serving.
    """
    with ExitStack() as stack:
        with suppress(OSError):
            listen.parent.mkdir(0o700, parents=True, exist_ok=True)
            folder = os.open(listen.parent, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, folder)
            for _ in range(_LOCK_TRIES):
                with suppress(BlockingIOError):
                    fcntl.flock(folder, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    break
                await asyncio.sleep(_LOCK_PAUSE_SECONDS)
        if bypass and is_bypassed(listen, bypass):
            with suppress(OSError):
                bypass.unlink()
        yield
