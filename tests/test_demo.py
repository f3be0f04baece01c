import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from criproxy.demo import runner
from criproxy.demo.screen import Screen
from criproxy.demo.stage import SceneError

COMMAND = [sys.executable, "-m", "criproxy", "demo"]


@pytest.fixture
def environment(folder):
    """The demo's files go to `folder`. Nothing of them, and no process that names them, may be left."""
    yield {"PATH": os.environ["PATH"], "TMPDIR": str(folder), "TERM": "xterm-256color"}
    assert list(folder.iterdir()) == []
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            assert bytes(folder) not in (path / "cmdline").read_bytes()


def test_in_a_pipe_every_scene_plays_in_plain_text(cli, environment):
    result = cli("demo", env=environment)
    assert "\n== Done in " in result.stdout
    assert "$ criproxy status" in result.stdout
    assert "\x1b" not in result.stdout
    assert result.stderr == ""


def test_on_a_terminal_it_is_in_colour(environment):
    ours, theirs = pty.openpty()
    with (
        subprocess.Popen([*COMMAND, "relay"], stdout=theirs, env=environment) as demo,
        open(ours, "rb", 0) as screen,
    ):
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # a terminal that nobody holds fails its reader
            while chunk := screen.read(4096):
                shown += chunk
    assert demo.returncode == 0
    assert b"\x1b[1;36mPods run through the proxy" in shown


@pytest.mark.parametrize(("number", "send"), [(signal.SIGINT, os.killpg), (signal.SIGTERM, os.kill)])
def test_an_interrupted_demo_clears_up(environment, number, send):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(COMMAND, env=environment, start_new_session=True, text=True, **pipes) as demo:
        next(line for line in demo.stdout if "$ criproxy" in line)
        send(demo.pid, number)
        errors = demo.communicate()[1]
    assert (demo.returncode, errors) == (128 + number, "")


def test_a_scene_that_does_not_see_what_it_shows_fails_the_demo(monkeypatch):
    def play(stage):
        with pytest.raises(SceneError, match="didn't show 'pigs'"):
            stage.run("status", shows=["containerd", "pigs"])
        with pytest.raises(SceneError, match="exited with 2, not 0"):
            stage.run("status", "--wings")
        stage.expect(stage.runtime.calls("RunPodSandbox"), "pigs fly")

    monkeypatch.setattr(runner.relay, "play", play)
    with pytest.raises(SceneError, match="the relay scene: this didn't hold: pigs fly"):
        runner.play(["relay"], Screen())


def test_a_command_runs_beside_a_scene_and_ends_with_it(monkeypatch, capsys):
    def play(stage):
        with stage.follow("simulate", "--listen=other.sock") as lines:
            stage.wait_for(lambda: lines, "its first line")
        assert not (stage.folder / "other.sock").exists()
        stage.reset(containerd_api=False)
        assert stage.kubelet.call("Version").runtime_name == "simulator"

    monkeypatch.setattr(runner.relay, "play", play)
    runner.play(["relay"], Screen())
    assert "    Simulating a container runtime at other.sock\n" in capsys.readouterr().out
