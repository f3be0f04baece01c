"""Tells when a pod's resize is half applied, so that the way back can stay open.

The kubelet applies one resize as a series of calls: memory for the pod and each container, then CPU for
each, and it stops at the first error. It never says where a resize begins, so we take the longest run of
calls that could be one: soon after each other, in that order, and with nothing touched twice.

When a call is refused, what the resize has changed so far may go back, for as long as it takes. The way
closes when the refused call goes through after all, or one of those values moves on to a third.
"""

import math
from dataclasses import dataclass, field
from itertools import takewhile

from criproxy.features.resize.sizes import LIMITS, Amount, Size, changed_fields

#: The calls of a resize are milliseconds apart, unless a plugin is slow or the proxy restarts between them.
CALL_GAP_SECONDS = 30.0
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
    def raised_limits(self) -> set[str]:
        return {name for name in LIMITS if (self.new[name] or 0) > (self.old[name] or math.inf)}

    @property
    def touches(self) -> set[str]:
        """A container's CPU request and limit travel in one call; a pod's don't."""
        keys = set(self.fields)
        cpu = {f"{self.target}/cpu_request", f"{self.target}/cpu_limit"}
        return keys | cpu if self.target != POD and keys & cpu else keys

    @property
    def left_behind(self) -> Values:
        return {key: [value] for key, name in self.fields.items() if (value := self.old[name]) is not None}


@dataclass(frozen=True, slots=True)
class Footprint:
    """Of a step that was applied."""

    touched: list[str]
    is_memory_pass: bool
    left_behind: Values


@dataclass(slots=True)
class Rollback:
    #: The latest steps, as many as could be one resize.
    trail: list[Footprint] = field(default_factory=list)
    #: On the ledger's clock.
    last_step_at: float = 0.0
    way_back: Values = field(default_factory=dict)
    refused_keys: list[str] = field(default_factory=list)

    def leads_back(self, step: Step) -> bool:
        return all(step.new[name] in self.way_back.get(key, ()) for key, name in step.fields.items())

    def applied(self, step: Step, now: float) -> None:
        left_behind = step.left_behind
        if self.leads_back(step):
            self._went_back(step)
        elif not step.touches.isdisjoint((*self.refused_keys, *self.way_back)):
            # The same resize may yet be refused further on, and then all of this counts again.
            left_behind = _joined(self.way_back, left_behind)
            self.way_back, self.refused_keys = {}, []
        footprint = Footprint(sorted(step.touches), step.is_memory_pass, left_behind)
        self.trail, self.last_step_at = [*self._resize_so_far(step, now), footprint], now

    def refused(self, step: Step, now: float) -> None:
        done = self._resize_so_far(step, now)
        self.way_back = _joined(self.way_back, *(footprint.left_behind for footprint in done))
        self.refused_keys = sorted(step.touches) if self.way_back else []
        self.trail, self.last_step_at = [], 0.0

    def strayed(self, step: Step, now: float) -> None:
        """The step failed, or was declined, and may have taken effect nonetheless."""
        self.way_back = _joined(self.way_back, step.left_behind)
        self.refused(step, now)

    def rolled_back(self) -> None:
        """The last step is undone. That opens no way back, because a user's quick undo looks the same."""
        self.trail = self.trail[:-1]

    def _resize_so_far(self, step: Step, now: float) -> list[Footprint]:
        def fits(earlier: Footprint) -> bool:
            in_order = earlier.is_memory_pass or not step.is_memory_pass
            return in_order and step.touches.isdisjoint(earlier.touched)

        if abs(now - self.last_step_at) > CALL_GAP_SECONDS:
            return []
        return list(takewhile(fits, reversed(self.trail)))[::-1]

    def _went_back(self, step: Step) -> None:
        for key, name in step.fields.items():
            values = self.way_back.pop(key)
            position = next(index for index, value in enumerate(values) if value == step.new[name])
            if position:
                self.way_back[key] = values[:position]
        if not self.way_back:
            self.refused_keys = []


def _joined(*parts: Values) -> Values:
    joined: Values = {}
    for part in parts:
        for key, values in part.items():
            distinct = list(dict.fromkeys((*joined.get(key, ()), *values)))
            joined[key] = distinct[:1] + distinct[1:][1 - MAX_EARLIER_VALUES :]
    return joined
