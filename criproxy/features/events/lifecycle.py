"""How far one sandbox or container has come, and the steps that take it further. No I/O."""

from dataclasses import dataclass, field
from typing import NamedTuple

from criproxy.core.subject import Subject
from criproxy.core.text import safe
from criproxy.cri.v1 import cri_pb2 as cri
from criproxy.features.events.statuses import kept
from criproxy.features.events.values import MAX_NAME, STEPS, Change, Stage, container_named, has_image_name

_MAX_EXIT_CODE = 2**31 - 1


class Exit(NamedTuple):
    code: int
    at_ns: int


@dataclass(slots=True)
class Lifecycle:
    id: str
    sandbox_id: str
    subject: Subject
    attempt: int | None = None
    told: Stage = Stage.NOTHING
    #: Known to have started. A container whose start failed stops without that.
    ran: bool = False
    #: How its process ended, as the runtime's task events told it.
    exit: Exit | None = None
    #: The last ContainerStatus that was read, until it is told as stopped.
    _status: bytes = field(default=b"", repr=False)

    def advance(self, stage: Stage, status: cri.ContainerStatus | None = None) -> list[Change]:
        """Move on to `stage`, and return the steps on the way."""
        self.ran |= stage is Stage.STARTED or (status is not None and _has_run(status))
        steps = [step for step in STEPS.values() if self.told < step <= stage]
        self.told = max(self.told, stage)
        if not self.ran:
            never = (Stage.STARTED,) if stage is Stage.STOPPED else (Stage.STARTED, Stage.STOPPED)
            steps = [step for step in steps if step not in never]
        return [self.change(step, status) for step in steps]

    def keep(self, status: cri.ContainerStatus | None) -> None:
        self._status = kept(status) if status and self.told < Stage.STOPPED else b""

    def change(self, stage: Stage, status: cri.ContainerStatus | None) -> Change:
        last_status = self._pieced_together() if status is None and stage is not Stage.DELETED else None
        status = status or last_status
        if status and status.image.image and not has_image_name(self.subject):
            self.subject = container_named(self.subject.pod, status)
        exit_code, reason, finished_ns = None, "", 0
        if stage is Stage.STOPPED and status and status.state == cri.CONTAINER_EXITED:
            exit_code, reason, finished_ns = (
                status.exit_code,
                safe(status.reason, MAX_NAME),
                status.finished_at,
            )
        elif stage is Stage.STOPPED and self.exit and self.id != self.sandbox_id:
            exit_code, finished_ns = min(self.exit.code, _MAX_EXIT_CODE), self.exit.at_ns
        return Change(
            *(self.id, stage, self.id == self.sandbox_id, self.subject, exit_code, reason, finished_ns),
            attempt=self.attempt,
            sandbox_id=self.sandbox_id,
            last_status=last_status,
        )

    def _pieced_together(self) -> cri.ContainerStatus | None:
        """Never with a guessed exit code: the kubelet would take 0 for success."""
        if not self._status or self.exit is None:
            return None
        status = cri.ContainerStatus.FromString(self._status)
        status.state, status.finished_at = cri.CONTAINER_EXITED, self.exit.at_ns
        status.exit_code = min(self.exit.code, _MAX_EXIT_CODE)
        return status


def _has_run(status: cri.ContainerStatus) -> bool:
    return status.started_at > 0 or (status.state == cri.CONTAINER_EXITED and status.exit_code == 0)
