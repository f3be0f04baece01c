"""The shipped units under a real system manager, before a simulated runtime."""

import contextlib
import json
import signal
import stat
import sys
from pathlib import Path

import grpc
import pytest

from criproxy.client import Client
from criproxy.core.endpoints import DEFAULT_LISTEN, is_live
from criproxy.testing import FakeKubelet, SimulatedRuntime
from tests.features.resize.samples import install_example, policy
from tests.real.systemd import UNITS, Installation, machine, steady_caller, why_no_systemd
from tests.released.record import PYTHON, restore
from tests.waiting import wait_for

ENVIRONMENT = "/etc/criproxy/criproxy.env"
POLICY = "/etc/criproxy/policies.d/policy.yaml"
OVERRIDE = f"{UNITS}/criproxy.service.d/override.conf"
PATIENCE = f"{UNITS}/criproxy-failover.service.d/patience.conf"
KUBELET = f"{UNITS}/kubelet.service"
STATE = "/var/lib/criproxy/resizes.json"
MIB = 2**20


@pytest.fixture(scope="module")
def booted():
    if reason := why_no_systemd():
        pytest.skip(reason)
    with machine() as systemd, SimulatedRuntime(systemd.dir / "run time.sock") as runtime:
        systemd.runtime = runtime
        systemd.installation = Installation(systemd.dir / "100%n of an environment")
        # On a busy machine a healthy restart may take longer than the shipped 3 s.
        systemd.write(PATIENCE, "[Service]\nEnvironment=PATIENCE_SECONDS=600\n")
        install(systemd, "--runtime-endpoint", runtime.endpoint)
        yield systemd


@pytest.fixture
def systemd(booted):
    """Each test starts with a healthy service that has never crashed."""
    booted.wait_for_proxy()
    yield booted
    print(booted.journal("--lines=60"))
    booted.installation.repair()
    for path in (ENVIRONMENT, POLICY, OVERRIDE):
        booted.path(path).unlink(missing_ok=True)
    booted.systemctl("daemon-reload")
    if booted.path("/run/criproxy/crashes").exists() or not booted.is_proxied():
        booted.systemctl("restart", "criproxy")


@pytest.fixture
def kubelet(systemd):
    with FakeKubelet(systemd.listen) as kubelet:
        yield kubelet


def install(systemd, *flags, check=True):
    return systemd.criproxy("install", *flags, python=systemd.installation.python, check=check)


@contextlib.contextmanager
def shipped_patience(systemd):
    # One that is still looking would take the next stop for its own, with the patience that it began with.
    wait_for(lambda: systemd.show("ActiveState", "criproxy-failover") != "activating", "the last failover")
    kept = systemd.path(PATIENCE).read_text()
    systemd.path(PATIENCE).unlink()
    systemd.systemctl("daemon-reload")
    yield
    systemd.write(PATIENCE, kept)


def answers(kubelet):
    with contextlib.suppress(grpc.RpcError):
        return kubelet.call("Version")


def passes_the_proxy(systemd, kubelet):
    with Client(systemd.admin_socket) as client:
        before = len(client.calls("Status"))
        with contextlib.suppress(grpc.RpcError):
            kubelet.call("Status")
        return len(client.calls("Status")) > before


def python_of(systemd):
    return systemd.path(f"/proc/{systemd.main_pid()}/cmdline").read_text().partition("\0")[0]


def times_bypassed(systemd):
    return systemd.journal().count("through the bypass")


def relay_has_ended(systemd):
    return systemd.show("ActiveState", "criproxy-bypass") in ("inactive", "failed")


def test_the_units_are_sound_and_the_daemon_is_confined(systemd):
    units = [f"{UNITS}/{path.name}" for path in systemd.path(UNITS).glob("criproxy*") if path.is_file()]
    verdict = systemd.run("systemd-analyze", "verify", *units)
    assert (len(units), verdict.stdout + verdict.stderr) == (5, "")

    process = systemd.path(f"/proc/{systemd.main_pid()}")
    status = dict(line.split(":\t") for line in (process / "status").read_text().splitlines())
    assert (int(status["CapBnd"], 16), status["NoNewPrivs"], status["Seccomp"]) == (2, "1", "2")
    assert ["0", "0", "bytes"] in [
        line.split()[-3:] for line in (process / "limits").read_text().splitlines()
    ]
    inside = ["nsenter", "--mount", f"--target={systemd.main_pid()}", "sh", "-c"]
    assert (
        systemd.run(
            *inside, "test -w /etc || test -w /root || test -w /proc/self/comm", check=False
        ).returncode
        == 1
    )
    needed = ["/sys/fs/cgroup/cpu/cpu.cfs_quota_us", *filter(Path.exists, [Path("/proc/pressure/io")])]
    systemd.run(*inside, f"cat {' '.join(map(str, needed))} && test -w /var/lib/criproxy")


