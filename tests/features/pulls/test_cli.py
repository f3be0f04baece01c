"""`criproxy pulls` and `criproxy pull`, with a real daemon."""

import json
import math
import os
import pty
import select
import signal
import subprocess
import sys

import grpc
import pytest

from criproxy import testing
from criproxy.cri.v1 import cri_pb2 as cri
from criproxy.testing.kubelet import FakePod
from tests.features.pulls.support import MIB, SECONDS, failure, policy, wait_state
from tests.scraping import metric
from tests.waiting import wait_for


@pytest.fixture
def daemon(runtime, start_daemon):
    daemon = start_daemon(runtime.endpoint, policies=policy(maxParallel=2))
    # Once it knows that the runtime is containerd, the daemon waits longer for a lease.
    runtime.define_image("warm.example/up", [])
    list(daemon.client.pulls.pull("warm.example/up"))
    return daemon


def start(daemon, *arguments, **options):
    command = [sys.executable, "-m", "criproxy", *arguments, f"--admin-socket={daemon.admin_socket}"]
    return subprocess.Popen(command, **options)


def test_list_cancel_and_metrics(runtime, daemon, cli):
    assert json.loads(cli("pulls", "-o", "json", daemon=daemon).stdout) == []
    runtime.set_link_rate(0)
    with testing.FakeKubelet(daemon.endpoint) as kubelet:
        calls = []
        for image, state in [("a", "downloading"), ("b", "downloading"), ("c\x1b[2J", "queued")]:
            calls.append(
                kubelet.start_pull(image, pod=FakePod.named(f"web-{image[0]}"), auth=("ann", "hunter2"))
            )
            wait_state(daemon, image.replace("\x1b", "\\x1b"), state)
        listed = json.loads(cli("pulls", "-o", "json", daemon=daemon).stdout)
        assert [(p["state"], p["bytesDone"], p["bytesTotal"]) for p in listed] == [
            ("downloading", 0, MIB),
            ("downloading", 0, MIB),
            ("queued", None, None),
        ]
        table = cli("pulls", daemon=daemon).stdout
        assert "default/web" in table
        assert "queued at position 1, waiting for a free slot" in table
        assert "\x1b" not in table
        for pods, images in [(["web-b"], "b"), (["default/web-[ab]"], "ab"), (["x/web-a", "*-c"], "c")]:
            chosen = cli("pulls", "-o", "json", *(f"--pod={pod}" for pod in pods), daemon=daemon).stdout
            assert [pull["image"][0] for pull in json.loads(chosen)] == list(images)
        assert "is no pod" in cli("pulls", "--pod=a/b/c", daemon=daemon, code=1).stderr
        assert [metric(daemon, f"criproxy_pulls_{name}") for name in ("in_flight", "queued", "paused")] == [
            2,
            1,
            0,
        ]

        assert "Cancelled pull" in cli("pulls", "cancel", listed[0]["id"], daemon=daemon).stdout
        assert failure(calls[0])[0] is grpc.StatusCode.CANCELLED
        assert (
            "is queued or running"
            in cli("pulls", f"--admin-socket={daemon.admin_socket}", "cancel", "x", code=1).stderr
        )
        runtime.set_link_rate(1000)
        wait_for(lambda: metric(daemon, "criproxy_pull_bytes_total", registry="docker.io"))
        runtime.set_link_rate(math.inf)
        assert all(call.result(SECONDS).image_ref for call in calls[1:])
    results = [
        metric(daemon, "criproxy_pulls_total", registry="docker.io", result=r)
        for r in ("success", "cancelled")
    ]
    assert results == [2, 1]
    assert metric(daemon, "criproxy_pull_queue_seconds_count") == 4
    assert "hunter2" not in daemon.log_path.read_text()


def test_pull_reads_standard_input_skips_what_is_present_and_names_what_failed(runtime, daemon, cli):
    runtime.define_image("here", present=True)
    runtime.define_image("gone", error="gone: not found")
    names = "\ufeffhere\r\n# a comment\n\ngone z  a z\n"
    result = cli("pull", "-", "--serial", "--if-not-present", daemon=daemon, input=names, code=1)
    assert "here  done: already present" in result.stdout
    assert result.stderr == "Error: 1 of 4 pulls failed\ngone: gone: not found\n"
    asked = [cri.PullImageRequest.FromString(call.request).image.image for call in runtime.calls("PullImage")]
    assert (asked, runtime.peak_pulls) == (["warm.example/up", "gone", "z", "a"], 1)

    (pulled,) = json.loads(cli("pull", "here", "-o", "json", daemon=daemon).stdout)
    assert (pulled["image"], pulled["state"], pulled["result"]) == ("here", "done", "success")
    assert "names no image" in cli("pull", "-", daemon=daemon, input="", code=1).stderr
    assert "is no image reference" in cli("pull", "ok", "not ok", daemon=daemon, code=1).stderr


def test_watching_gives_lines_in_a_pipe_and_bars_on_a_terminal_and_interrupting_cancels(runtime, daemon):
    runtime.define_image("[red]big", [900 * MIB])
    runtime.set_link_rate(5 * MIB)
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm-256color", "COLUMNS": "120", "LINES": "24", "PYTHONUTF8": "1"}
    puller = start(daemon, "pull", "[red]big", "other", stdout=terminal, env=environment)
    watcher = start(daemon, "pulls", "--watch", stdout=subprocess.PIPE, text=True)
    drawn = bytearray()

    def has_bar():
        while select.select([screen], [], [], 0)[0]:
            drawn.extend(os.read(screen, 65536))
        return all(part.encode() in drawn for part in ("━", "[red]big", "% of 900 MiB", "other  done"))

    try:
        wait_for(has_bar)
        line = next(line for line in watcher.stdout if "left" in line)
        assert "[red]big  downloading: " in line
        assert "\x1b" not in line
        puller.send_signal(signal.SIGINT)
        wait_for(lambda: has_bar() and puller.poll() is not None)
        assert any("[red]big  failed: " in line for line in watcher.stdout)
        wait_for(lambda: not (runtime.pulls_in_flight or runtime.leases))
        assert daemon.client.status().features["pulls"]["watchers"] == 1
        watcher.send_signal(signal.SIGINT)
        assert watcher.wait(SECONDS) == 0
        wait_for(lambda: daemon.client.status().features["pulls"]["watchers"] == 0)
    finally:
        for process in (puller, watcher):
            process.kill()
            process.communicate()
        os.close(screen)
        os.close(terminal)
