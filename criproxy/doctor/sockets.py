"""Asks a CRI socket who is there. No probe changes anything.

The event stream isn't probed: on containerd a subscriber takes events away from others.
"""

import errno
import os
import socket
import stat
import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from google.protobuf.message import Message

from criproxy.cri.client import LookupFailed, RuntimeClient
from criproxy.cri.containerd.v1 import leases_pb2
from criproxy.cri.v1 import cri_pb2 as cri
from criproxy.node.root import Root
from criproxy.relay.call import Code, Metadata
from criproxy.relay.upstream import Upstream
from criproxy.runtimes.base import is_unimplemented

PROBE_SECONDS = 5.0
_NO_SUCH_ID = "criproxy-doctor-no-such-id"


@dataclass(frozen=True)
class Access:
    mode: int
    owner: int


@dataclass(kw_only=True)
class Socket:
    #: As the node spells it, and without symlinks.
    path: Path
    real_path: Path
    #: None if it isn't there.
    access: Access | None = None
    folder_access: Access | None = None
    #: Why it didn't answer.
    problem: str | None = None
    is_forbidden: bool = False
    #: The process that listens, if this one can see it.
    listener_pid: int | None = None
    runtime_name: str = ""
    runtime_version: str = ""
    #: None if that wasn't asked, or not answered.
    has_leases: bool | None = None
    resizes_pods: bool | None = None

    @property
    def is_listening(self) -> bool:
        return self.listener_pid is not None


def look_at(root: Root, path: Path) -> Socket:
    """What the file itself tells."""
    found, location = Socket(path=path, real_path=root.resolve(path)), root.locate(path)
    with _noting_trouble(found):
        own, folder = location.stat(), location.parent.stat()
        if not stat.S_ISSOCK(own.st_mode):
            raise OSError(errno.ENOTSOCK, "Not a socket")
        found.access = Access(stat.S_IMODE(own.st_mode), own.st_uid)
        found.folder_access = Access(stat.S_IMODE(folder.st_mode), folder.st_uid)
    return found


@contextmanager
def reach(root: Root, path: Path) -> Iterator[tuple[Socket, Path | None]]:
    """The socket, and if something listens there, a path to dial while the block lasts."""
    found, short = look_at(root, path), None
    with ExitStack() as stack:
        if not found.problem:
            with _noting_trouble(found):
                descriptor = os.open(root.locate(path), os.O_PATH)
                stack.callback(os.close, descriptor)
                short = Path(f"/proc/self/fd/{descriptor}")  # under a root, the path may be too long to dial
                found.listener_pid = _listener_pid(short)
        yield found, short if found.is_listening else None


@contextmanager
def _noting_trouble(found: Socket) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        found.problem = (error.strerror or "No answer").lower()
        found.is_forbidden = isinstance(error, PermissionError)


async def probe(root: Root, path: Path, *, abilities: bool = False) -> Socket:
    with reach(root, path) as (found, short):
        if short:
            await _ask(Upstream(short), found, abilities)
    return found


def _listener_pid(path: Path) -> int:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(PROBE_SECONDS)
        connection.connect(os.fspath(path))
        pid: int = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
    return pid


async def _ask(upstream: Upstream, found: Socket, abilities: bool) -> None:
    client = RuntimeClient(upstream, upstream)
    try:
        try:
            version = await client.version(PROBE_SECONDS)
            found.runtime_name, found.runtime_version = version.runtime_name, version.runtime_version
        except LookupFailed as error:
            if error.code is not Code.UNIMPLEMENTED:
                raise
            await client.call("ImageFsInfo", cri.Empty(), cri.Empty)  # an image service has no Version
        if abilities:
            leases = leases_pb2.ListRequest(filters=[f"id=={_NO_SUCH_ID}"])
            namespace = (("containerd-namespace", "k8s.io"),)
            found.has_leases = await _offers(
                client, "/containerd.services.leases.v1.Leases/List", leases, namespace
            )
            resize = cri.UpdatePodSandboxResourcesRequest(pod_sandbox_id=_NO_SUCH_ID)
            found.resizes_pods = await _offers(client, "UpdatePodSandboxResources", resize)
    except LookupFailed as error:
        found.problem = f"its answer to a CRI call is {error.code.label}"
    finally:
        await upstream.close()


async def _offers(
    client: RuntimeClient, method: str, request: Message, metadata: Metadata = ()
) -> bool | None:
    try:
        await client.call(method, request, cri.Empty, metadata=metadata, timeout_seconds=PROBE_SECONDS)
    except LookupFailed as error:
        if error.code in (Code.UNAVAILABLE, Code.DEADLINE_EXCEEDED):
            return None
        return not is_unimplemented(error.code, error.message)
    return True