def test_a_python_plugin_runs_in_the_sandbox(systemd, kubelet):
    install_example(systemd.installation.packages)
    systemd.write(POLICY, policy(plugin={"name": "cooldown"}))
    systemd.criproxy("reload")
    pod = kubelet.run_pod("plugin", resources={"memory_limit": 64 * MIB})

    def decline():  # it learns of the growth in the background
        kubelet.resize(pod.container_id, memory_limit=128 * MIB)
        try:
            kubelet.resize(pod.container_id, memory_limit=64 * MIB)
        except grpc.RpcError as error:
            return error.details()

    assert "its memory was raised" in wait_for(decline)
    systemd.path(POLICY).unlink()
    systemd.criproxy("reload")


def test_a_mistyped_runtime_endpoint_never_replaces_one_that_works(systemd):
    pid = systemd.main_pid()
    result = install(systemd, "--runtime-endpoint", "/run/mistyped.sock", check=False)
    assert (result.returncode, "nothing listens on /run/mistyped.sock" in result.stderr) == (1, True)
    assert systemd.main_pid() == pid


def test_uninstall_keeps_the_proxy_for_a_kubelet_that_was_pointed_at_it_by_hand(systemd):
    caller = (  # in the machine's network namespace, as a kubelet is
        "import socket, subprocess, sys; caller = socket.socket(socket.AF_UNIX); "
        f"caller.connect('{DEFAULT_LISTEN}'); subprocess.run(sys.argv[1:])"
    )
    refusal = systemd.run(sys.executable, "-c", caller, sys.executable, "-m", "criproxy", "uninstall")
    assert ("still uses the proxy" in refusal.stderr, systemd.is_proxied()) == (True, True)
    install(systemd)


def test_installing_again_changes_nothing(systemd):
    pid = systemd.main_pid()
    assert "up to date" in install(systemd).stdout
    assert systemd.main_pid() == pid


def test_reload_reaches_the_daemon(systemd):
    pid, loads = systemd.main_pid(), systemd.journal().count("policies.loaded")
    systemd.systemctl("reload", "criproxy")
    wait_for(lambda: systemd.journal().count("policies.loaded") > loads)
    assert systemd.main_pid() == pid


def test_after_a_kill_the_proxy_is_back_and_was_never_bypassed(systemd, kubelet):
    before = times_bypassed(systemd)
    with steady_caller(systemd.listen) as calls:
        systemd.wait_for_proxy(after_pid=systemd.crash())
    assert len(calls.failures) <= 1, "only the call that was under way"
    wait_for(lambda: passes_the_proxy(systemd, kubelet))
    assert times_bypassed(systemd) == before


def test_the_watchdog_spares_a_healthy_daemon_and_replaces_a_frozen_one(systemd, kubelet):
    pid, beat = systemd.main_pid(), systemd.show("WatchdogTimestampMonotonic")
    wait_for(lambda: systemd.show("WatchdogTimestampMonotonic") != beat, "a beat")
    assert systemd.main_pid() == pid
    systemd.signal(signal.SIGSTOP)
    systemd.wait_for_proxy(after_pid=pid)
    wait_for(lambda: passes_the_proxy(systemd, kubelet))
    assert "Watchdog timeout" in systemd.journal("--unit=criproxy")


def test_a_broken_environment_is_bypassed_steadily_until_it_is_repaired(systemd, kubelet):
    systemd.installation.lose_packages()
    systemd.crash()
    wait_for(systemd.is_bypassed)
    wait_for(lambda: answers(kubelet))
    assert stat.S_IMODE(systemd.listen.stat().st_mode) == 0o600

    with kubelet.events() as stream:  # it would end with its connection
        wait_for(lambda: systemd.runtime.event_subscribers)
        restarts = int(systemd.show("NRestarts"))
        wait_for(lambda: int(systemd.show("NRestarts")) >= restarts + 2, "more failed starts")
        pod = kubelet.run_sandbox("during-the-bypass")
        assert any(event.container_id == pod.sandbox_id for event in stream)  # earlier tests' come first

    systemd.installation.repair()
    systemd.wait_for_proxy()
    wait_for(lambda: passes_the_proxy(systemd, kubelet), "the kubelet's connection to return")
    wait_for(lambda: relay_has_ended(systemd))
    assert systemd.is_proxied()


