"""Tells one patch from the next, so that each counts once for a verdict, however often it is retried."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from criproxy.core.recent import Recent
from criproxy.features.resize.ledger import MAX_PODS
from criproxy.features.resize.patch import Patch
from criproxy.features.resize.rollback import Step
from criproxy.features.resize.sizes import UNKNOWN
from criproxy.features.resize.timing import NEXT_CALL_SECONDS

#: The kubelet retries each second, and at worst with its sync of the pod, every minute and a half.
RETRY_SECONDS = 120.0


@dataclass(slots=True)
class _Counted:
    last_at: float = 0.0
    #: What the patch is known to ask for, by `container/field`.
    values: dict[str, float | None] = field(default_factory=dict)
    verdicts: set[str] = field(default_factory=set)

    def goes_on(self, values: Mapping[str, float | None], now: float) -> bool:
        shared = values.keys() & self.values.keys()
        is_soon = now - self.last_at <= (RETRY_SECONDS if shared else NEXT_CALL_SECONDS)
        return is_soon and all(values[key] == self.values[key] for key in shared)


class Tally:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._pods = Recent[str, _Counted](MAX_PODS)

    def is_news(
        self, sandbox_id: str, step: Step, patch: Patch | None, verdict: str, arrived_at: float
    ) -> bool:
        # Without the old size, a call shows values that the next call of its patch may yet change.
        mark = "?" if step.old == UNKNOWN else ""
        values = {key + mark: step.new[name] for key, name in step.fields.items()}
        for target, wanted in patch.targets.items() if patch else ():
            values |= {f"{target}/{name}": value for name, value in wanted.size.known().items()}
        counted = self._pods.get(sandbox_id)
        if counted is None or not counted.goes_on(values, arrived_at):
            counted = _Counted()
        self._pods[sandbox_id], counted.last_at = counted, self._clock()
        counted.values |= values
        is_news = verdict not in counted.verdicts
        counted.verdicts.add(verdict)
        return is_news
