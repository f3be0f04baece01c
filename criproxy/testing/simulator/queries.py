"""The calls that only look: versions, statuses, lists and statistics."""

import json
import time
from collections.abc import Mapping

from criproxy.cri.v1 import cri_pb2 as pb
from criproxy.relay.call import CallError, Code
from criproxy.testing.simulator.pods import Pods
from criproxy.testing.simulator.records import Container
from criproxy.testing.simulator.routes import Routes, Unary, cri


class Queries:
    def __init__(self, pods: Pods, runtime_name: str) -> None:
        self._sandboxes = pods.sandboxes
        self._containers = pods.containers
        self._version = pb.VersionResponse(
            version="0.1.0", runtime_name=runtime_name, runtime_version="simulated", runtime_api_version="v1"
        )

    def routes(self) -> Routes:
        return cri(
            Version=Unary(pb.Empty, lambda request: self._version),
            Status=Unary(pb.Empty, self._status),
            UpdateRuntimeConfig=Unary(pb.Empty, lambda request: None),
            PodSandboxStatus=Unary(pb.PodSandboxStatusRequest, self._sandbox_status),
            ListPodSandbox=Unary(pb.ListPodSandboxRequest, self._list_sandboxes),
            ContainerStatus=Unary(pb.IdRequest, self._container_status),
            ListContainers=Unary(pb.ListContainersRequest, self._list_containers),
            ContainerStats=Unary(pb.IdRequest, self._container_stats),
            ListContainerStats=Unary(pb.ListContainerStatsRequest, self._list_container_stats),
            PodSandboxStats=Unary(pb.IdRequest, self._sandbox_stats),
        )

    def _status(self, request: pb.Empty) -> pb.StatusResponse:
        conditions = [
            pb.RuntimeCondition(type=name, status=True) for name in ("RuntimeReady", "NetworkReady")
        ]
        return pb.StatusResponse(status=pb.RuntimeStatus(conditions=conditions))

    def _sandbox_status(self, request: pb.PodSandboxStatusRequest) -> pb.PodSandboxStatusResponse:
        sandbox = self._sandboxes.need(request.pod_sandbox_id)
        reply = pb.PodSandboxStatusResponse(status=sandbox.status)
        if request.verbose:
            reply.info["info"] = json.dumps({"config": {"linux": {"cgroup_parent": sandbox.cgroup_parent}}})
        return reply

    def _list_sandboxes(self, request: pb.ListPodSandboxRequest) -> pb.ListPodSandboxResponse:
        wanted, reply = request.filter, pb.ListPodSandboxResponse()
        for status in (sandbox.status for sandbox in self._sandboxes.select(wanted.id)):
            if wanted.HasField("state") and status.state != wanted.state.state:
                continue
            if _has_labels(status.labels, wanted.label_selector):
                reply.items.add(
                    id=status.id,
                    metadata=status.metadata,
                    state=status.state,
                    created_at=status.created_at,
                    labels=status.labels,
                    annotations=status.annotations,
                    runtime_handler=status.runtime_handler,
                )
        return reply

    def _container_status(self, request: pb.IdRequest) -> pb.ContainerStatusResponse:
        return pb.ContainerStatusResponse(status=self._containers.need(request.id).status)

    def _select(self, wanted: pb.ContainerFilter | pb.ContainerStatsFilter) -> list[Container]:
        return [
            container
            for container in self._containers.select(wanted.id)
            if container.sandbox.status.id.startswith(wanted.pod_sandbox_id)
            and _has_labels(container.status.labels, wanted.label_selector)
        ]

    def _list_containers(self, request: pb.ListContainersRequest) -> pb.ListContainersResponse:
        wanted, reply = request.filter, pb.ListContainersResponse()
        for container in self._select(wanted):
            status = container.status
            if not wanted.HasField("state") or status.state == wanted.state.state:
                reply.containers.add(
                    id=status.id,
                    pod_sandbox_id=container.sandbox.status.id,
                    metadata=status.metadata,
                    image=container.image,
                    image_ref=status.image_ref,
                    state=status.state,
                    created_at=status.created_at,
                    labels=status.labels,
                    annotations=status.annotations,
                )
        return reply

    def _container_stats(self, request: pb.IdRequest) -> pb.ContainerStatsResponse:
        container = self._containers.need(request.id)
        if not container.is_running:
            raise CallError(Code.UNKNOWN, f'no metrics for container "{request.id}", which is not running')
        return pb.ContainerStatsResponse(stats=_stats(container))

    def _list_container_stats(self, request: pb.ListContainerStatsRequest) -> pb.ListContainerStatsResponse:
        return pb.ListContainerStatsResponse(stats=map(_stats, self._select(request.filter)))

    def _sandbox_stats(self, request: pb.IdRequest) -> pb.PodSandboxStatsResponse:
        sandbox = self._sandboxes.need(request.id)
        status = sandbox.status
        total = pb.LinuxPodSandboxStats(
            containers=[_stats(each) for each in sandbox.containers if each.is_running]
        )
        total.cpu.timestamp = total.memory.timestamp = time.time_ns()
        for stats in total.containers:
            total.cpu.usage_core_nano_seconds.value += stats.cpu.usage_core_nano_seconds.value
            total.cpu.usage_nano_cores.value += stats.cpu.usage_nano_cores.value
            total.memory.working_set_bytes.value += stats.memory.working_set_bytes.value
        attributes = pb.PodSandboxAttributes(
            id=status.id, metadata=status.metadata, labels=status.labels, annotations=status.annotations
        )
        return pb.PodSandboxStatsResponse(stats=pb.PodSandboxStats(attributes=attributes, linux=total))


def _has_labels(labels: Mapping[str, str], wanted: Mapping[str, str]) -> bool:
    return all(labels.get(key) == value for key, value in wanted.items())


def _stats(container: Container) -> pb.ContainerStats:
    status = container.status
    stats = pb.ContainerStats(
        attributes=pb.ContainerAttributes(
            id=status.id, metadata=status.metadata, labels=status.labels, annotations=status.annotations
        )
    )
    if container.is_running:
        stats.cpu.CopyFrom(container.usage.cpu())
        stats.memory.timestamp = stats.cpu.timestamp
        stats.memory.working_set_bytes.value = container.usage.memory_bytes
    return stats
