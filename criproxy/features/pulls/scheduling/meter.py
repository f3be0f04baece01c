"""A download rate, from counts that rise in steps."""

from collections import deque
from statistics import linear_regression

#: A runtime may report each stream's bytes only this many at a time.
STEP_BYTES = 2**20
#: A rate takes at least this long and two steps of each stream. It is smoothed over so many looks.
SHORTEST_SECONDS = 0.48
SMOOTH_POINTS = 20
MAX_POINTS = 600
#: Counts this close in time come from one look at the runtime.
SAME_LOOK_SECONDS = 0.06
#: Rates that differ by less than this share may be the same.
ERROR_SHARE = 0.12


class Meter:
    def __init__(self, peak: float = 0.0) -> None:
        self.total_bytes = 0
        #: None until there is a steady figure.
        self.rate: float | None = None
        self.is_rising = False
        #: The highest that it is sure to have reached, in all and for each stream.
        self.peak, self.stream_peak = peak, 0.0
        #: The most streams at once, lately.
        self.streams = 1
        self._points: deque[tuple[float, int, int]] = deque(maxlen=MAX_POINTS)
        self._rated_at = 0.0

    @property
    def is_young(self) -> bool:
        return len(self._points) < SMOOTH_POINTS

    def mark(self, now: float, streams: int) -> None:
        """Note the total. Time counts from the first mark with a stream."""
        points = self._points
        if now - points[-1][0] < SAME_LOOK_SECONDS if points else not streams:
            return
        points.append((now, self.total_bytes, streams))
        if len(points) < 3 or (points[-2][1] == self.total_bytes and now - self._rated_at < SHORTEST_SECONDS):
            return
        self._rated_at, self.streams = now, 1
        for size, (then, total_bytes, count) in enumerate(reversed(points), 1):
            self.streams = max(self.streams, count)
            sure_bytes = self.total_bytes - total_bytes - STEP_BYTES * self.streams
            if (
                sure_bytes >= STEP_BYTES * self.streams and now - then >= SHORTEST_SECONDS
            ) or size == MAX_POINTS:
                self.stream_peak = max(self.stream_peak, sure_bytes / (now - then) / self.streams)
                times, totals, counts = zip(*list(points)[-max(size, SMOOTH_POINTS) :], strict=True)
                self.rate = max(linear_regression(times, totals).slope, 1.0)
                self.peak = max(self.peak, self.rate - STEP_BYTES * max(counts) / (now - times[0]))
                self.is_rising = (
                    linear_regression(times[-size:], totals[-size:]).slope > (1 + ERROR_SHARE) * self.rate
                )
                return
