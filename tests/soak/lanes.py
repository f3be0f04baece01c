"""Runs several kinds of trouble side by side, each on a thread and with random choices of its own."""

import random
import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass
from datetime import UTC, datetime


@dataclass(frozen=True)
class Lane:
    #: Takes a `Turn`. What it breaks, it mends before it returns.
    act: Callable
    #: The mean rest between two turns.
    rest_seconds: float


class Diary:
    """What was done and when, to lay beside the node's logs."""

    def __init__(self):
        self.lines = []

    def note(self, what, detail=""):
        self.lines.append((datetime.now(UTC), what, detail))

    def counts(self):
        return Counter(what for _, what, _ in self.lines)

    def __str__(self):
        return "".join(f"{at:%H:%M:%S.%f} {what} {detail}\n" for at, what, detail in self.lines)


class Turn(random.Random):
    def __init__(self, seed, over, diary):
        super().__init__(seed)
        self.note = diary.note
        self._over = over
        self._decks = {}

    def linger(self, least_seconds, most_seconds):
        """Let that much time pass. False, at once, when the phase is over."""
        return not self._over.wait(self.uniform(least_seconds, most_seconds))

    def deal(self, *cards):
        """Like `choice`, but each card comes up once before any comes up again: short runs need that."""
        deck = self._decks.setdefault(cards, [])
        if not deck:
            deck += self.sample(cards, len(cards))
        return deck.pop()


def run_lanes(lanes, seconds, seed, diary):
    """Each lane takes its first turn in the first third of the time."""
    over = threading.Event()

    def drive(lane):
        turn = Turn(f"{seed}/{lane.act.__name__}", over, diary)
        going = turn.linger(0, min(lane.rest_seconds, seconds / 3))
        while going:
            lane.act(turn)
            going = turn.linger(0, 2 * lane.rest_seconds)

    with ThreadPoolExecutor(len(lanes)) as threads:
        futures = [threads.submit(drive, lane) for lane in lanes]
        try:
            wait(futures, seconds, FIRST_EXCEPTION)
        finally:
            over.set()
    for future in futures:
        future.result()
