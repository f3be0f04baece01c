"""Tells when a pod's resize is half applied, so that the way back can stay open.

The kubelet applies one resize as a round of calls: memory for the pod and each container, then CPU for
each, and it stops at the first error. It never says where a round begins. A call belongs to the current
one if it comes soon, in that order, and for something that the round hasn't touched yet.

When a call is refused, what the round has changed so far may go back, for as long as it takes. The way
closes when the refused call goes through after all, or one of those values moves on to a third.
"""

from dataclasses import dataclass, field

from criproxy.resize.sizes import Amount, Size, changed_fields

#: The calls of a round are milliseconds apart, unless a plugin is slow or the proxy restarts between them.
ROUND_GAP_SECONDS = 30.0
MAX_EARLIER_VALUES = 4
#: In place of a container's name, which can't be empty.
POD = ""

#: Earlier values, oldest first, by `container/field`.
Values = dict[str, list[Amount]]


@dataclass(frozen=True, slots=True)
class Step:
    target: str
    old: Size
    new: Size

    @property
    def fields(self) -> dict[str, str]:
        """Those that change, by their keys."""
        return {f"{self.target}/{name}": name for name in changed_fields(self.old, self.new)}

    @property
    def is_memory_pass(self) -> bool:
        return self.old.memory_limit != self.new.memory_limit

    @property
    def touches(self) -> set[str]:
        """A container's CPU request and limit travel in one call; a pod's don't."""
        keys = set(self.fields)
        cpu = {f"{self.target}/cpu_request", f"{self.target}/cpu_limit"}
        return keys | cpu if self.target != POD and keys & cpu else keys

    @property
    def left_behind(self) -> Values:
        return {key: [value] for key, name in self.fields.items() if (value := self.old[name]) is not None}


@dataclass(slots=True)
class Rounds:
    """Times are Unix seconds, because they must outlive the process."""

    touched: set[str] = field(default_factory=set)
    in_cpu_pass: bool = False
    last_step_at: float = 0.0
    #: Becomes part of `way_back` if the current round is cut short.
    left_behind: Values = field(default_factory=dict)
    way_back: Values = field(default_factory=dict)
    refused_keys: set[str] = field(default_factory=set)

    def leads_back(self, step: Step) -> bool:
        return all(step.new[name] in self.way_back.get(key, ()) for key, name in step.fields.items())

    def applied(self, step: Step, now: float) -> None:
        if self.leads_back(step):
            self._went_back(step)
            return
        if not self._continues(step, now):
            self._end_round()
        if step.touches & (self.refused_keys | self.way_back.keys()):
            # The same round may yet be refused further on, and then all of this counts again.
            self.left_behind = _joined(self.way_back, self.left_behind)
            self.way_back, self.refused_keys = {}, set()
        self.left_behind = _joined(self.left_behind, step.left_behind)
        self.touched |= step.touches
        self.in_cpu_pass, self.last_step_at = not step.is_memory_pass, now

    def refused(self, step: Step, now: float) -> None:
        if self._continues(step, now):
            self.way_back = _joined(self.way_back, self.left_behind)
        self.refused_keys = step.touches if self.way_back else set()
        self._end_round()

    def strayed(self, step: Step, now: float) -> None:
        """The step failed, or was declined, and may have taken effect nonetheless."""
        self.way_back = _joined(self.way_back, step.left_behind)
        self.refused(step, now)

    def rolled_back(self, step: Step) -> None:
        """The kubelet couldn't write the pod's last change, and `step` takes it back."""
        earlier = {key: values for key, values in self.left_behind.items() if key not in step.fields}
        self.way_back = _joined(self.way_back, earlier)
        self.refused_keys = step.touches if self.way_back else set()
        self._end_round()

    def _continues(self, step: Step, now: float) -> bool:
        in_order = not (self.in_cpu_pass and step.is_memory_pass)
        soon = abs(now - self.last_step_at) <= ROUND_GAP_SECONDS
        return in_order and soon and not step.touches & self.touched

    def _went_back(self, step: Step) -> None:
        for key, name in step.fields.items():
            values = self.way_back.pop(key)
            position = next(index for index, value in enumerate(values) if value == step.new[name])
            if position:
                self.way_back[key] = values[:position]
        if not self.way_back:
            self.refused_keys = set()

    def _end_round(self) -> None:
        self.touched, self.left_behind, self.in_cpu_pass, self.last_step_at = set(), {}, False, 0.0


def _joined(*parts: Values) -> Values:
    joined: Values = {}
    for part in parts:
        for key, values in part.items():
            distinct = list(dict.fromkeys((*joined.get(key, ()), *values)))
            joined[key] = distinct[:1] + distinct[1:][1 - MAX_EARLIER_VALUES :]
    return joined
