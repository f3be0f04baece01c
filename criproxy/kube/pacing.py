"""How soon to try again, and how fast to send."""

from criproxy.core.backoff import Backoff, doubling

WAITS = doubling(0.5, 20)


def retries() -> Backoff:
    return Backoff(WAITS, jitter=True)


class RateLimit:
    """Allows `burst` at once, and `per_second` in the long run."""

    def __init__(self, per_second: float, burst: int) -> None:
        self._gap_seconds = 1 / per_second
        self._credit_seconds = (burst - 1) / per_second
        self.free_at = float("-inf")

    def spend(self, now: float) -> None:
        self.free_at = max(self.free_at, now - self._credit_seconds) + self._gap_seconds
