"""The daemon on a socket that another process holds. tests/real/test_systemd.py has systemd's part."""

import fcntl
import os
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from criproxy.service.bypass import is_bypassed
from criproxy.testing import Daemon, FakeKubelet
from tests import forking
from tests.waiting import wait_for

#: The socket comes as standard input, and moves to where systemd would put it.
ACTIVATE = 'exec 3<&0 </dev/null; LISTEN_PID=$$ LISTEN_FDS=1 exec "$@"'


@pytest.fixture
def bypass(folder):
    return folder / "bypass.sock"


@pytest.fixture
def held(folder, runtime, bypass):
    """`held(*flags)` is a daemon whose socket the test holds."""
    with socket.socket(socket.AF_UNIX) as listener:

        def spawn(command, log):
            with log.open("ab") as output:
                activated = ["sh", "-c", ACTIVATE, "sh", *command]
                return subprocess.Popen(activated, stdin=listener, stdout=output, stderr=output)

        def make(*flags):
            daemon = Daemon(folder / "d", runtime.endpoint, f"--take-over={bypass}", *flags, spawn=spawn)
            listener.bind(str(daemon.listen))
            listener.listen()
            return daemon

        yield make


def test_serving_ends_the_bypass_and_keeps_it_out(held, bypass):
    os.link((daemon := held()).listen, bypass)
    with daemon, FakeKubelet(daemon.listen) as kubelet:
        assert kubelet.call("Version").runtime_version == "simulated"
        assert not bypass.exists()
        lock = os.open(daemon.listen.parent, os.O_RDONLY)
        with pytest.raises(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.close(lock)
    assert daemon.listen.is_socket()


def test_a_call_between_two_daemons_waits_for_the_second(held):
    with held() as daemon, FakeKubelet(daemon.listen) as kubelet, ThreadPoolExecutor() as pool:
        assert kubelet.call("Version")
        assert daemon.stop() == 0
        waiting = pool.submit(kubelet.call, "Version")
        daemon.start()
        assert waiting.result().runtime_version == "simulated"


def test_a_daemon_that_holds_back_says_so_and_its_exit_leaves_the_bypass(held, bypass):
    os.link((daemon := held("--take-over-delay=1h")).listen, bypass)
    with daemon:
        wait_for(lambda: daemon.logs("daemon.degraded"))
        assert "the bypass serves the kubelet" in " ".join(daemon.client.status().warnings)
        assert daemon.stop() == 0
    assert is_bypassed(daemon.listen, bypass)


def test_a_live_socket_that_it_was_not_given_is_never_taken(held, bypass):
    os.link((daemon := held()).listen, bypass)
    for flags, refusal in (([], "in use"), ([f"--take-over={daemon.listen}"], "only the bypass has")):
        result = forking.run([*daemon.command, *flags], timeout=120)
        assert (result.returncode, refusal in result.stderr) == (1, True), result.stderr
    assert is_bypassed(daemon.listen, bypass)
