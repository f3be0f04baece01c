import json
import os
import signal
import subprocess
import sys
from datetime import datetime
from pathlib import Path

from criproxy.testing import FakeKubelet
from tests.features.events.support import facts
from tests.waiting import wait_for


def test_an_interrupt_that_does_not_wake_the_main_thread_still_ends_it(runtime, start_daemon):
    daemon = start_daemon(runtime.endpoint)
    command = [sys.executable, "-m", "criproxy", "events", f"--admin-socket={daemon.admin_socket}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline().startswith("SEQ")
            wait_for(lambda: "(sleeping)" in Path(f"/proc/{process.pid}/status").read_text())
            threads = {int(name) for name in os.listdir(f"/proc/{process.pid}/task")} - {process.pid}
            os.kill(min(threads), signal.SIGINT)  # Linux prefers the thread that is named
            assert process.wait(60) == 0
        finally:
            process.kill()


def test_it_follows_until_interrupted_and_then_shows_history(runtime, start_daemon, cli):
    daemon = start_daemon(runtime.endpoint)
    types = ["-t", "sandbox.started", "-t", "container.started"]
    command = [sys.executable, "-m", "criproxy", "events", f"--admin-socket={daemon.admin_socket}", *types]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process,
        FakeKubelet(daemon.endpoint) as kubelet,
    ):
        try:
            assert process.stdout.readline().split()[:3] == ["SEQ", "TIME", "TYPE"]
            pod = kubelet.run_pod("web\x1b[2J", namespace="shop")
            sandbox, container = (process.stdout.readline().split() for _ in range(2))
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 0
        finally:
            process.kill()
    assert container[2:] == ["container.started", "runtime", "shop/web\\x1b[2J", "app", pod.container_id[:13]]

    wait_for(lambda: facts(daemon)["source"] == "idle")
    options = ["--no-follow", "--since", sandbox[0], "-n", "sh*", "--pod", "web*", "-o", "json", *types]
    [started] = map(json.loads, cli("events", *options, daemon=daemon).stdout.splitlines())
    assert (started["sequence"], started["id"]) == (int(container[0]), pod.container_id)
    assert (started["subject"]["container"], started["exitCode"]) == ("app", None)

    runtime.exit_container(pod.container_id, 3)
    stopped = json.loads(
        cli("events", "--no-follow", "--since", container[0], "-o", "json", daemon=daemon).stdout
    )
    assert [stopped[key] for key in ("exitCode", "reason", "attempt", "restated")] == [3, "Error", 0, False]
    assert datetime.fromisoformat(stopped["finishedAt"]) <= datetime.fromisoformat(stopped["time"])

    pulled = cli("events", "--no-follow", "--since=0", "-t", "pull.finished", daemon=daemon).stdout
    assert "registry.example/app:1 pulled in" in pulled

    assert "no event has the type 'x'; choose from" in cli("events", "-t", "x", daemon=daemon, code=1).stderr
