"""The lives of sandboxes and containers, with containerd's codes. Stopping and removing are idempotent."""

import asyncio
import secrets
import time

from criproxy.cri.v1 import cri_pb2 as pb
from criproxy.relay.call import CallError, Code
from criproxy.testing.simulator.events import ContainerEvents, TaskEvents
from criproxy.testing.simulator.images import Images
from criproxy.testing.simulator.records import Container, Sandbox, Table
from criproxy.testing.simulator.routes import Routes, Unary, cri

_KILLED = 137


class Pods:
    def __init__(
        self, images: Images, events: ContainerEvents, tasks: TaskEvents, sandbox_resize: bool, crio: bool
    ) -> None:
        self.sandboxes: Table[Sandbox] = Table("sandbox")
        self.containers: Table[Container] = Table("container")
        self._images = images
        self._events = events
        self._tasks = tasks
        self._sandbox_resize = sandbox_resize
        self._is_crio = crio
        self._last_ns = 0

    def routes(self) -> Routes:
        routes = cri(
            RunPodSandbox=Unary(pb.RunPodSandboxRequest, self._run_sandbox),
            StopPodSandbox=Unary(pb.IdRequest, self._stop_sandbox),
            RemovePodSandbox=Unary(pb.IdRequest, self._remove_sandbox),
            CreateContainer=Unary(pb.CreateContainerRequest, self._create_container),
            StartContainer=Unary(pb.IdRequest, self._start_container),
            StopContainer=Unary(pb.StopContainerRequest, self._stop_container),
            RemoveContainer=Unary(pb.IdRequest, self._remove_container),
            UpdateContainerResources=Unary(pb.UpdateContainerResourcesRequest, self._resize_container),
        )
        if self._sandbox_resize:
            routes |= cri(UpdatePodSandboxResources=Unary(pb.IdRequest, self._resize_sandbox))
        return routes

    def exit(self, container: Container, exit_code: int, after_seconds: float = 0.0) -> None:
        """If the container hasn't started yet, the seconds count from its start."""
        if container.status.state == pb.CONTAINER_CREATED:
            container.fate = (after_seconds, exit_code)
        elif after_seconds > 0:
            asyncio.get_running_loop().call_later(after_seconds, self._end, container, exit_code)
        else:
            self._end(container, exit_code)

    def restart(self) -> None:
        for container in self.containers.values() if self._is_crio else ():
            container.status.resources.linux.CopyFrom(container.first_size)

    def announce(self, kind: pb.ContainerEventType.ValueType, subject_id: str, sandbox: Sandbox) -> None:
        self._events.publish(
            pb.ContainerEventResponse(
                container_id=subject_id,
                container_event_type=kind,
                created_at=self._now_ns(),
                pod_sandbox_status=sandbox.status,
                containers_statuses=[container.status for container in sandbox.containers],
            )
        )

    def _now_ns(self) -> int:
        """Never the same twice, because the kubelet orders events by their time."""
        self._last_ns = max(time.time_ns(), self._last_ns + 1)
        return self._last_ns

    def _run_sandbox(self, request: pb.RunPodSandboxRequest) -> pb.RunPodSandboxResponse:
        config = request.config
        if not config.HasField("metadata"):
            raise CallError(Code.UNKNOWN, "sandbox config must include metadata")
        _check_name_is_free("sandbox", config.metadata, [other.status for other in self.sandboxes.values()])
        status = pb.PodSandboxStatus(
            id=secrets.token_hex(32),
            metadata=config.metadata,
            state=pb.SANDBOX_READY,
            created_at=self._now_ns(),
            labels=config.labels,
            annotations=config.annotations,
            runtime_handler=request.runtime_handler,
        )
        sandbox = self.sandboxes[status.id] = Sandbox(status, config.linux.cgroup_parent)
        self._tasks.created(status.id)
        self._tasks.started(status.id)
        self.announce(pb.CONTAINER_CREATED_EVENT, status.id, sandbox)
        self.announce(pb.CONTAINER_STARTED_EVENT, status.id, sandbox)
        return pb.RunPodSandboxResponse(pod_sandbox_id=status.id)

    def _stop_sandbox(self, request: pb.IdRequest) -> None:
        sandbox = self.sandboxes.find(request.id)
        if sandbox is None or sandbox.status.state != pb.SANDBOX_READY:
            return
        for container in sandbox.containers:
            self._end(container, _KILLED)
        sandbox.status.state = pb.SANDBOX_NOTREADY
        self._tasks.exited(sandbox.status.id, _KILLED)
        self.announce(pb.CONTAINER_STOPPED_EVENT, sandbox.status.id, sandbox)

    def _remove_sandbox(self, request: pb.IdRequest) -> None:
        if (sandbox := self.sandboxes.find(request.id)) is None:
            return
        self._stop_sandbox(request)
        for container in list(sandbox.containers):
            self._remove_container(pb.IdRequest(id=container.status.id), quietly=self._is_crio)
        del self.sandboxes[sandbox.status.id]
        self._tasks.deleted(sandbox.status.id)
        if not self._is_crio:
            self.announce(pb.CONTAINER_DELETED_EVENT, sandbox.status.id, sandbox)

    def _resize_sandbox(self, request: pb.IdRequest) -> None:
        """The pod's cgroup is the kubelet's to write, so there is nothing to keep."""
        self.sandboxes.need(request.id)

    def _create_container(self, request: pb.CreateContainerRequest) -> pb.CreateContainerResponse:
        sandbox, config = self.sandboxes.need(request.pod_sandbox_id), request.config
        if not config.HasField("metadata"):
            raise CallError(Code.UNKNOWN, "container config must include metadata")
        _check_name_is_free("container", config.metadata, [other.status for other in sandbox.containers])
        if (image := self._images.find(config.image.image)) is None:
            raise CallError(Code.NOT_FOUND, f'failed to resolve image "{config.image.image}": not found')
        status = pb.ContainerStatus(
            id=secrets.token_hex(32),
            metadata=config.metadata,
            state=pb.CONTAINER_CREATED,
            created_at=self._now_ns(),
            image=pb.ImageSpec(image=[*image.repo_tags, *image.repo_digests][0]),
            image_ref=image.repo_digests[0],
            labels=config.labels,
            annotations=config.annotations,
            resources=pb.ContainerResources(linux=config.linux.resources),
        )
        container = self.containers[status.id] = Container(
            status, sandbox, config.image, config.linux.resources
        )
        sandbox.containers.append(container)
        self._tasks.created(status.id)
        self.announce(pb.CONTAINER_CREATED_EVENT, status.id, sandbox)
        return pb.CreateContainerResponse(container_id=status.id)

    def _start_container(self, request: pb.IdRequest) -> None:
        container = self.containers.need(request.id)
        status, sandbox = container.status, container.sandbox
        if status.state != pb.CONTAINER_CREATED:
            state = pb.ContainerState.Name(status.state)
            raise CallError(Code.UNKNOWN, f'failed to start container "{status.id}": it is in {state} state')
        if sandbox.status.state != pb.SANDBOX_READY:
            # As in containerd, a failed start leaves an exited container and makes no event.
            status.state, status.finished_at, status.exit_code = pb.CONTAINER_EXITED, self._now_ns(), 128
            status.reason, status.message = (
                "StartError",
                f'sandbox container "{sandbox.status.id}" is not running',
            )
            raise CallError(Code.UNKNOWN, status.message)
        status.state, status.started_at = pb.CONTAINER_RUNNING, self._now_ns()
        self._tasks.started(status.id)
        self.announce(pb.CONTAINER_STARTED_EVENT, status.id, sandbox)
        if container.fate:
            after_seconds, exit_code = container.fate
            self.exit(container, exit_code, after_seconds)

    def _stop_container(self, request: pb.StopContainerRequest) -> None:
        if container := self.containers.find(request.container_id):
            self._end(container, 0 if request.timeout > 0 else _KILLED)

    def _remove_container(self, request: pb.IdRequest, *, quietly: bool = False) -> None:
        if (container := self.containers.find(request.id)) is None:
            return
        self._end(container, _KILLED)
        del self.containers[container.status.id]
        container.sandbox.containers.remove(container)
        self._tasks.deleted(container.status.id)
        if not quietly:
            self.announce(pb.CONTAINER_DELETED_EVENT, container.status.id, container.sandbox)

    def _resize_container(self, request: pb.UpdateContainerResourcesRequest) -> None:
        # A merge skips zeros, and in the CRI zero means unchanged.
        self.containers.need(request.container_id).status.resources.linux.MergeFrom(request.linux)

    def _end(self, container: Container, exit_code: int) -> None:
        if not container.is_running:
            return
        status = container.status
        status.state, status.finished_at, status.exit_code = pb.CONTAINER_EXITED, self._now_ns(), exit_code
        status.reason = "Error" if exit_code else "Completed"
        self._tasks.exited(status.id, exit_code)
        self.announce(pb.CONTAINER_STOPPED_EVENT, status.id, container.sandbox)


def _check_name_is_free(
    noun: str,
    metadata: pb.PodSandboxMetadata | pb.ContainerMetadata,
    others: list[pb.PodSandboxStatus] | list[pb.ContainerStatus],
) -> None:
    for other in others:
        if other.metadata == metadata:
            name = f"{metadata.name}_{metadata.attempt}"
            raise CallError(
                Code.FAILED_PRECONDITION,
                f'failed to reserve {noun} name "{name}": it is reserved for "{other.id}"',
            )
