"""Decides when a start begins and ends, from the calls and from what the API server shows."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from criproxy.core.subject import MAX_NAME, Pod
from criproxy.core.text import safe
from criproxy.cri.images import normalise
from criproxy.features.starts.record import MAX_IMAGES, Container, Start, Step, Until
from criproxy.features.starts.workloads import static_workload, workload_of
from criproxy.inventory.changes import PodChanged, Stopped
from criproxy.inventory.inventory import Inventory
from criproxy.inventory.pods import SeenPod

MAX_FOLLOWED = 1000
MAX_CONTAINERS = 100
#: Without the API server, nothing says which container is the last. So a start counts as finished after
#: this much silence, and goes on if another container comes soon, or after the latest has exited.
SETTLE_SECONDS = 2.0
SIDECAR_SECONDS = 60.0
FOLLOW_SECONDS = 86400.0
#: The kubelet's longest back-off is five minutes.
ABANDONED_SECONDS = 900.0
#: The API's stamps are cut to whole seconds. News that is no older than this is timed by its arrival.
FRESH_SECONDS = 2.0
#: A kubelet that has made no call for this long is down, or goes straight to the runtime.
SILENCE_SECONDS = 10.0


class Clocks(NamedTuple):
    steady: Callable[[], float]
    wall: Callable[[], float]
    #: When the kubelet last called, by the steady one.
    last_call: Callable[[], float]


@dataclass(eq=False, slots=True)
class Followed:
    start: Start
    clocks: Clocks
    #: What turns the steady clock into this start's own.
    offset: float
    #: How much of it has been reported as finished.
    reported_ms: int | None = None
    #: How long it had lasted when its Event was last written.
    event_seconds: float = 0.0
    #: Steps that came long after its end. They count only if its last container turns out to have exited.
    late_steps: list[Step] = field(default_factory=list)

    def now(self) -> float:
        return self.clocks.steady() + self.offset

    def age(self, stamp: float) -> float:
        """If the node's clock has jumped during the start, the stamp may be from either side of that."""
        return min(self.clocks.wall() - stamp, self.now() - stamp, key=abs)

    def moment(self, stamp: float) -> float:
        """When that happened which the API server has stamped."""
        age = self.age(stamp)
        return self.now() - (age - 0.5 if age > FRESH_SECONDS else 0)

    def as_it_stands(self) -> Start:
        """One that is only waiting out the silence shows as finished."""
        start = self.start
        if start.ended is None and not start.is_watched and start.looks_done():
            return replace(start, ended=start.all_started_at(), until="started")
        return start


def uid_of(pod: Pod) -> str:
    """A client other than the kubelet may give none."""
    return safe(pod.uid or str(pod), MAX_NAME)


