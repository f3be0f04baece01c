"""What the kubelet's settings mean for an image that it didn't pull itself."""

import re
import time
from contextlib import suppress
from typing import NamedTuple

from criproxy.node.kubelet import Kubelet, is_true
from criproxy.node.processes import Process

GATE = "KubeletEnsureSecretPulledImages"
POLICY = "imagePullCredentialsVerificationPolicy"
#: The kubelet has the gate on by default from this version.
_ON_FROM = (1, 35)
#: A report's time and a process's start are each cut to a second.
_ROUNDING_SECONDS = 2
#: By this age a kubelet has replaced a former one's report.
_REPORTED_SECONDS = 10
_DISK_SIGNALS = ("imagefs.available", "nodefs.available")


class Reported(NamedTuple):
    """A Node's word on its kubelet, and when that was last renewed, in epoch seconds."""

    version: str = ""
    at: float = 0.0

    def is_from(self, process: Process) -> bool:
        """And not from a kubelet before it, which may have been of another version."""
        is_settled = time.time() - process.started_at > _REPORTED_SECONDS
        return self.at >= process.started_at - _ROUNDING_SECONDS * is_settled


def why_secrets_are_unsafe(kubelet: Kubelet | None, reported: Reported, repository: str = "") -> str | None:
    """None if an image that we fetch with a pod's secret is no more open than one that the kubelet pulls."""
    if kubelet is None:
        return "no running kubelet was found"
    if not kubelet.knows(POLICY) or kubelet.newer_files:
        return "the kubelet may run on other settings than its files show"
    policy = kubelet[POLICY].value
    exempt = map(str, kubelet["preloadedImagesVerificationAllowlist"].value)
    if policy in ("AlwaysVerify", "NeverVerify") or (
        policy == "NeverVerifyAllowlistedImages" and not any(_exempts(each, repository) for each in exempt)
    ):
        return None
    gates = kubelet["featureGates"].value
    version = re.match(r"v?(\d+)\.(\d+)", reported.version)
    if gates.get(GATE) is not None:
        is_on = is_true(gates[GATE])
    elif version and kubelet.process and reported.is_from(kubelet.process):
        is_on = (int(version[1]), int(version[2])) >= _ON_FROM or is_true(gates.get("AllAlpha"))
    else:
        return f"the kubelet's version, and so whether it has {GATE} on, is unknown"
    return f"with {GATE} on, the kubelet would let every pod use such an image" if is_on else None


def _exempts(pattern: str, repository: str) -> bool:
    return repository.startswith(pattern[:-1]) if pattern.endswith("/*") else repository == pattern


def reserves(kubelet: Kubelet | None) -> list[str]:
    """With less of the disk free than any of these, such as `15%` or `10Gi`, it collects images or evicts."""
    kubelet, found = kubelet or Kubelet(None), []
    for name in ("evictionHard", "evictionSoft"):
        for signal in _DISK_SIGNALS:
            with suppress(KeyError):
                found.append(str(kubelet[name].value[signal]))
    # To the kubelet, 100% turns a threshold off.
    return [
        f"{100 - kubelet['imageGCHighThresholdPercent'].value}%",
        *(each for each in found if each != "100%"),
    ]
