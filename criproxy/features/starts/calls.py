"""Turns the calls of a start into its steps. It changes no call, and waits for nothing but the runtime."""

from criproxy.core.subject import MAX_NAME, Pod
from criproxy.core.text import safe
from criproxy.cri.client import decode
from criproxy.cri.subjects import id_in, subject_in
from criproxy.cri.v1 import cri_pb2 as cri
from criproxy.features.starts.exits import Exits
from criproxy.features.starts.pulls import PullStates
from criproxy.features.starts.record import Step
from criproxy.features.starts.tracker import MAX_CONTAINERS, Followed, Tracker, uid_of
from criproxy.relay.call import Call, CallError, Code, Forward, Reply
from criproxy.runtimes.base import is_rate_limit

_SANDBOX_METHODS = {"RunPodSandbox", "RestorePod"}
METHODS = _SANDBOX_METHODS | {"PullImage", "CreateContainer", "StartContainer"}
MAX_ID_LENGTH = 256


class Calls:
    def __init__(self, tracker: Tracker, pulls: PullStates, exits: Exits) -> None:
        self._tracker = tracker
        self._pulls = pulls
        self._exits = exits
        self._in_flight: dict[int, tuple[Call, Followed, Step]] = {}

    async def unary(self, call: Call, forward: Forward) -> Reply:
        if (found := self._step_of(call)) is None:
            return await forward(call)
        followed, step = found
        self._begin(followed, step)
        self._in_flight[id(step)] = call, followed, step
        error = Code.CANCELLED.label
        try:
            reply = await forward(call)
            error = ""
        except CallError as failure:
            error = failure.code.label
            if step.kind == "pull" and is_rate_limit(failure.message, step.image):
                error = "a rate limit"
            raise
        finally:
            if self._in_flight.pop(id(step), None):
                step.error, step.ended = error, step.began  # so that a bug can't leave it in flight
                if not error and step.kind in ("sandbox", "create"):
                    step.id = (decode(cri.IdRequest, reply.body) or cri.IdRequest()).id[:MAX_ID_LENGTH]
                self._pulls.fill_in(followed, step, call)
                self._tracker.end(followed, step)
        if call.method.name == "RestorePod":
            self._add_restored(followed, reply)
        return reply

    def refresh(self) -> list[Followed]:
        """Bring the pulls in flight up to date. Returns the starts that this has changed."""
        in_flight = self._in_flight.values()
        return [followed for call, followed, step in in_flight if self._pulls.fill_in(followed, step, call)]

    def let_go(self) -> list[Followed]:
        """The calls in flight go on unseen, so their steps end here with no error. Returns their starts."""
        in_flight, self._in_flight = self._in_flight.values(), {}
        for _, followed, step in in_flight:
            step.ended = followed.now()
        return [followed for _, followed, _ in in_flight]

    def _step_of(self, call: Call) -> tuple[Followed, Step] | None:
        tracker, method = self._tracker, call.method.name
        if method == "StartContainer":
            if not ((container_id := id_in(call)) and (found := tracker.creation_of(container_id))):
                return None
            return found[0], Step("start", 0, container=found[1].container, id=container_id)
        subject = subject_in(call, labels=False)
        if (pod := subject.pod) is None:
            return None
        if method in _SANDBOX_METHODS:
            followed, step = (
                tracker.begin_sandbox(Pod(pod.namespace, pod.name, uid_of(pod), static=pod.static)),
                Step("sandbox", 0),
            )
        else:
            followed, step = (
                tracker.followed.get(uid_of(pod)),
                Step("pull" if method == "PullImage" else "create", 0),
            )
            step.container = safe(subject.container or "", MAX_NAME)
            step.image = safe(subject.image or "", MAX_NAME)
        return (followed, step) if followed else None

    def _begin(self, followed: Followed, step: Step) -> None:
        """The kubelet may have waited for the last container to exit, or be trying this one again."""
        running, last = followed.start.maybe_running(), followed.start.last_started()
        awaited = [each for each in running if each is last or each.container == step.container]
        self._tracker.begin(followed, step)
        if step.kind != "start" or followed.late_steps:
            self._exits.look_up(followed, awaited, self._tracker.judge_late_steps)

    def _add_restored(self, followed: Followed, reply: Reply) -> None:
        """The containers that come with the sandbox count as created in no time."""
        restored = decode(cri.RestorePodResponse, reply.body) or cri.RestorePodResponse()
        for each in restored.restored_containers[:MAX_CONTAINERS]:
            name, container_id = safe(each.name, MAX_NAME), each.container_id[:MAX_ID_LENGTH]
            self._tracker.begin(followed, step := Step("create", 0, container=name, id=container_id))
            self._tracker.end(followed, step)