class Tracker:
    def __init__(
        self,
        inventory: Inventory,
        node_name: str,
        clocks: Clocks,
        on_change: Callable[[Followed], None],
        on_finish: Callable[[Followed], None],
    ) -> None:
        #: By the pod's UID: the starts that are under way, and those that may yet go on.
        self.followed: dict[str, Followed] = {}
        self._inventory = inventory
        self._node_name = node_name
        self._pods = inventory.pods
        self._clocks = clocks
        self._on_change = on_change
        self._on_finish = on_finish
        self._up_since = self._clocks.steady()

    def under_way(self) -> list[Followed]:
        return [each for each in self.followed.values() if each.start.ended is None]

    def creation_of(self, any_id: str) -> tuple[Followed, Step] | None:
        """All starts are searched only if the inventory doesn't know the ID, as after a restart."""
        pod = self._inventory.known(any_id).pod
        for followed in filter(None, [self.followed.get(uid_of(pod))] if pod else self.followed.values()):
            for step in (*followed.start.steps, *followed.late_steps):
                if step.id == any_id:
                    return followed, step
        return None

    def restore(self, start: Start, alive_at: float) -> None:
        """Go on with a start that an earlier daemon saw until `alive_at`."""
        left_at = max(alive_at, start.last_activity())
        followed = self._follow(start, max(self._clocks.wall(), left_at))
        for step in start.steps:
            if step.ended is None:
                step.ended, step.error = left_at, "Unavailable"
        if start.ended is None:
            self._add(followed, Step("unknown", left_at, followed.now()))
        else:  # an init container may be running, and its exit will tell for how long
            followed.reported_ms = round((start.ended - start.began) * 1000)
            start.add(Step("unknown", start.last_activity(), start.last_activity()))

    # Calls

    def begin_sandbox(self, pod: Pod) -> Followed | None:
        """The start that a new sandbox of the pod belongs to."""
        if self._pods.is_deleted(pod):
            return None
        if followed := self.followed.get(pod.uid):
            if followed.as_it_stands().ended is None:
                return followed
            self._close(followed, "abandoned")
        followed = self._open(pod)
        if pod.static:
            followed.start.workload = static_workload(followed.start.name, self._node_name)
        if seen := self._pods.get(pod.uid):
            self._watch(followed, seen, is_listed=False)
        return followed

    def begin(self, followed: Followed, step: Step) -> None:
        start, step.began = followed.start, followed.now()
        if start.ended is not None and step.began > start.ended + SIDECAR_SECONDS:
            followed.late_steps.append(step)
        else:
            self._go_on(followed, step)

    def judge_late_steps(self, followed: Followed) -> None:
        """Call this once the runtime has been asked about the last container."""
        steps, followed.late_steps = followed.late_steps, []
        last = followed.start.last_started()
        if steps and last and last.exited is None:
            self._forget(followed)
        for step in steps:
            self._go_on(followed, step)

    def _go_on(self, followed: Followed, step: Step) -> None:
        if self._follows(followed):
            followed.start.ended = followed.start.until = None
            if step.kind == "create":
                followed.start.note_images([step.image])
                step.image = _image_of(followed.start, step)
            self._add(followed, step)

    def end(self, followed: Followed, step: Step) -> None:
        step.ended = followed.now()
        if self._follows(followed):
            self._on_change(followed)
            self._judge(followed)

    def exited(self, followed: Followed, step: Step, unix_seconds: float, code: int) -> None:
        step.exited, step.exit_code = followed.now() - max(followed.age(unix_seconds), 0), code
        self._on_change(followed)

    def stopped(self, change: Stopped) -> None:
        if found := self.creation_of(change.id):
            followed, step = found
            if step.kind == "sandbox" and self._pods.get(followed.start.uid) is None:
                self._close(followed, "deleted")

    # The API server

    def pod_changed(self, change: PodChanged) -> None:
        followed, seen = self.followed.get(change.uid), self._pods.get(change.uid)
        # Only a pod's first showing can be its binding. After a reboot, its status may look as new again.
        if change.is_new and seen and seen.bound_at is not None and _is_just_bound(seen):
            followed = followed or self._open(Pod(seen.namespace, seen.name, seen.uid))
            if not followed.start.is_watched:
                followed.start.since = "binding"
                if change.is_listed:
                    self._date_back(followed, seen.bound_at)
        if followed:
            if seen:
                self._watch(followed, seen, is_listed=change.is_listed)
            self._judge(followed)

    def _date_back(self, followed: Followed, bound_at: float) -> None:
        """The stamp is by the API server's clock, so it serves only where the binding wasn't seen."""
        start, up_since = followed.start, self._up_since + followed.offset
        start.began = min(start.began, followed.moment(bound_at))
        if start.began < up_since and not any(step.kind == "unknown" for step in start.steps):
            start.steps.insert(0, Step("unknown", start.began, up_since))

    def _watch(self, followed: Followed, seen: SeenPod, *, is_listed: bool) -> None:
        start = followed.start
        if start.ended is not None:  # it was measured without the API server, and that stands
            return self._forget(followed)
        before = start.is_watched, start.containers, start.pending_until
        start.is_watched = True
        start.workload = start.workload or workload_of(seen)
        start.note_images(safe(each, MAX_NAME) for each in seen.facts.images[:MAX_IMAGES])
        if seen.spec and not start.containers:
            specs = seen.spec.containers[:MAX_CONTAINERS]
            start.containers = [Container(safe(each.name, MAX_NAME), each.role) for each in specs]
        if seen.needs:
            start.pending_until = None
        elif start.pending_until is None:
            start.pending_until = start.last_activity() if is_listed else followed.now()
        if before != (start.is_watched, start.containers, start.pending_until):
            self._on_change(followed)

    def _judge(self, followed: Followed) -> None:
        start, seen = followed.start, self._pods.get(followed.start.uid)
        if self._pods.is_deleted(start.pod):
            return self._close(followed, "deleted")
        if seen is None or start.ended is not None:
            return
        all_started = start.all_started_at()
        if self._is_silent() or (start.since == "binding" and seen.ready_at and all_started is None):
            self._lose_sight(followed)
        if seen.ready_at is not None:
            ready_at = followed.moment(seen.ready_at)
            could_be = any(step.kind in ("start", "unknown") for step in start.steps)
            if ready_at >= start.began - FRESH_SECONDS and could_be:
                self._close(followed, "ready", max(ready_at, all_started or start.began))
            elif all_started is not None:  # the node has restarted, and the pod still shows as Ready
                self._close(followed, "started", all_started)
        elif seen.has_ended and all_started is not None:
            self._close(followed, "started", all_started)
        elif seen.has_ended:
            self._close(followed, "abandoned" if start.is_out_of_sight() else "failed")

    @property
    def _heard_at(self) -> float:
        return max(self._up_since, self._clocks.last_call())

    def _is_silent(self) -> bool:
        return self._clocks.steady() > self._heard_at + SILENCE_SECONDS

    def _lose_sight(self, followed: Followed) -> None:
        """What follows is unknown, unless a later call shows that nothing was missed."""
        if not followed.start.is_out_of_sight():
            at = max(followed.start.last_activity(), self._heard_at + followed.offset)
            self._add(followed, Step("unknown", at, at))

    # Time

    def tick(self) -> None:
        for followed in list(self.followed.values()):
            start, now = followed.start, followed.now()
            if start.ended is not None:
                if now > start.ended + FOLLOW_SECONDS:
                    self._forget(followed)
            elif self._pods.get(start.uid) is not None:
                if self._is_silent():
                    self._lose_sight(followed)
            elif all(step.ended for step in start.steps):
                silence, standing = now - start.last_activity(), followed.as_it_stands()
                if standing.ended is not None and silence >= SETTLE_SECONDS:
                    self._finish(followed, "started", standing.ended)
                elif silence > ABANDONED_SECONDS:
                    self._close(followed, "abandoned", start.last_activity())

    def _open(self, pod: Pod) -> Followed:
        now = self._clocks.wall()
        names = safe(pod.namespace, MAX_NAME), safe(pod.name, MAX_NAME)
        return self._follow(Start(secrets.token_hex(8), *names, pod.uid, now), now)

    def _follow(self, start: Start, now: float) -> Followed:
        if len(self.followed) >= MAX_FOLLOWED:
            self._close(min(self.followed.values(), key=lambda each: each.start.ended is None), "abandoned")
        self.followed[start.uid] = followed = Followed(start, self._clocks, now - self._clocks.steady())
        return followed

    def _add(self, followed: Followed, step: Step) -> None:
        if followed.start.add(step):
            self._on_change(followed)
        else:
            self._close(followed, "abandoned")

    def _close(self, followed: Followed, until: Until, at: float | None = None) -> None:
        """For good. One that had finished already stays as it was."""
        self._forget(followed)
        if followed.start.ended is None:
            standing = followed.as_it_stands()
            self._finish(followed, standing.until or until, standing.ended or at or followed.now())

    def _finish(self, followed: Followed, until: Until, at: float) -> None:
        followed.start.until, followed.start.ended = until, at
        self._on_change(followed)
        self._on_finish(followed)

    def _follows(self, followed: Followed) -> bool:
        return self.followed.get(followed.start.uid) is followed

    def _forget(self, followed: Followed) -> None:
        if self._follows(followed):
            del self.followed[followed.start.uid]


def _is_just_bound(seen: SeenPod) -> bool:
    """A static pod is never bound."""
    has_got_far = seen.has_ended or seen.images.container_ids or seen.ready_at is not None
    return not (seen.is_mirror or seen.terminating or has_got_far)


def _image_of(start: Start, creation: Step) -> str:
    """As its pull spelt it. An older kubelet gives only an ID, but creates straight after a pull."""
    pulls = [step for step in start.steps if step.kind == "pull"]
    named = (step.image for step in pulls if normalise(step.image) == normalise(creation.image))
    is_after_pull = bool(pulls) and pulls[-1] is start.steps[-1] and pulls[-1].succeeded
    return next(named, pulls[-1].image if is_after_pull else "")
