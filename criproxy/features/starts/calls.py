"""Turns the calls of a start into its steps. It changes no call, and waits for nothing but the runtime."""

from criproxy.core.subject import MAX_NAME, Pod
from criproxy.core.text import safe
from criproxy.cri.client import decode
from criproxy.cri.methods import with_streams
from criproxy.cri.subjects import id_in, subject_in
from criproxy.cri.v1 import cri_pb2 as cri
from criproxy.features.starts.pulls import PullStates
from criproxy.features.starts.record import Step
from criproxy.features.starts.tracker import MAX_CONTAINERS, Followed, Tracker
from criproxy.relay.call import Call, CallError, Code, Forward, Reply
from criproxy.runtimes.base import is_rate_limit

#: The kubelet makes one of these every second or two, which shows that it goes through us.
_POLLS = with_streams(["ListPodSandbox"])
_SANDBOX_METHODS = {"RunPodSandbox", "RestorePod"}
METHODS = _POLLS | _SANDBOX_METHODS | {"PullImage", "CreateContainer", "StartContainer", "StopPodSandbox"}
MAX_ID_LENGTH = 256


class Calls:
    def __init__(self, tracker: Tracker, pulls: PullStates) -> None:
        self._tracker = tracker
        self._pulls = pulls
        self._in_flight: dict[int, tuple[Call, Followed, Step]] = {}

    async def unary(self, call: Call, forward: Forward) -> Reply:
        if call.method.name != "PullImage":  # a pull may be our own, or the only kind of call that we get
            self._tracker.heard()
        if call.method.name in _POLLS:
            return await forward(call)
        if call.method.name == "ContainerStatus":
            reply = await forward(call)
            self._read_exit(call, reply)
            return reply
        if (begun := self._begin(call)) is None:
            return await forward(call)
        followed, step = begun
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
            del self._in_flight[id(step)]
            step.error, step.ended = error, step.began  # so that a bug can't leave it in flight
            if not error and step.kind in ("sandbox", "create"):
                step.id = (decode(cri.IdRequest, reply.body) or cri.IdRequest()).id[:MAX_ID_LENGTH]
            self._pulls.fill_in(followed.start, step, call.notes.get("pull", ""), followed.offset)
            self._tracker.end(followed, step)
        if call.method.name == "RestorePod":
            self._add_restored(followed, reply)
        return reply

    def refresh(self) -> list[Followed]:
        """Bring the pulls in flight up to date. Returns the starts that this has changed."""
        return [
            followed
            for call, followed, step in self._in_flight.values()
            if self._pulls.fill_in(followed.start, step, call.notes.get("pull", ""), followed.offset)
        ]

    def _begin(self, call: Call) -> tuple[Followed, Step] | None:
        tracker, method = self._tracker, call.method.name
        if method == "StopPodSandbox":
            tracker.sandbox_stopped(id_in(call) or "")
            return None
        if method == "StartContainer":
            followed = tracker.ids.get(container_id := id_in(call) or "")
            steps = followed.start.steps if followed else ()
            name = next((step.container for step in steps if step.id == container_id), "")
            return tracker.begin(followed, Step("start", 0, container=name, id=container_id))
        subject = subject_in(call, labels=False)
        if subject.pod is None:
            return None
        pod = Pod(
            subject.pod.namespace, subject.pod.name, safe(subject.pod.uid or str(subject.pod), MAX_NAME)
        )
        if method in _SANDBOX_METHODS:
            return tracker.begin_sandbox(pod)
        step = Step("pull" if method == "PullImage" else "create", 0)
        step.container, step.image = (
            safe(subject.container or "", MAX_NAME),
            safe(subject.image or "", MAX_NAME),
        )
        return tracker.begin(tracker.followed.get(pod.uid), step)

    def _add_restored(self, followed: Followed, reply: Reply) -> None:
        """The containers that come with the sandbox count as created in no time."""
        restored = decode(cri.RestorePodResponse, reply.body) or cri.RestorePodResponse()
        for each in restored.restored_containers[:MAX_CONTAINERS]:
            name, container_id = safe(each.name, MAX_NAME), each.container_id[:MAX_ID_LENGTH]
            step = Step("create", 0, container=name, id=container_id)
            if begun := self._tracker.begin(self._tracker.followed.get(followed.start.uid), step):
                self._tracker.end(*begun)

    def _read_exit(self, call: Call, reply: Reply) -> None:
        if (container_id := id_in(call) or "") not in self._tracker.ids:
            return
        status = (decode(cri.ContainerStatusResponse, reply.body) or cri.ContainerStatusResponse()).status
        if status.state == cri.CONTAINER_EXITED and status.finished_at > 0:
            self._tracker.exited(container_id, status.finished_at / 1e9, status.exit_code)
