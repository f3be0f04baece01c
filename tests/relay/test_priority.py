import os
import subprocess
import sys
from pathlib import Path

import pytest

from criproxy.relay.priority import NICENESS
from criproxy.testing import FakeKubelet

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root may raise a priority")
SHOW = """
import os, resource, subprocess, threading
from criproxy.relay.priority import go_first
def show(): print(os.nice(0), flush=True)
{before}
go_first()
show()
(thread := threading.Thread(target=show)).start(); thread.join()
subprocess.run(["nice"])
"""
UNPRIVILEGED = "resource.setrlimit(resource.RLIMIT_NICE, (0, 0)); os.setuid(65534)"
UNSUPPORTED = "from unittest.mock import Mock; os.sched_getscheduler = Mock(side_effect=OSError(38, ''))"


@as_root
@pytest.mark.parametrize(
    ("before", "expected"),
    [
        ("", [NICENESS, 0, 0]),
        ("os.nice(3)", [3, 3, 3]),
        ("os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))", [0, 0, 0]),
        (UNPRIVILEGED, [0, 0, 0]),
        (UNSUPPORTED, [0, 0, 0]),
    ],
)
def test_only_the_thread_that_asks_goes_first_and_only_if_nobody_chose_otherwise(before, expected):
    code = SHOW.format(before=f"os.setpriority(os.PRIO_PROCESS, 0, 0); {before}")
    assert list(map(int, subprocess.check_output([sys.executable, "-c", code]).split())) == expected


@as_root
def test_in_a_daemon_that_is_the_loop(runtime, start_daemon):
    daemon = start_daemon(runtime.endpoint)
    with FakeKubelet(daemon.endpoint) as kubelet:
        kubelet.call("Version")
    threads = [int(each.name) for each in Path(f"/proc/{daemon.pid}/task").iterdir()]
    raised = [each for each in threads if os.getpriority(os.PRIO_PROCESS, each) != os.nice(0)]
    assert raised == ([] if os.nice(0) else [daemon.pid])
