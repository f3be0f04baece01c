"""When the disk counts as busy."""

#: Pressure falls as soon as pulls are held back, so it must fall well below the limit to release them.
RELEASE_SHARE = 0.8


def is_busy(percent: float | None, limit: float | None, was_busy: bool) -> bool:
    if percent is None or limit is None:
        return False
    return percent > (limit * RELEASE_SHARE if was_busy else limit)
