"""The simulator's public face. All state belongs to its loop, and every method here hops over to that."""

import asyncio
import os
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Self, TypeVar, get_args

from criproxy.core.endpoints import socket_path
from criproxy.core.errors import UserError
from criproxy.cri.v1 import cri_pb2 as pb
from criproxy.relay.call import CallError, Code
from criproxy.testing.simulator.content import ContentStore
from criproxy.testing.simulator.crio import CrioImages
from criproxy.testing.simulator.events import ContainerEvents, EventMode, TaskEvents
from criproxy.testing.simulator.images import Images
from criproxy.testing.simulator.loop import LoopThread
from criproxy.testing.simulator.pods import Pods
from criproxy.testing.simulator.queries import Queries
from criproxy.testing.simulator.records import Container
from criproxy.testing.simulator.registry import DEFAULT_LAYER_BYTES, Blob, Image, Link, Offer
from criproxy.testing.simulator.routes import streamed_lists
from criproxy.testing.simulator.server import ReceivedCall, Server

_Result = TypeVar("_Result")


class SimulatedRuntime:
    """A CRI runtime on a unix socket, served from its own thread while the `with` block lasts.

    `events` is how GetContainerEvents behaves: "broadcast" (containerd 2), "steal" (1.7: each event goes to
    one subscriber), "none" (1.6: Unimplemented) or "ends" (CRI-O: the stream ends at once).
    `containerd_api` adds containerd's leases, content and task events, and its name.
    `sandbox_resize` implements UpdatePodSandboxResources.
    `list_streams` implements StreamContainers and the other lists' streams, as containerd 2.4 does.
    `max_downloads` caps the node's downloads, manifests included; containerd 2 has 3.
    `crio` gives it CRI-O's manner in place of containerd's API: its name, bare image IDs, short names from
    registry.example, no DELETED when a sandbox is removed, and after a restart each container's size at
    creation. With `download_dir` too, each pull has a folder of growing files there.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        events: EventMode = "broadcast",
        containerd_api: bool = True,
        sandbox_resize: bool = True,
        list_streams: bool = True,
        max_downloads: int | None = None,
        crio: bool = False,
        download_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        if events not in get_args(EventMode):
            raise UserError(f"events={events!r} is unknown; choose from {', '.join(get_args(EventMode))}")
        if max_downloads is not None and max_downloads < 1:
            raise UserError(f"max_downloads={max_downloads} allows no download; give at least 1, or None")
        self.path = socket_path(path)
        self.endpoint = f"unix://{self.path}"
        self._link = Link()
        self._store = ContentStore()
        self._images = (
            CrioImages(self._store, self._link, Path(download_dir) if download_dir else None)
            if crio
            else Images(self._store, self._link, leases=containerd_api, max_downloads=max_downloads)
        )
        self._events = ContainerEvents(events)
        tasks = TaskEvents()
        self._pods = Pods(self._images, self._events, tasks, sandbox_resize, crio)
        queries = Queries(self._pods, "cri-o" if crio else "containerd" if containerd_api else "simulator")
        routes = self._images.routes() | self._events.routes() | self._pods.routes() | queries.routes()
        if containerd_api and not crio:
            routes |= self._store.routes() | tasks.routes()
        if list_streams:
            routes |= streamed_lists(routes)
        self._server = Server(self.path, routes)
        self._thread: LoopThread | None = None

    def __enter__(self) -> Self:
        if self._thread is not None:
            raise UserError("the simulated runtime is already running")
        self._thread = LoopThread("simulated-runtime")
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()
        self._entered().close()
        self._thread = None

    def stop(self) -> None:
        """Cut every call and leave the socket, as in a restart. Containers live on, and can still exit."""
        self._entered().run(self._server.stop())

    def start(self) -> None:
        """Come back after `stop`, with pods, images and leases. Events from before are lost."""
        if not self._server.is_serving:
            self._call(self._events.forget_backlog)
            self._call(self._pods.restart)
            self._entered().run(self._server.start())

    # Controls

    def define_image(
        self,
        reference: str,
        layers: Sequence[int] = (DEFAULT_LAYER_BYTES,),
        *,
        shared: Mapping[str, int] | None = None,
        multi_arch: bool = False,
        present: bool = False,
        credentials: tuple[str, str] | None = None,
        error: str | None = None,
        resumable: bool = True,
        resolve_seconds: float = 0.0,
        unpack_seconds: float = 0.0,
    ) -> None:
        """Say what a pull of `reference` finds. Any image that isn't defined has one layer of 1 MiB.

        `layers` are sizes in bytes. `shared` layers, by name, lie under them, and are the same in every
        image that names them. `present` puts the image on the node at once. `credentials` are the user name
        and password that a pull must bring. `error` fails pulls with that text: as NotFound if it ends in
        "not found", otherwise as Unknown. Unless `resumable`, an interrupted layer starts over.
        """
        reference = self._images.complete(reference)
        sizes = {**(shared or {}), **{f"{reference} {index}": size for index, size in enumerate(layers)}}
        if not all(isinstance(size, int) and size >= 0 for size in sizes.values()):
            raise UserError(
                f"{reference}: layer sizes are whole numbers of bytes, not {list(sizes.values())}"
            )
        image = Image.build(reference, [Blob.layer(name, size) for name, size in sizes.items()], multi_arch)
        failure = None
        if error is not None:
            failure = CallError(Code.NOT_FOUND if error.endswith("not found") else Code.UNKNOWN, error)
        offer = Offer(image, credentials, failure, resumable, resolve_seconds, unpack_seconds)
        self._call(lambda: self._images.offer(reference, offer))
        if present:
            self._call(lambda: self._store.add_image(reference, image))

    def set_link_rate(self, bytes_per_second: float) -> None:
        """The rate that all layers share; `math.inf` at first. 0 freezes layers, but manifests arrive."""
        if not bytes_per_second >= 0:
            raise UserError(f"a link's rate is 0 or more bytes a second, not {bytes_per_second}")
        self._call(lambda: setattr(self._link, "bytes_per_second", bytes_per_second))

    def exit_container(self, container_id: str, exit_code: int = 0, *, after_seconds: float = 0.0) -> None:
        """Make a container's process end. If it hasn't started yet, the seconds count from its start."""
        if not 0 <= exit_code <= 255:
            raise UserError(f"an exit code is from 0 to 255, not {exit_code}")
        self._entered().call(lambda: self._pods.exit(self._container(container_id), exit_code, after_seconds))

    def set_usage(
        self, container_id: str, *, cpu_cores: float | None = None, memory_bytes: int | None = None
    ) -> None:
        """What statistics report from now on. A container starts with 0.01 cores and 8 MiB."""
        if min(cpu_cores or 0, memory_bytes or 0) < 0:
            raise UserError(f"usage can't be negative: cpu_cores={cpu_cores}, memory_bytes={memory_bytes}")

        def change() -> None:
            usage = self._container(container_id).usage
            usage.cpu()
            usage.cpu_cores = usage.cpu_cores if cpu_cores is None else cpu_cores
            usage.memory_bytes = usage.memory_bytes if memory_bytes is None else int(memory_bytes)

        self._call(change)

    def emit_events(self, container_id: str, count: int, *, per_second: float | None = None) -> None:
        """Repeat a container's STARTED event, each with a later `created_at`. Returns after the last."""

        async def emit() -> None:
            container, started = self._container(container_id), time.monotonic()
            for index in range(count):
                await asyncio.sleep(started + index / per_second - time.monotonic() if per_second else 0)
                self._pods.announce(pb.CONTAINER_STARTED_EVENT, container.status.id, container.sandbox)

        self._entered().run(emit())

    # Observations

    def calls(self, method: str | None = None) -> list[ReceivedCall]:
        """The last 10,000 calls as they arrived, oldest first; or those of them that are of one method."""
        return self._call(lambda: [call for call in self._server.calls if method in (None, call.method)])

    @property
    def pulls_in_flight(self) -> list[str]:
        """The images, as they were asked for, in order of arrival."""
        return self._call(lambda: list(self._images.in_flight))

    @property
    def peak_pulls(self) -> int:
        """The most pulls that were ever in flight at once."""
        return self._call(lambda: self._images.peak_in_flight)

    @property
    def bytes_fetched(self) -> int:
        """The layer bytes that have crossed the link, those that were fetched twice included."""
        return self._call(lambda: self._link.bytes_carried)

    @property
    def leases(self) -> dict[str, dict[str, str]]:
        """Each lease's labels, by its ID. A pull that names no lease has an unlabelled one while it lasts."""
        return self._call(lambda: {name: dict(each.view.labels) for name, each in self._store.leases.items()})

    @property
    def event_subscribers(self) -> int:
        """How many GetContainerEvents streams are open."""
        return self._call(lambda: len(self._events.subscribers))

    def _entered(self) -> LoopThread:
        if self._thread is None:
            raise UserError("the simulated runtime isn't running; use it in a `with` block")
        return self._thread

    def _call(self, function: Callable[[], _Result]) -> _Result:
        return function() if self._thread is None else self._thread.call(function)

    def _container(self, container_id: str) -> Container:
        if (container := self._pods.containers.find(container_id)) is None:
            raise UserError(f"the simulated runtime has no container {container_id!r}")
        return container
