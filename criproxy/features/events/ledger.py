"""What subscribers have been told, and what they are owed given the runtime's state. No I/O.

- Each sandbox and container only moves forward, so stale news can't repeat a step.
- A list proves that something exists, but never that it is gone: it may be older than what we know.
- What was deleted is remembered for a while, so stale news can't bring it back.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from criproxy.core.recent import Recent
from criproxy.core.subject import NOBODY, Subject
from criproxy.cri.v1 import cri_pb2 as cri
from criproxy.features.events.entries import STAGES, Entry
from criproxy.features.events.lifecycle import Lifecycle
from criproxy.features.events.limits import MAX_REMEMBERED
from criproxy.features.events.statuses import kept
from criproxy.features.events.values import (
    MAX_NAME,
    STEPS,
    Change,
    Listing,
    Snapshot,
    Stage,
    container_named,
    pod_named,
)

#: Events alone never grow the ledger past this, even if the runtime reports no deletions.
MAX_HEARD_OF = 10_000

_SANDBOX_STAGES = {cri.SANDBOX_READY: Stage.STARTED, cri.SANDBOX_NOTREADY: Stage.STOPPED}
_CONTAINER_STAGES = {cri.CONTAINER_RUNNING: Stage.STARTED, cri.CONTAINER_EXITED: Stage.STOPPED}


@dataclass(slots=True)
class _Pod:
    sandbox: Lifecycle
    #: The last PodSandboxStatus, for the events that follow its removal.
    status: bytes = field(repr=False)
    containers: dict[str, Lifecycle] = field(default_factory=dict)


class Ledger:
    def __init__(self, since_ns: int) -> None:
        """Subscribers are owed what happens from `since_ns` on."""
        self._since_ns = since_ns
        #: Whether it knows what there was at that time, without which there is nothing to compare.
        self.is_adopted = False
        self._pods: dict[str, _Pod] = {}
        self._records: dict[str, Lifecycle] = {}
        self._deleted = Recent[str, None](MAX_REMEMBERED)
        self._started_unseen = Recent[str, None](MAX_REMEMBERED)

    @classmethod
    def carrying_on(cls, told: Iterable[Entry], deleted: Iterable[str]) -> "Ledger":
        """Everything is owed but these steps, of which the sandboxes' come first."""
        ledger = cls(0)
        ledger.is_adopted = True
        ledger._deleted.update(dict.fromkeys(deleted))
        for entry in told:
            if entry.id == entry.sandbox_id:
                metadata = cri.PodSandboxMetadata(attempt=entry.attempt or 0)
                if pod := entry.subject.pod:
                    metadata.namespace, metadata.name, metadata.uid = pod.namespace, pod.name, pod.uid
                record = ledger.add_sandbox(entry.id, cri.PodSandbox(metadata=metadata))
            else:
                record = ledger.add_container(entry.id, entry.sandbox_id, cri.Container())
            if record:
                record.subject, record.attempt, record.told = entry.subject, entry.attempt, STAGES[entry.type]
                record.ran |= record.told is Stage.STARTED
        return ledger

    def __len__(self) -> int:
        return len(self._records)

    def __iter__(self) -> Iterator[Lifecycle]:
        return iter(self._records.values())

    def clock_stepped(self, by_ns: int) -> None:
        self._since_ns = self._since_ns and self._since_ns + by_ns

    def find(self, any_id: str) -> Lifecycle | None:
        return self._records.get(any_id)

    def was_deleted(self, any_id: str) -> bool:
        return any_id in self._deleted

    def containers_of(self, sandbox_id: str) -> list[Lifecycle]:
        return list(pod.containers.values()) if (pod := self._pods.get(sandbox_id)) else []

    def last_status(self, sandbox_id: str) -> cri.PodSandboxStatus:
        """What is known of a sandbox that the runtime no longer describes."""
        pod = self._pods.get(sandbox_id)
        status = cri.PodSandboxStatus.FromString(pod.status if pod else b"")
        status.state = cri.SANDBOX_NOTREADY
        return status

    # Inputs: it makes no event until `compare` has the statuses.

    def add_sandbox(self, sandbox_id: str, source: cri.PodSandbox | cri.PodSandboxConfig) -> Lifecycle | None:
        if sandbox_id and sandbox_id not in self._records and sandbox_id not in self._deleted:
            subject = Subject(pod_named(source.metadata))
            record = Lifecycle(sandbox_id, sandbox_id, subject, _attempt(source), ran=True)
            self._records[sandbox_id] = record
            self._pods[sandbox_id] = _Pod(record, kept(_as_status(sandbox_id, source)))
        return self._records.get(sandbox_id)

    def add_container(
        self,
        container_id: str,
        sandbox_id: str,
        source: cri.Container | cri.ContainerConfig | cri.ContainerStatus,
    ) -> Lifecycle | None:
        """None if it is known to be gone, or its sandbox isn't known."""
        is_new = container_id and container_id not in self._records and container_id not in self._deleted
        if is_new and (pod := self._pods.get(sandbox_id)):
            subject = container_named(pod.sandbox.subject.pod, source)
            record = Lifecycle(container_id, sandbox_id, subject, _attempt(source))
            record.ran = container_id in self._started_unseen
            self._records[container_id] = pod.containers[container_id] = record
        return self._records.get(container_id)

    def add_start(self, any_id: str) -> None:
        if record := self._records.get(any_id):
            record.ran = True
        else:
            self._started_unseen[any_id] = None

    # Lists

    def adopt(self, listing: Listing, now_ns: int) -> None:
        """Take what was there before the subscription as told."""
        self.is_adopted = True
        for record, stage, created_ns in self._listed(listing):
            if not self._since_ns <= created_ns <= now_ns:
                record.told = max(record.told, stage)

    def suspects(self, listing: Listing) -> list[str]:
        """The sandboxes whose pods may be owed an event."""
        listed = {record.id: stage for record, stage, _ in self._listed(listing)}
        behind = (
            record for record in self._records.values() if record.told < listed.get(record.id, Stage.DELETED)
        )
        return list(dict.fromkeys(record.sandbox_id for record in behind))

    def _listed(self, listing: Listing) -> Iterator[tuple[Lifecycle, Stage, int]]:
        for sandbox in listing.sandboxes:
            if record := self.add_sandbox(sandbox.id, sandbox):
                yield record, _SANDBOX_STAGES.get(sandbox.state, Stage.CREATED), sandbox.created_at
        for container in listing.containers:
            if record := self.add_container(container.id, container.pod_sandbox_id, container):
                stage = _CONTAINER_STAGES.get(container.state, Stage.CREATED)
                record.ran |= stage is Stage.STARTED
                yield record, stage, container.created_at

    # Statuses

    def compare(self, snapshot: Snapshot) -> tuple[list[Change], cri.PodSandboxStatus]:
        """The steps that the pod has made, which from now on count as told, and its sandbox's status."""
        if (pod := self._pods.get(snapshot.sandbox_id)) is None:
            return [], cri.PodSandboxStatus()
        if (sandbox := snapshot.sandbox) is None:
            sandbox = self.last_status(snapshot.sandbox_id)
            statuses: dict[str, cri.ContainerStatus | None] = dict.fromkeys(pod.containers)
            sandbox_stage = Stage.DELETED
        else:
            pod.status = kept(sandbox)
            statuses = {key: value for key, value in snapshot.containers.items() if key in pod.containers}
            sandbox_stage = _SANDBOX_STAGES.get(sandbox.state, Stage.CREATED)

        timed: list[tuple[int, Change]] = []
        for container_id, status in statuses.items():
            stage = Stage.DELETED if status is None else _CONTAINER_STAGES.get(status.state, Stage.CREATED)
            record = pod.containers[container_id]
            steps = record.advance(stage, status)
            record.keep(status)
            timed += [(_time_ns(change.stage, status), change) for change in steps]
        changes = [change for _, change in sorted(timed, key=lambda pair: pair[0])]
        changes = sorted(changes + pod.sandbox.advance(sandbox_stage), key=_phase)
        for change in changes:
            if change.stage is Stage.DELETED:
                self._forget(change.id)
        return changes, sandbox

    # The runtime's own events

    def hear(self, event: cri.ContainerEventResponse) -> tuple[list[Change], Change]:
        """Count an event as told. Returns the earlier steps that never were, and the event's own."""
        any_id, stage = event.container_id, STEPS[event.container_event_type]
        record = self._records.get(any_id)
        if record is not None and record.told >= stage and stage is not Stage.STOPPED:
            return [], record.change(stage, None)
        status = next((each for each in event.containers_statuses if each.id == any_id), None)
        owed = event.created_at >= self._since_ns
        if record is None:
            born = event.pod_sandbox_status if status is None else status
            owed &= born.id == any_id and born.created_at >= self._since_ns
            record = self._meet(event, status)
        steps = record.advance(stage, status)
        if stage is Stage.DELETED:
            steps += [step for each in self.containers_of(any_id) for step in each.advance(stage)]
        skipped = [
            step for step in sorted(steps, key=_phase) if owed and (step.id, step.stage) != (any_id, stage)
        ]
        if stage is Stage.DELETED:
            self._forget(any_id)
        return skipped, record.change(stage, status)

    def _meet(self, event: cri.ContainerEventResponse, status: cri.ContainerStatus | None) -> Lifecycle:
        any_id, sandbox = event.container_id, event.pod_sandbox_status
        if len(self._records) < MAX_HEARD_OF and max(len(any_id), len(sandbox.id)) <= MAX_NAME:
            listed = cri.PodSandbox(metadata=sandbox.metadata, created_at=sandbox.created_at)
            parent = self.add_sandbox(sandbox.id, listed)
            if parent and any_id != sandbox.id and sandbox.created_at < self._since_ns:
                parent.told = max(parent.told, Stage.STARTED)  # its start is owed to nobody
            if record := self.add_container(any_id, sandbox.id, status or cri.ContainerStatus()):
                return record
        pod = pod_named(sandbox.metadata)
        subject = container_named(pod, status) if status else Subject(pod) if pod else NOBODY
        return Lifecycle(any_id, sandbox.id, subject, status and _attempt(status), told=Stage.DELETED)

    def _forget(self, any_id: str) -> None:
        if len(any_id) <= MAX_NAME:
            self._deleted[any_id] = None
        if (record := self._records.pop(any_id, None)) is None:
            return
        if pod := self._pods.pop(any_id, None):
            for container_id in pod.containers:
                del self._records[container_id]
                self._deleted[container_id] = None
        else:
            del self._pods[record.sandbox_id].containers[any_id]


def _attempt(
    source: cri.PodSandbox | cri.PodSandboxConfig | cri.Container | cri.ContainerConfig | cri.ContainerStatus,
) -> int | None:
    return source.metadata.attempt if source.metadata.name else None


def _as_status(sandbox_id: str, source: cri.PodSandbox | cri.PodSandboxConfig) -> cri.PodSandboxStatus:
    status = cri.PodSandboxStatus(
        id=sandbox_id, metadata=source.metadata, labels=source.labels, annotations=source.annotations
    )
    if isinstance(source, cri.PodSandbox):
        status.created_at, status.runtime_handler = source.created_at, source.runtime_handler
    return status


def _time_ns(stage: Stage, status: cri.ContainerStatus | None) -> int:
    """Never less than for an earlier step, whatever the runtime's clock did."""
    return (
        0 if status is None else max((status.created_at, status.started_at, status.finished_at)[: stage + 1])
    )


def _phase(change: Change) -> int:
    """A sandbox starts before its containers do, stops after they have, and is deleted last."""
    if change.is_sandbox:
        return {Stage.STOPPED: 2, Stage.DELETED: 4}.get(change.stage, 0)
    return 3 if change.stage is Stage.DELETED else 1
