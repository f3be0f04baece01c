"""The entries of the admin feed, and the state that they add up to. No I/O."""

from dataclasses import dataclass

from criproxy.core.recent import Recent
from criproxy.core.subject import NOBODY, Subject
from criproxy.features.events.limits import MAX_REMEMBERED
from criproxy.features.events.values import STEPS, Stage, type_name

GAP = "gap"
UNKNOWN = "unknown"
#: Gives a run of the daemon its first number. No reader is shown it.
RESTART = "restart"
STAGES = {type_name(is_sandbox, stage): stage for is_sandbox in (True, False) for stage in STEPS.values()}


@dataclass(frozen=True, slots=True)
class Entry:
    """Names and outcomes only, as safe text: never a label, an annotation or a status message."""

    sequence: int
    unix_seconds: float
    type: str
    #: `runtime`, `synthetic` or `proxy`.
    origin: str
    summary: str
    subject: Subject = NOBODY
    id: str = ""
    sandbox_id: str = ""
    attempt: int | None = None
    exit_code: int | None = None
    reason: str = ""
    finished_ns: int = 0
    #: Part of the state that follows a gap, and perhaps no news.
    restated: bool = False


class Told:
    """What a reader of the whole feed takes the runtime's state to be."""

    def __init__(self) -> None:
        #: The latest step of each sandbox and container that isn't deleted.
        self.latest = Recent[str, Entry](MAX_REMEMBERED)
        #: For each that is: whether its stop was told.
        self.deleted = Recent[str, bool](MAX_REMEMBERED)
        #: The number of the newest gap.
        self.gap = 0

    def stage(self, any_id: str) -> Stage:
        if entry := self.latest.get(any_id):
            return STAGES[entry.type]
        return Stage.DELETED if any_id in self.deleted else Stage.NOTHING

    def lacks(self, any_id: str, stage: Stage) -> bool:
        """An exit is worth telling even after the deletion, which a runtime may send ahead of it."""
        return stage > self.stage(any_id) or (stage is Stage.STOPPED and self.deleted.get(any_id) is False)

    def add(self, entry: Entry) -> None:
        if entry.type == GAP:
            self.gap = entry.sequence
        elif not entry.id:
            return
        elif entry.id in self.deleted:
            self.deleted[entry.id] = True
        elif STAGES[entry.type] is Stage.DELETED:
            self.deleted[entry.id] = self.stage(entry.id) is Stage.STOPPED
            self.latest.pop(entry.id, None)
        else:
            self.latest[entry.id] = entry

    def unchanged_since(self, sequence: int) -> list[Entry]:
        """Sandboxes come first."""
        entries = [entry for entry in self.latest.values() if entry.sequence <= sequence]
        return sorted(entries, key=lambda entry: entry.id != entry.sandbox_id)
