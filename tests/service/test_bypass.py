"""The daemon's side of the take-over. tests/real/test_systemd.py has the whole of it."""

import fcntl
import os
import socket
import stat

import pytest

from criproxy.service.bypass import is_bypassed
from criproxy.testing import Daemon, FakeKubelet
from tests import forking
from tests.waiting import wait_for


@pytest.fixture
def bypass(folder):
    with socket.socket(socket.AF_UNIX) as relay:
        relay.bind(str(folder / "bypass.sock"))
        relay.listen()
        yield folder / "bypass.sock"


def bypassed_daemon(folder, runtime, bypass, *flags):
    daemon = Daemon(folder / "d", runtime.endpoint, *flags, spawn=forking.spawn)
    os.link(bypass, daemon.listen)
    return daemon


def test_the_link_is_replaced_and_the_bypass_keeps_its_own_name(folder, runtime, bypass):
    with bypassed_daemon(folder, runtime, bypass, f"--take-over={bypass}") as daemon:
        wait_for(lambda: not is_bypassed(daemon.listen, bypass))
        with FakeKubelet(daemon.listen) as kubelet:
            assert kubelet.call("Version").runtime_version == "simulated"
        assert stat.S_IMODE(daemon.listen.stat().st_mode) == 0o600
        lock = os.open(daemon.listen.parent, os.O_RDONLY)
        with pytest.raises(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.close(lock)
    assert bypass.is_socket()


def test_a_daemon_that_holds_back_says_so_and_its_exit_leaves_the_link(folder, runtime, bypass):
    flags = (f"--take-over={bypass}", "--take-over-delay=1h")
    with bypassed_daemon(folder, runtime, bypass, *flags) as daemon:
        wait_for(lambda: daemon.logs("daemon.degraded"))
        assert "the bypass serves the kubelet" in " ".join(daemon.client.status().warnings)
        assert daemon.stop() == 0
    assert is_bypassed(daemon.listen, bypass)


@pytest.mark.parametrize(
    ("take_over", "refusal"),
    [(None, "in use"), ("other.sock", "in use"), ("d/criproxy.sock", "a name that only the bypass has")],
)
def test_no_other_live_socket_is_taken(folder, runtime, bypass, take_over, refusal):
    flags = [f"--take-over={folder / take_over}"] if take_over else []
    daemon = bypassed_daemon(folder, runtime, bypass, *flags)
    result = forking.run(daemon.command, timeout=120)
    assert (result.returncode, refusal in result.stderr) == (1, True), result.stderr
    assert is_bypassed(daemon.listen, bypass)
