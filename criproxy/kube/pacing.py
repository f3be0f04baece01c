"""How soon to try again, and how fast to send."""

import random

FIRST_DELAY_SECONDS = 0.5
MAX_DELAY_SECONDS = 20.0


def backoff_seconds(failures: int) -> float:
    """Doubles with each failure in a row. The jitter keeps a fleet from coming back all at once."""
    delay = min(FIRST_DELAY_SECONDS * 2.0 ** min(failures - 1, 16), MAX_DELAY_SECONDS)
    return random.uniform(delay / 2, delay)


class RateLimit:
    """Allows `burst` at once, and `per_second` in the long run."""

    def __init__(self, per_second: float, burst: int) -> None:
        self._gap_seconds = 1 / per_second
        self._credit_seconds = (burst - 1) / per_second
        self.free_at = float("-inf")

    def spend(self, now: float) -> None:
        self.free_at = max(self.free_at, now - self._credit_seconds) + self._gap_seconds
