"""The daemon's sockets, state and log: nobody else's business, and never a reason to stop forwarding."""

import fcntl
import os
import shutil
import stat
import subprocess
import sys

import grpc
import pytest

from criproxy.testing import Daemon, FakeKubelet
from tests.scraping import metric
from tests.security.rig import all_features
from tests.waiting import wait_for

#: With chmod out of action, every file keeps the mode that it was born with.
WITHOUT_CHMOD = """
import os
os.chmod = os.fchmod = lambda *arguments, **options: None
from criproxy.cli.main import main
main()
"""
DAMAGE = {
    "noise": lambda path: path.write_bytes(b"\xff\x00{" * 100),
    "wrong shape": lambda path: path.write_text('{"version": 1, "data": {"pods": {"a": 7}, "sources": 7}}'),
    "a folder": lambda path: (path.unlink(), path.mkdir()),
}
UNWRITABLE = {
    "read-only": 'mount -t tmpfs -o ro,mode=700 state "$0"',
    "full": 'mount -t tmpfs -o size=4k,mode=700 state "$0" && head -c 4096 /dev/zero >"$0/filler"',
}
PRIVATE_MOUNTS = ["unshare", "--map-root-user", "--mount"]


def spawner(change=list, **options):
    def spawn(command, log_path):
        with log_path.open("ab") as log:
            return subprocess.Popen(change(command), **({"stdout": log, "stderr": log} | options))

    return spawn


def use_every_feature(daemon, name="web"):
    """A pull and a declined resize, which both write state."""
    with FakeKubelet(daemon.endpoint) as kubelet:
        pod = kubelet.run_pod(name, image=f"registry.example/{name}:1", resources={"memory_limit": 2**28})
        kubelet.resize(pod.container_id, memory_limit=2**29)
        with pytest.raises(grpc.RpcError, match="too much"):
            kubelet.resize(pod.container_id, memory_limit=2**31)


def test_sockets_and_state_are_born_private_even_under_umask_000(folder, runtime):
    home = folder / "made/by/criproxy"
    spawn = spawner(lambda command: [sys.executable, "-c", WITHOUT_CHMOD, *command[3:]], umask=0)
    flags = "--enable-faults", f"--state-dir={home}/state", f"--admin-socket={home}/run/admin.sock"
    with Daemon(folder / "d", runtime.endpoint, *flags, policies=all_features(), spawn=spawn) as daemon:
        use_every_feature(daemon)
        wait_for(lambda: len(list(home.glob("state/*.json"))) >= 3, "the state files")
        made = [daemon.listen, folder / "made", *(folder / "made").rglob("*")]
        modes = {path.name: stat.filemode(path.stat().st_mode) for path in made if path.suffix != ".new"}
    assert "admin.sock" in modes
    assert {name: mode for name, mode in modes.items() if not mode.endswith("------")} == {}


def test_damaged_state_is_reported_and_stops_nothing(folder, runtime, start_daemon):
    daemon = start_daemon(runtime.endpoint, "--enable-faults", policies=all_features())
    use_every_feature(daemon)
    daemon.stop()
    healthy = shutil.move(daemon.state_dir, folder / "healthy")
    for number, (name, damage) in enumerate(DAMAGE.items()):
        shutil.copytree(healthy, daemon.state_dir)
        for path in list(daemon.state_dir.iterdir()):
            damage(path)
        reported = len(daemon.logs("daemon.degraded"))
        use_every_feature(daemon.start(), f"web-{number}")
        assert daemon.stop() == 0, name
        assert len(daemon.logs("daemon.degraded")) > reported, name
        shutil.rmtree(daemon.state_dir)


@pytest.mark.parametrize("trouble", UNWRITABLE)
def test_an_unwritable_state_folder_is_reported_and_stops_nothing(folder, runtime, start_daemon, trouble):
    (state := folder / "state").mkdir()
    prefix = [*PRIVATE_MOUNTS, "sh", "-c", f'{UNWRITABLE[trouble]} && exec "$@"', state]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    flags, spawn = ("--enable-faults", f"--state-dir={state}"), spawner(lambda command: [*prefix, *command])
    daemon = start_daemon(runtime.endpoint, *flags, policies=all_features(), spawn=spawn)
    use_every_feature(daemon)
    wait_for(lambda: any("can't write" in text for text in daemon.client.status().warnings), "a warning")
    assert metric(daemon, "criproxy_state_problems") > 0
    assert daemon.stop() == 0


@pytest.mark.parametrize("trouble", ["blocked", "closed", "absent"])
def test_a_useless_log_stops_nothing(runtime, start_daemon, trouble):
    reader, writer = os.pipe()
    with open(reader, "rb") as reading, open(writer, "wb", buffering=0) as writing:
        spawn = spawner(stdout=writer, stderr=writer)
        if trouble == "blocked":
            writing.write(bytes(fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ)))
        elif trouble == "closed":
            reading.close()
        else:  # descriptors 1 and 2 are then free for the daemon's own files and sockets to take
            spawn = spawner(lambda command: ["sh", "-c", 'exec "$@" >&- 2>&-', "sh", *command])
        flags = "--enable-faults", "--log-level=debug"
        daemon = start_daemon(runtime.endpoint, *flags, policies=all_features(), spawn=spawn)
        use_every_feature(daemon)
        if trouble == "closed":
            assert metric(daemon, "criproxy_log_lines_dropped_total") > 0
        assert daemon.stop() == 0
