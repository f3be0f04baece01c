"""What is remembered about a pod, and how each call changes it. No I/O.

These classes are the format of `resizes.json` in the state folder: a field can be added with a default, but
none can be renamed or change its meaning within a version.
"""

from dataclasses import dataclass, field

from criproxy.features.resize.rollback import POD, ROUND_GAP_SECONDS, Rollback, Step
from criproxy.features.resize.sizes import UNKNOWN, Amount, Size, as_written, changed_fields

MAX_CONTAINERS = 128
MAX_NAME = 253
MAX_IMAGE = 1024

GOING_BACK = "it goes back to the size held before a partly declined resize"
ROLLBACK = "it is the kubelet's rollback of the pod's last change"


@dataclass(frozen=True, slots=True)
class Declined:
    policy: str
    old: Size
    new: Size

    def is_reached_by(self, size: Size) -> bool:
        return any(size[name] == self.new[name] for name in changed_fields(self.old, self.new))


@dataclass(frozen=True, slots=True)
class Hold:
    """CPU limits, in cores."""

    asked: Amount
    given: Amount


@dataclass(slots=True)
class ContainerRecord:
    id: str = ""
    #: As it was created. Some runtimes forget how the pod spelt its image.
    images: tuple[str, ...] = ()
    #: The last one seen. While a policy matches, the runtime is asked instead.
    size: Size = UNKNOWN
    #: The decline that the kubelet may still be retrying.
    declined: Declined | None = None
    #: The decline that a restart got around.
    bypassed: Declined | None = None
    hold: Hold | None = None
    #: The limit before its latest creation, and whether the kernel has refused to start it with more.
    earlier_cpu_limit: Amount | None = None
    quota_refused: bool = False


@dataclass(slots=True)
class PodRecord:
    #: `namespace/name`. Both are empty while we know only the sandbox's ID.
    name: str = ""
    uid: str = ""
    size: Size = UNKNOWN
    #: Where a rollback would lead, and when the size was left.
    previous_size: Size | None = None
    resized_at: float = 0.0
    #: Never reset: lifting a decline doesn't always bring the pod's cgroup up to date.
    ever_declined: bool = False
    containers: dict[str, ContainerRecord] = field(default_factory=dict)
    rounds: Rollback = field(default_factory=Rollback)

    def container(self, name: str) -> ContainerRecord:
        if name not in self.containers and len(self.containers) >= MAX_CONTAINERS:
            del self.containers[next(iter(self.containers))]
        return self.containers.setdefault(name, ContainerRecord())

    def pod_step(self, stated: Size) -> Step:
        written = [self.size, self.previous_size or UNKNOWN]
        return Step(POD, self.size, as_written(stated, written).over(self.size))

    def exemption(self, step: Step, now: float) -> str:
        """Why no policy may decline this, if there is a reason."""
        if self._is_rollback(step, now):
            return ROLLBACK
        return GOING_BACK if self.rounds.leads_back(step) else ""

    def applied(self, step: Step, now: float) -> None:
        if self._is_rollback(step, now):
            self.rounds.rolled_back()
            self.size, self.previous_size = step.new, None
            return
        self.rounds.applied(step, now)
        if step.target == POD:
            self.size, self.previous_size, self.resized_at = step.new, step.old, now
            return
        self.previous_size = None  # a rollback follows its change directly
        container = self.container(step.target)
        container.size = step.new
        if container.declined and container.declined.is_reached_by(step.new):
            container.declined = None
        if container.bypassed and not container.bypassed.is_reached_by(step.new):
            container.bypassed = None
        if step.old.cpu_limit != step.new.cpu_limit:
            container.hold, container.quota_refused = None, False

    def declined(self, step: Step, policy: str, now: float) -> None:
        self.ever_declined = True
        self.rounds.refused(step, now)
        if step.target != POD:
            self.previous_size = None
            self.container(step.target).declined = Declined(policy, step.old, step.new)

    def failed(self, step: Step, now: float) -> None:
        """The runtime's error cuts a resize short just as a decline does."""
        self.rounds.strayed(step, now)

    def created(
        self, name: str, container_id: str, size: Size, hold: Hold | None, now: float
    ) -> Declined | None:
        """Returns the decline that this creation gets around, if it does."""
        container = self.container(name)
        if not container.quota_refused:
            container.earlier_cpu_limit = container.size.cpu_limit
        container.id, container.size, container.hold = container_id, size, hold
        declined, container.declined = container.declined, None
        if declined and declined.is_reached_by(size):
            container.bypassed = declined
            self.rounds.strayed(Step(name, declined.old, size), now)
            return declined
        if container.bypassed and not container.bypassed.is_reached_by(size):
            container.bypassed = None
        return None

    def _is_rollback(self, step: Step, now: float) -> bool:
        soon = abs(now - self.resized_at) <= ROUND_GAP_SECONDS
        return step.target == POD and soon and step.new == self.previous_size
