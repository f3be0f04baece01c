"""Containers that are created anew while a resize stands declined.

The kubelet creates a container at the size in the pod's spec, whatever became of the resize. If a decline
stopped it before it raised the CPU quota of the pod's cgroup, cgroup v1 refuses the container's larger
quota at every start from then on. The rescue lowers that one field to what the pod's cgroup allows.
cgroup v2 starts the container and caps it in silence, which is reported.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from criproxy.core.cgroups import relative_path
from criproxy.core.subject import Subject
from criproxy.core.text import safe
from criproxy.cri.client import decode
from criproxy.cri.subjects import id_in, images_of, pod_of
from criproxy.cri.v1 import cri_pb2 as cri
from criproxy.features.resize import cgroups
from criproxy.features.resize.images import is_name
from criproxy.features.resize.ledger import Ledger
from criproxy.features.resize.notices import ContainerCapped, ContainerRescued, RestartedAtDeclinedSize
from criproxy.features.resize.records import MAX_IMAGE, MAX_NAME, Declined, Hold, PodRecord
from criproxy.features.resize.sizes import (
    DEFAULT_PERIOD_MICROSECONDS,
    Size,
    cores_of_quota,
    describe_change,
    stated_size,
    whole_size,
)
from criproxy.features.resize.stops import Stops
from criproxy.notices.bus import Notices
from criproxy.notices.cluster import ClusterEvent
from criproxy.policy.quantities import format_cpu
from criproxy.relay.call import Call, CallError, Forward, Reply


class Restarts:
    def __init__(
        self, notices: Notices, ledger: Ledger, stops: Stops, clock: Callable[[], float], cgroup_root: Path
    ) -> None:
        self._notices = notices
        self._ledger = ledger
        self._stops = stops
        self._clock = clock
        self._cgroup_root = cgroup_root

    async def create(self, call: Call, forward: Forward) -> Reply:
        request = decode(cri.CreateContainerRequest, call.request)
        if request is None or not (name := request.config.metadata.name[:MAX_NAME]):
            return await forward(call)
        record = self._ledger.get(request.pod_sandbox_id)
        hold = self._hold_quota(request, record, name) if record and record.ever_declined else None
        if hold and not hold.by_pod:
            call.notes["resize"] = "Rescued"
            call = replace(call, request=request.SerializeToString())  # unknown fields are written back
        try:
            reply = await forward(call)
        except CallError as error:  # some runtimes make the cgroup here, others at the start
            if _refuses_quota(error) and record and (container := record.containers.get(name)):
                if not container.quota_refused:
                    container.earlier_cpu_limit, container.quota_refused = container.size.cpu_limit, True
                self._ledger.keep(request.pod_sandbox_id)
            raise
        if created := decode(cri.IdRequest, reply.body):
            self._created(request, name, created.id, hold)
        return reply

    async def start(self, call: Call, forward: Forward) -> Reply:
        """Where the pod's cgroup is hidden from us, a failed start is the sign that a rescue is needed."""
        try:
            return await forward(call)
        except CallError as error:
            if _refuses_quota(error) and (found := self._ledger.find_container(id_in(call) or "?")):
                sandbox_id, _, container = found
                container.quota_refused = True
                self._ledger.keep(sandbox_id)
            raise
        finally:
            self._stops.started(id_in(call) or "")

    def warnings(self) -> Iterator[str]:
        for pod in self._ledger:
            for name, container in pod.containers.items():
                if container.hold:
                    yield f"{pod.name}: {_describe_hold(name, container.hold)}"
                if container.bypassed:
                    yield f"{pod.name}: {_describe_bypass(name, container.bypassed)}; resize it back"

    def _hold_quota(self, request: cri.CreateContainerRequest, record: PodRecord, name: str) -> Hold | None:
        """Lower the quota in `request`, if the container couldn't start with it."""
        resources = request.config.linux.resources
        asked, period = resources.cpu_quota, resources.cpu_period or DEFAULT_PERIOD_MICROSECONDS
        limits = self._pod_limits(request)
        allowed = limits.largest_quota(period)
        container = record.containers.get(name)
        if allowed is None and container and container.quota_refused and container.earlier_cpu_limit:
            allowed = container.earlier_cpu_limit * period
        if allowed is None or asked <= allowed:
            return None
        if not limits.is_v2:
            resources.cpu_quota = round(allowed)
        return Hold(cores_of_quota(asked, period), cores_of_quota(round(allowed), period), limits.is_v2)

    def _pod_limits(self, request: cri.CreateContainerRequest) -> cgroups.Limits:
        return cgroups.read_limits(
            self._cgroup_root, relative_path(request.sandbox_config.linux.cgroup_parent)
        )

    def _lift_limits(self, request: cri.CreateContainerRequest, record: PodRecord, size: Size) -> None:
        """One container without a limit leaves its pod with none, whatever sum the sandbox came with.

        An ephemeral container doesn't, and only the pod's cgroup tells it from the others.
        """
        for name in ("cpu_limit", "memory_limit"):
            disagree = size[name] == math.inf and (record.size[name] or math.inf) < math.inf
            if disagree and stated_size(self._pod_limits(request).values)[name] in (None, math.inf):
                record.size = replace(record.size, **{name: math.inf})

    def _created(
        self, request: cri.CreateContainerRequest, name: str, new_id: str, hold: Hold | None
    ) -> None:
        subject = Subject(pod_of(request.sandbox_config), name, images_of(request.config.image))
        record = self._ledger.open(request.pod_sandbox_id, subject.pod)
        size = whole_size(request.config.linux.resources)
        self._lift_limits(request, record, size)
        bypassed = record.created(name, new_id, size, hold, self._clock())
        # Where the kubelet gave only an ID, the runtime knows more than we do.
        named = is_name(request.config.image.user_specified_image or request.config.image.image)
        record.container(name).images = tuple(each[:MAX_IMAGE] for each in subject.images) if named else ()
        self._ledger.keep(request.pod_sandbox_id)
        if hold:
            asked, given = format_cpu(hold.asked), format_cpu(hold.given)
            notice = ContainerCapped if hold.by_pod else ContainerRescued
            self._notices.publish(notice(subject=subject, asked_cpu_limit=asked, given_cpu_limit=given))
            self._warn(
                subject, "ResizeCapped" if hold.by_pod else "ResizeRescued", _describe_hold(name, hold)
            )
        if bypassed:
            self._notices.publish(
                RestartedAtDeclinedSize(
                    subject=subject,
                    scope="Container",
                    change=describe_change(bypassed.old, bypassed.new),
                    policy=bypassed.policy,
                    reason="the container restarted at the declined size",
                )
            )
            self._warn(subject, "ResizeBypassed", _describe_bypass(name, bypassed))

    def _warn(self, subject: Subject, reason: str, message: str) -> None:
        if subject.pod:
            key = f"{reason}-{subject.container}"
            self._notices.publish(
                ClusterEvent(pod=subject.pod, key=key, reason=reason, message=message, warning=True)
            )


def _refuses_quota(error: CallError) -> bool:
    return "cpu.cfs_quota_us" in error.message and "invalid argument" in error.message


def _describe_hold(name: str, hold: Hold) -> str:
    if hold.by_pod:
        return (
            f"container {safe(name)} has a CPU limit of {format_cpu(hold.asked)}, but a declined resize left "
            f"its pod capped at {format_cpu(hold.given)}; resize its CPU alone, or recreate the pod"
        )
    return (
        f"container {safe(name)} was rescued: its CPU quota is held to {format_cpu(hold.given)} instead of "
        f"{format_cpu(hold.asked)}, because a declined resize left the pod's cgroup too small for it to "
        "start; resize its CPU alone, or recreate the pod"
    )


def _describe_bypass(name: str, declined: Declined) -> str:
    change = describe_change(declined.old, declined.new)
    return (
        f"container {safe(name)} restarted at a size that ResizePolicy {declined.policy} declined ({change})"
    )
