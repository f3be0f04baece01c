"""Memory that was just raised can't be lowered for a while, which stops an autoscaler from flapping.

Install this folder into criproxy's environment, and name the plugin in a ResizePolicy:

    plugin: {name: cooldown, config: {seconds: 300}}
"""

import threading
import time
from collections.abc import Mapping
from typing import Any

from criproxy.plugin import Accept, Decline, Outcome, Resize, ResizePlugin


class Cooldown(ResizePlugin):
    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        self._seconds = float(config.get("seconds", 300))
        self._cool_at: dict[object, float] = {}
        self._lock = threading.Lock()

    def judge(self, resize: Resize) -> Accept | Decline:
        if _growth_bytes(resize) < 0 and time.monotonic() < self._cool_at.get(_whose(resize), 0):
            return Decline(f"its memory was raised less than {self._seconds:g}s ago")
        return Accept()

    def learn(self, resize: Resize, outcome: Outcome) -> None:
        if outcome.result == "Applied" and _growth_bytes(resize) > 0:
            now = time.monotonic()
            with self._lock:
                self._cool_at = {whose: at for whose, at in self._cool_at.items() if at > now}
                self._cool_at[_whose(resize)] = now + self._seconds


def _whose(resize: Resize) -> object:
    return resize.pod.uid, resize.container


def _growth_bytes(resize: Resize) -> float:
    old, new = resize.old.memory_limit, resize.new.memory_limit
    if old is None or new is None:
        raise ValueError("the memory limit is unknown")  # leaves the verdict to failurePolicy
    return 0 if new == old else new - old
