"""When a pod was last resized, counting the calls of one patch as one resize. No I/O."""

import math
from dataclasses import dataclass, field

from criproxy.features.resize.rollback import CALL_GAP_SECONDS, Step


@dataclass(slots=True)
class Timing:
    """Times are in Unix seconds, because they must outlive the process."""

    last_at: float | None = None
    #: What `last_at` was when the latest resize began.
    earlier_at: float | None = None
    #: What that resize has changed so far. Empty once it is known to be over.
    touched: list[str] = field(default_factory=list)
    last_step_at: float = 0.0
    #: A policy passed its last call without seeing the patch, so the rest must not count as another resize.
    judged_by_call: bool = False

    def seconds_since(self, step: Step, now: float, *, is_new_patch: bool = False) -> float:
        goes_on = self._goes_on(step, now) and (self.judged_by_call or not is_new_patch)
        since = self.earlier_at if goes_on else self.last_at
        return math.inf if since is None else abs(now - since)

    def applied(self, step: Step, now: float, *, counts: bool, judged_by_call: bool) -> None:
        if not self._goes_on(step, now):
            self.earlier_at, self.touched = self.last_at, []
        self.touched = sorted({*self.touched, *step.touches})
        self.last_step_at, self.judged_by_call = now, judged_by_call
        if counts:
            self.last_at = now

    def _goes_on(self, step: Step, now: float) -> bool:
        """Whether the step can belong to the latest resize: soon after, in order, and with nothing twice."""
        in_order = not step.is_memory_pass or all(key.endswith("/memory_limit") for key in self.touched)
        is_soon = abs(now - self.last_step_at) <= CALL_GAP_SECONDS
        return bool(self.touched) and is_soon and in_order and step.touches.isdisjoint(self.touched)
