"""A pull as people see it: a frozen snapshot, and its one-line description."""

import enum
from dataclasses import dataclass, replace

from criproxy.core.subject import Pod
from criproxy.core.text import format_bytes, format_seconds

#: The result of an image that wasn't pulled because it was there.
PRESENT = "present"


class State(enum.StrEnum):
    QUEUED = "queued"
    RESOLVING = "resolving"
    DOWNLOADING = "downloading"
    #: For a layer that another pull is fetching, or for an earlier pull of its tag.
    WAITING = "waiting"
    PAUSED = "paused"
    UNPACKING = "unpacking"
    #: At a runtime that tells no more.
    PULLING = "pulling"
    #: By a fault, before it is queued or after it has ended.
    HELD = "held"
    DONE = "done"
    FAILED = "failed"


@dataclass(frozen=True, slots=True)
class LayerView:
    digest: str
    bytes_done: int
    bytes_total: int


@dataclass(frozen=True, slots=True, kw_only=True)
class PullView:
    """All its text is safe to show. None is unknown."""

    id: str
    image: str
    state: State
    registry: str = ""
    pods: tuple[Pod, ...] = ()
    callers: int = 0
    priority: int = 0
    large: bool = False
    pauses: int = 0
    position: int | None = None
    waiting_for: str = ""
    #: The pull that it waits for, and about how long.
    behind: "PullView | None" = None
    wait_seconds: float | None = None
    bytes_done: int | None = None
    bytes_total: int | None = None
    bytes_per_second: float | None = None
    seconds_left: float | None = None
    layers: tuple[LayerView, ...] = ()
    created_unix: float = 0.0
    queue_seconds: float = 0.0
    pull_seconds: float = 0.0
    result: str = ""
    error: str = ""
    #: Of one that is held: how, and by which fault.
    remark: str = ""
    background: str = ""

    @property
    def is_over(self) -> bool:
        return self.state in (State.DONE, State.FAILED)

    def for_namespace(self, namespace: str) -> "PullView":
        """As a pod's owners may see it: with nothing of another namespace."""
        if self.behind is None or any(pod.namespace == namespace for pod in self.behind.pods):
            return self
        return replace(self, behind=PullView(id=self.behind.id, image="", state=self.behind.state))

    def describe(self) -> str:
        """Such as `42% of 1.2 GiB, 30 MiB/s, 25s left`."""
        times = f"{_seconds(self.queue_seconds)} queued, {_seconds(self.pull_seconds)} pulling"
        wait = f", {self._wait()}" if self.waiting_for else ""
        match self.state:
            case State.QUEUED:
                place = f" at position {self.position}" if self.position else ""
                return f"queued{place}, {self._wait()}" + (f", after: {self.error}" if self.error else "")
            case State.HELD:
                return self.remark
            case State.PAUSED:
                return f"paused at {self._share()}, {self._wait()}"
            case State.DOWNLOADING:
                return self._share() + self._pace() + wait
            case State.WAITING:
                return f"{self._share()}{self._pace()}, {self._wait()}"
            case State.UNPACKING:
                return f"{self._share()}, unpacking"
            case State.DONE if self.result == PRESENT:
                return "already present"
            case State.DONE if self.result == "taken_over":
                return f"{times}, then taken over by a pull that is needed sooner"
            case State.DONE:
                return times if self.bytes_total is None else f"{format_bytes(self.bytes_total)}, {times}"
            case State.FAILED:
                return f"{times}: {self.error}"
        share = f", {self._share()}" if self.bytes_done else ""
        return f"{self.state} for {_seconds(self.pull_seconds)}{share}{wait}"

    def _wait(self) -> str:
        text = f"waiting for {self.waiting_for or 'a shared layer'}"
        if self.behind:
            text += f", behind pull {self.behind.id}" + (
                f" of {self.behind.image}" if self.behind.image else ""
            )
        return text if self.wait_seconds is None else f"{text}, about {_whole_seconds(self.wait_seconds)}"

    def _share(self) -> str:
        done, total = self.bytes_done or 0, self.bytes_total
        if total is None:
            return f"{format_bytes(done)} so far"
        return f"{done * 100 // total if total else 100}% of {format_bytes(total)}"

    def _pace(self) -> str:
        if self.bytes_per_second is None:
            return ""
        if not self.bytes_per_second:
            return ", no bytes are arriving"
        left = "" if self.seconds_left is None else f", {_whole_seconds(self.seconds_left)} left"
        return f", {format_bytes(self.bytes_per_second)}/s{left}"


def _whole_seconds(seconds: float) -> str:
    return format_seconds(max(round(seconds), 1))


def _seconds(seconds: float) -> str:
    return format_seconds(round(seconds, 1))
