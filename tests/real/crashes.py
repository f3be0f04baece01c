"""How soon the kubelet hears of a crash."""

import re
from datetime import datetime

from tests.waiting import wait_for

SECONDS_A_DAY = 86400


def crash_and_wait(node, pod):
    """SIGKILL the pod's container. Returns the seconds until the kubelet's own log says that it died."""
    killed_at = datetime.now()
    line = re.compile(rf'^I\d+ (\S+) .*"ContainerDied","Data":"{node.crash_container(pod)}"', re.MULTILINE)
    log = node.processes["kubelet"].log_path
    found = wait_for(lambda: line.search(log.read_text()), "the kubelet to log the crash")
    seen_at = datetime.combine(killed_at, datetime.strptime(found[1], "%H:%M:%S.%f").time())
    return (seen_at - killed_at).total_seconds() % SECONDS_A_DAY
