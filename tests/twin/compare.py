"""Plays a seed on both nodes at once, and reports how they differ."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from tests.twin.allowed import Difference, excuses
from tests.twin.generate import generate
from tests.twin.outcome import KINDS, Outcome
from tests.twin.play import play
from tests.twin.scene import Scene

THIS_CHECKOUT = Path(__file__).parents[2]


@dataclass
class Report:
    scene: Scene
    direct: Outcome
    other: Outcome
    checkout: Path | None  # None if neither node had a proxy, and then no difference is allowed
    seconds: float = 0

    def differences(self):
        """Each with the entries of the list that allow it. If either node is stuck, that is all."""
        order = list(KINDS)
        for fact in sorted({*self.direct.facts, *self.other.facts}, key=lambda f: (order.index(f.kind), f)):
            difference = Difference(fact, self.scene, self.direct, self.other)
            if fact.kind == "stuck":
                yield difference, []
                return
            if len(set(difference.values)) > 1:
                yield difference, excuses(difference) if self.checkout else []

    @property
    def faults(self):
        return [difference for difference, allowed in self.differences() if not allowed]

    def text(self, verbose=False):
        scene, faults = self.scene, len(self.faults)
        lines = [
            f"seed {scene.seed}: {f'{faults} DIFFERENCES' if faults else 'same'} "
            f"({' and '.join(scene.acts)}; containerd {scene.settings.containerd}; "
            f"{self.other.pauses.total()} pauses; {self.seconds:.0f} s)"
        ]
        if not (faults or verbose):
            return lines[0]
        other = "with criproxy" if self.checkout else "direct again"
        for difference, allowed in self.differences():
            if verbose or not allowed:
                first, second = (f"{v:,}" if isinstance(v, int) else v or "no" for v in difference.values)
                mark = f"allowed ({', '.join(allowed)})" if allowed else "FAULT"
                lines.append(f"  {mark}: {difference.fact}: direct, {first}; {other}, {second}")
        for side, outcome in (("direct", self.direct), (other, self.other)):
            lines += [f"  error, {side}: {error}" for error in outcome.errors]
        flag = {None: " --direct", THIS_CHECKOUT: ""}.get(self.checkout, f" --criproxy {self.checkout}")
        replay = f"python -m tests.twin --seeds {scene.seed} {scene.seed + 1}{flag} --logs FOLDER"
        return "\n".join([*lines, str(scene), f"  Replay it with: {replay}"])


def compare(seed, checkout=THIS_CHECKOUT, logs=None):
    scene, began = generate(seed), time.monotonic()
    with ThreadPoolExecutor(2) as threads:
        plays = [
            threads.submit(play, scene, each, logs and logs / str(seed) / side)
            for side, each in (("direct", None), ("other", checkout))
        ]
    return Report(scene, *(each.result() for each in plays), checkout, time.monotonic() - began)
