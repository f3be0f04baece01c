"""Names come from pods, and must not drive the terminal of whoever looks at them."""

import os
import pty
import re
import signal
import subprocess
import sys
import threading
from contextlib import suppress

import grpc
import pytest

from criproxy.testing import FakeKubelet
from tests.security import surfaces
from tests.security.rig import all_features
from tests.waiting import wait_for

# A window title, a bell, a colour that we never use, C1's CSI, right-to-left text and a forged line.
CONTROLS = "\x1b]0;x\x07\x1b[95m\x9b2J\u202e\x08\r\nFORGED"
MARKUP = "[blink]x[/nope]:smile:"
DANGEROUS = re.compile("\x1b]|\x07|\x1b\\[95m|\x9b|\u202e|\x08|^FORGED|\x1b\\[5m|😄", re.MULTILINE)


def hostile(name):
    return f"{name}{MARKUP}{CONTROLS}"


class Command:
    """The real command, writing to a terminal or a pipe."""

    def __init__(self, daemon, arguments, terminal):
        self._reader, writer = pty.openpty() if terminal else os.pipe()
        self._data = b""
        self.process = subprocess.Popen(
            [sys.executable, "-m", "criproxy", *arguments, f"--admin-socket={daemon.admin_socket}"],
            stdin=subprocess.DEVNULL,
            stdout=writer,
            stderr=writer,
            env=os.environ | {"TERM": "xterm-256color", "COLUMNS": "600", "PYTHONUTF8": "1"},
        )
        os.close(writer)
        self._thread = threading.Thread(target=self._read, daemon=True)
        self._thread.start()

    def _read(self):
        with open(self._reader, "rb", buffering=0) as reader, suppress(OSError):  # a terminal's end is EIO
            while piece := reader.read(2**16):
                self._data += piece

    @property
    def text(self):
        return self._data.decode(errors="replace")

    def finish(self):
        self.process.wait(120)
        self._thread.join()
        return self.text


@pytest.fixture
def daemon(runtime, start_daemon):
    """It has seen a pod with hostile names live, and one of that pod's pulls is still under way."""
    flags = "--enable-faults", "--log-level=debug", "--log-format=console"
    daemon = start_daemon(runtime.endpoint, *flags, policies=all_features())
    runtime.define_image(hostile("missing"), error=hostile("error"))
    with FakeKubelet(daemon.endpoint) as kubelet, kubelet.events():
        wait_for(lambda: runtime.event_subscribers, "the subscription")
        pod = kubelet.run_pod(
            hostile("pod"), namespace=hostile("ns"), image=hostile("image"), containers=[hostile("app")]
        )
        with pytest.raises(grpc.RpcError, match="too much"):
            kubelet.resize(pod.container_id, memory_limit=2**31)
        with pytest.raises(grpc.RpcError, match="FORGED"):
            kubelet.pull(hostile("missing"), pod=pod)
        runtime.set_link_rate(0)
        kubelet.start_pull(hostile("slow"), pod=pod)
        wait_for(lambda: runtime.pulls_in_flight, "the pull")
        yield daemon


def assert_inert(outputs, naming):
    for place, text in outputs.items():
        assert not DANGEROUS.search(text), f"{place}: {text!r}"
        assert "Traceback" not in text, text
    for place in naming:
        assert MARKUP in outputs[place], f"{place}: {outputs[place]!r}"


@pytest.mark.parametrize("terminal", [True, False], ids=["terminal", "pipe"])
def test_every_command_prints_hostile_names_as_text(runtime, daemon, terminal):
    # The other commands don't ask whether they write to a terminal, so a pipe gets them in this process.
    commands = {
        name: Command(daemon, name.split(), terminal) for name in surfaces.listings(daemon) if terminal
    }
    runtime.define_image("plain", error=hostile("error"))
    commands["pull"] = Command(daemon, ["pull", "plain"], terminal)
    watch = Command(daemon, ["pulls", "--watch"], terminal)
    try:
        outputs = {name: command.finish() for name, command in commands.items()}
        outputs |= surfaces.command_outputs(daemon)
        wait_for(lambda: "slow[blink]" in watch.text, "the pull to show")
        (pull,) = daemon.client.pulls.list()
        outputs["cancel"] = Command(daemon, ["pulls", "cancel", pull.id], terminal).finish()
        wait_for(lambda: "failed" in watch.text, "the pull's end to show")
    finally:
        watch.process.send_signal(signal.SIGINT)
    outputs |= {"watch": watch.finish(), "log": daemon.log_path.read_bytes().decode()}

    listings = [f"{name} -o table" for name in ("calls", "pulls --all", "resizes", "events --no-follow")]
    assert_inert(outputs, naming=["pull", "cancel", "watch", "log", *listings])
    assert "feature.crashed" not in outputs["log"]