def test_a_broken_proxy_holds_the_kubelets_start_up_only_briefly(systemd):
    systemd.write(KUBELET, "[Unit]\nStartLimitIntervalSec=0\n[Service]\nExecStart=/bin/true\n")
    install(systemd)
    systemd.installation.lose_packages()
    systemd.crash()
    wait_for(systemd.is_bypassed)
    for _ in range(3):
        before = systemd.journal().count("No module named")
        systemd.systemctl("restart", "kubelet")
        # It waits for one attempt. Others may fail while the command itself starts or ends.
        assert systemd.journal().count("No module named") <= before + 6
    systemd.installation.repair()
    systemd.wait_for_proxy()


def test_a_proxy_that_crashes_once_it_serves_is_held_back_for_longer_each_time(systemd, kubelet):
    for _ in range(2):
        systemd.wait_for_proxy(after_pid=systemd.crash())
    systemd.crash()
    wait_for(systemd.is_bypassed)
    wait_for(lambda: answers(kubelet))
    wait_for(lambda: "first 10 s" in systemd.journal("--unit=criproxy"))

    systemd.wait_for_proxy()
    wait_for(lambda: passes_the_proxy(systemd, kubelet))
    systemd.crash()
    wait_for(lambda: "first 20 s" in systemd.journal("--unit=criproxy"))

    systemd.systemctl("restart", "criproxy")  # an operator needn't wait
    assert systemd.is_proxied()


def test_a_start_that_hangs_is_bypassed_and_so_is_a_deliberate_stop(systemd, kubelet):
    with shipped_patience(systemd):
        systemd.systemctl("stop", "criproxy")
        with FakeKubelet(systemd.listen) as waiting:
            assert waiting.call("Version", timeout=60)
        assert (systemd.is_bypassed(), systemd.show("ActiveState")) == (True, "inactive")
        systemd.systemctl("stop", "criproxy-bypass")  # the next caller brings it back
        wait_for(lambda: answers(kubelet))
        systemd.systemctl("start", "criproxy")
        wait_for(lambda: passes_the_proxy(systemd, kubelet))

        systemd.installation.run_first("import signal; signal.pause()")
        systemd.crash()
        wait_for(systemd.is_bypassed)
        wait_for(lambda: answers(kubelet))
        assert systemd.show("ActiveState") == "activating"


def test_failing_closed_leaves_the_kubelet_no_way_round(systemd):
    install(systemd, "--fail-closed")
    with steady_caller(systemd.listen) as calls:
        systemd.systemctl("restart", "criproxy")
    assert calls.failures == []
    systemd.systemctl("stop", "criproxy")
    wait_for(lambda: systemd.show("ActiveState", "criproxy.socket") == "inactive", "the socket to close")
    assert not is_live(systemd.listen)
    systemd.systemctl("start", "criproxy")

    systemd.installation.lose_packages()
    restarts = int(systemd.show("NRestarts"))
    systemd.crash()
    wait_for(lambda: int(systemd.show("NRestarts")) >= restarts + 2, "a failed start")
    with FakeKubelet(systemd.listen) as kubelet, pytest.raises(grpc.RpcError):
        kubelet.call("Version", timeout=1)
    assert not systemd.is_bypassed()
    systemd.installation.repair()
    systemd.wait_for_proxy()
    install(systemd, "--fail-open")
    assert systemd.show("ActiveState", "criproxy.socket") == "active"


