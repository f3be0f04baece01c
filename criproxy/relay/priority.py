"""Lets the event loop run as soon as a call arrives.

The kubelet makes most calls one after another. Among a burst's many processes, the loop would wait for a
processor six times as long as it works.
"""

import os
from contextlib import suppress

#: The unit's `LimitNICE=` allows this much.
NICENESS = -15


def go_first() -> None:
    """For this thread, not those or the processes that it starts. An operator's own choice stands."""
    with suppress(OSError):
        if os.getpriority(os.PRIO_PROCESS, 0) == 0 and os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_OTHER | os.SCHED_RESET_ON_FORK, os.sched_param(0))
            os.setpriority(os.PRIO_PROCESS, 0, NICENESS)
