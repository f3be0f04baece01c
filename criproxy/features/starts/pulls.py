"""Follows the pulls feature's notices, to tell a pull's queueing, download and unpacking apart."""

import time
from dataclasses import replace

from criproxy.core.recent import Recent
from criproxy.features.pulls import notices as pulls
from criproxy.features.starts.record import Mark, Step
from criproxy.notices.bus import Notices

MAX_PULLS = 1000
#: Beyond this a pull's pauses count as download.
MAX_MARKS = 40


class PullStates:
    def __init__(self, notices: Notices) -> None:
        #: By the pull's ID, with times on the steady clock.
        self._pulls = Recent[str, Step](MAX_PULLS)
        notices.subscribe(pulls.PullQueued, self._waits)
        notices.subscribe(pulls.PullPaused, self._waits)
        notices.subscribe(pulls.PullStarted, self._runs)
        notices.subscribe(pulls.PullResumed, self._runs)
        notices.subscribe(pulls.PullSized, self._sized)
        notices.subscribe(pulls.PullDownloaded, self._downloaded)

    def fill_in(self, step: Step, pull_id: str, offset: float) -> bool:
        """Whether there was news."""
        pull = self._pulls.get(pull_id)
        if pull is None or (len(pull.marks), pull.bytes_total) == (len(step.marks), step.bytes_total):
            return False
        step.marks = [replace(mark, at=mark.at + offset) for mark in pull.marks]
        step.bytes_total, step.bytes_fetched = pull.bytes_total, pull.bytes_fetched
        return True

    def _pull(self, pull_id: str) -> Step:
        self._pulls[pull_id] = pull = self._pulls.get(pull_id) or Step("pull", 0)
        return pull

    def _waits(self, notice: pulls.PullQueued | pulls.PullPaused) -> None:
        marks = self._pull(notice.id).marks
        if (notice.waiting_for or marks) and len(marks) < MAX_MARKS:
            marks.append(Mark(time.monotonic(), "queued", str(notice.waiting_for)))

    def _runs(self, notice: pulls.PullStarted | pulls.PullResumed) -> None:
        marks = self._pull(notice.id).marks
        if not marks or marks[-1].state == "queued":
            marks.append(Mark(time.monotonic(), "running"))

    def _sized(self, notice: pulls.PullSized) -> None:
        self._pull(notice.id).bytes_total = notice.bytes_total

    def _downloaded(self, notice: pulls.PullDownloaded) -> None:
        pull = self._pull(notice.id)
        pull.bytes_fetched = notice.bytes_fetched
        pull.marks.append(Mark(time.monotonic(), "unpacking"))