def test_an_upgrade_and_a_rollback_fail_no_call_and_lose_no_byte_of_a_pull(systemd, kubelet):
    runtime, before = systemd.runtime, times_bypassed(systemd)
    runtime.define_image("registry.example/big:1", [200 * MIB])
    start = runtime.bytes_fetched
    runtime.set_link_rate(MIB)
    for python in (sys.executable, str(systemd.installation.python)):
        wait_for(lambda: answers(kubelet))
        fetched = runtime.bytes_fetched
        pull = kubelet.start_pull("registry.example/big:1")
        wait_for(lambda fetched=fetched: runtime.bytes_fetched > fetched + MIB // 2)
        with steady_caller(systemd.listen) as calls:
            systemd.criproxy("upgrade", python=python)
        assert calls.failures == []
        assert pull.exception().code() == grpc.StatusCode.UNAVAILABLE
        assert (python_of(systemd), systemd.is_proxied()) == (python, True)
    runtime.set_link_rate(float("inf"))
    wait_for(lambda: answers(kubelet))
    kubelet.pull("registry.example/big:1")
    assert 200 * MIB <= runtime.bytes_fetched - start < 200 * MIB + MIB // 4
    assert times_bypassed(systemd) == before


@pytest.mark.parametrize(
    ("path", "text", "cause"),
    [
        (ENVIRONMENT, "CRIPROXY_DRAIN_TIMEOUT=soon\n", "--drain-timeout"),
        (ENVIRONMENT, "CRIPROXY_ADMIN_SOCKET=/etc/admin.sock\n", "/etc can't be written"),
        (OVERRIDE, "[Service]\nEnvironment=CRIPROXY_LOG_LEVEL=loud\n", "--log-level"),
        (OVERRIDE, "[Service]\nExecStart=\nExecStart=/bin/true\n", "override.conf replaces"),
        (POLICY, "apiVersion: criproxy/v1\nkind: Pull\n", "policy.yaml"),
        (STATE, json.dumps({"version": 99, "data": {}}), "format version 99"),
    ],
    ids=["environment file", "sandbox", "drop-in", "command", "policy", "state"],
)
def test_a_failed_check_leaves_the_old_version_serving(systemd, path, text, cause):
    pid, unit = systemd.main_pid(), systemd.path(f"{UNITS}/criproxy.service").read_text()
    systemd.write(path, text)
    result = systemd.criproxy("upgrade", check=False)
    assert systemd.path(path).read_text() == text
    systemd.path(path).unlink()
    assert (result.returncode, cause in result.stderr) == (1, True), result.stderr
    assert (systemd.main_pid(), systemd.is_proxied()) == (pid, True)
    assert systemd.path(f"{UNITS}/criproxy.service").read_text() == unit


def test_a_version_that_passes_its_check_and_then_fails_to_start_is_rolled_back(systemd):
    new = Installation(systemd.dir / "new")
    new.run_first("'NOTIFY_SOCKET' in os.environ and os._exit(1)")
    result = systemd.criproxy("upgrade", python=new.python, check=False)
    assert "didn't start, so the files are as they were" in result.stderr
    systemd.wait_for_proxy()
    assert python_of(systemd) == str(systemd.installation.python)


def test_a_deleted_socket_is_back_after_a_restart_and_can_be_bypassed(systemd, kubelet):
    systemd.listen.unlink()
    systemd.systemctl("restart", "criproxy")
    wait_for(lambda: passes_the_proxy(systemd, kubelet))
    systemd.installation.lose_packages()
    systemd.crash()
    wait_for(systemd.is_bypassed)
    wait_for(lambda: answers(kubelet))


def test_the_daemon_restarts_and_stops_with_its_socket(systemd, kubelet):
    pid = systemd.main_pid()
    systemd.systemctl("restart", "criproxy.socket")
    systemd.wait_for_proxy(after_pid=pid)
    wait_for(lambda: passes_the_proxy(systemd, kubelet))
    systemd.systemctl("stop", "criproxy.socket")
    assert (systemd.show("ActiveState"), is_live(systemd.listen)) == ("inactive", False)


def test_the_units_of_a_release_without_a_held_socket_upgrade_and_uninstall(systemd):
    """They run this code, as after a `pip install` into the same environment."""
    files = json.loads((Path(__file__).parents[1] / "released/0.2.0/installed.json").read_text())
    python = systemd.path(PYTHON)

    def install_as_released():
        systemd.criproxy("uninstall")
        assert not systemd.path("/run/criproxy").exists()
        restore(systemd.path("/"), files["plain"]["after"])
        systemd.systemctl("daemon-reload")
        systemd.systemctl("start", "criproxy")

    systemd.write(PYTHON, f'#!/bin/sh\nexec {sys.executable} "$@"\n')
    python.chmod(0o755)
    systemd.path(KUBELET).unlink(missing_ok=True)
    install_as_released()
    install(systemd, "--runtime-endpoint", systemd.runtime.endpoint)
    with steady_caller(systemd.listen) as calls:
        systemd.systemctl("restart", "criproxy")
    assert (calls.failures, systemd.show("ActiveState", "criproxy-bypass.socket")) == ([], "inactive")

    install_as_released()
    systemd.criproxy("uninstall")
    assert systemd.systemctl("list-units", "--no-legend", "criproxy*") == ""
    assert not systemd.path("/run/criproxy").exists()
    install(systemd, "--runtime-endpoint", systemd.runtime.endpoint)
