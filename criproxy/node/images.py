"""What the kubelet's settings mean for an image that it didn't pull itself."""

from contextlib import suppress

from criproxy.node.kubelet import Kubelet

_DISK_SIGNALS = ("imagefs.available", "nodefs.available")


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
