"""How long to wait before looking again, when looking keeps finding nothing."""

STEP_SECONDS = 0.1
MAX_SECONDS = 1.0
IDLE_PASSES = 3


class Backoff:
    """100 ms at first. After three idle passes each further wait is 100 ms longer, up to 1 s."""

    def __init__(self) -> None:
        self._idle_passes = 0

    @property
    def seconds(self) -> float:
        return min(STEP_SECONDS * max(self._idle_passes - IDLE_PASSES + 2, 1), MAX_SECONDS)

    def idle(self) -> None:
        self._idle_passes += 1

    def reset(self) -> None:
        self._idle_passes = 0
