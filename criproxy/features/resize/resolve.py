"""Finds out whom an update is for and what it changes. The runtime is asked only if a policy may care."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from criproxy.core.subject import NOBODY, Subject
from criproxy.cri.client import LookupFailed
from criproxy.cri.images import is_image_id
from criproxy.cri.subjects import images_of
from criproxy.cri.v1 import cri_pb2 as cri
from criproxy.features.base import Context
from criproxy.features.resize.judge import Judge
from criproxy.features.resize.ledger import Ledger
from criproxy.features.resize.policy import ResizePolicy, Scope
from criproxy.features.resize.records import MAX_NAME, PodRecord
from criproxy.features.resize.rollback import Step
from criproxy.features.resize.sizes import UNKNOWN, size_after, stated_size, whole_size
from criproxy.features.resize.verdicts import Resize
from criproxy.relay.call import Code


@dataclass(slots=True)
class Case:
    """Filled in as far as the resolver gets."""

    scope: Scope
    step: Step
    #: Those that match; or, while the subject is unknown, all that might.
    policies: Sequence[ResizePolicy]
    subject: Subject | None = None
    #: Empty if unknown.
    sandbox_id: str = ""
    container_id: str | None = None
    #: What stopped the resolver.
    failure: LookupFailed | None = None

    @property
    def resize(self) -> Resize:
        return Resize(self.scope, self.subject or NOBODY, self.step.old, self.step.new)

    @property
    def patience_seconds(self) -> float:
        return max([policy.spec.timeout for policy in self.policies])

    @property
    def why_no_old_size(self) -> str:
        if self.failure:
            return f"the runtime answered {self.failure}"
        if self.scope == "Pod":
            return "criproxy has not seen this pod's size"
        return "the runtime doesn't report the container's resources"


class Resolver:
    def __init__(self, context: Context, ledger: Ledger, judge: Judge) -> None:
        self._runtime = context.runtime
        self._directory = context.directory
        self._ledger = ledger
        self._judge = judge
        self._labels_settled = asyncio.Event()
        if context.settings.kubeconfig:
            context.pods.on_change(lambda _: self._labels_settled.set())
        else:
            self._labels_settled.set()

    async def container(self, container_id: str, update: cri.LinuxContainerResources) -> Case:
        stated = stated_size(update)
        case = Case("Container", Step("?", UNKNOWN, stated), self._judge.policies["Container"])
        case.container_id, images = container_id, tuple[str, ...]()
        if found := self._ledger.find_container(container_id):
            case.sandbox_id, name, record = found
            case.step = Step(name, record.size, stated.over(record.size))
            images = record.images
        await self._look_up(case, container_id, update, images)
        return case

    async def pod(self, sandbox_id: str, update: cri.LinuxContainerResources) -> Case:
        record = self._ledger.get(sandbox_id) or PodRecord()
        case = Case("Pod", record.pod_step(stated_size(update)), self._judge.policies["Pod"])
        case.sandbox_id = sandbox_id
        if case.step.fields:
            await self._look_up(case, sandbox_id, update)
        return case

    async def _look_up(
        self, case: Case, any_id: str, update: cri.LinuxContainerResources, images: tuple[str, ...] = ()
    ) -> None:
        if not case.policies:
            return
        await self._wait_for_labels(case)
        try:
            async with asyncio.timeout(case.patience_seconds) as limit:
                if case.scope == "Pod":
                    case.subject = await self._directory.sandbox(any_id)
                else:
                    case.subject = await self._identify(any_id, images)
                case.policies = self._judge.matching(case.scope, case.subject)
                if not case.policies:
                    return
                limit.reschedule(asyncio.get_running_loop().time() + case.patience_seconds)
                if case.scope == "Pod":
                    # Only so that a sandbox that is gone, or a runtime that is down, gets no decline.
                    await self._runtime.sandbox_status(any_id)
                else:
                    await self._read_container(case, case.subject, any_id, update)
        except LookupFailed as error:
            case.failure = error
        except TimeoutError:
            case.failure = LookupFailed(Code.DEADLINE_EXCEEDED, "timed out")

    async def _identify(self, container_id: str, images: tuple[str, ...]) -> Subject:
        """The image is the same whether or not this process saw the container's creation."""
        subject = await self._directory.container(container_id)
        if not images and subject.image and is_image_id(subject.image):
            with suppress(LookupFailed):
                status = await self._runtime.container_status(container_id)
                images = images_of(cri.ImageSpec(image=subject.image), status.image)
        return replace(subject, images=images) if images else subject

    async def _wait_for_labels(self, case: Case) -> None:
        """The kubelet retries as soon as a restarted proxy listens, which is before the pods are listed.

        A sandbox's old labels could then lift a decline. An API server that is down is waited for only once.
        """
        if self._labels_settled.is_set() or not any(policy.spec.needs_labels for policy in case.policies):
            return
        with suppress(TimeoutError):
            await asyncio.wait_for(self._labels_settled.wait(), case.patience_seconds)
        self._labels_settled.set()

    async def _read_container(
        self, case: Case, subject: Subject, container_id: str, update: cri.LinuxContainerResources
    ) -> None:
        name = (subject.container or "?")[:MAX_NAME]
        # What we saw last may be stale, so a verdict rests on the runtime's word or on none.
        case.step = Step(name, UNKNOWN, stated_size(update))
        status = await self._runtime.container_status(container_id)
        if status.resources.HasField("linux"):
            current = status.resources.linux
            case.step = Step(name, whole_size(current), size_after(current, update))
        if not case.sandbox_id and case.step.fields:
            for listed in await self._runtime.containers(cri.ContainerFilter(id=container_id)):
                if listed.id.startswith(container_id):
                    case.sandbox_id, case.container_id = listed.pod_sandbox_id, listed.id
