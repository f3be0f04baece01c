"""The process: what it refuses at start, its signals and its end."""

import os
import signal
import stat

import grpc
import pytest

from criproxy.testing import Daemon, FakeKubelet
from tests import forking
from tests.waiting import wait_for

POLICY = "{apiVersion: criproxy/v1, kind: PullPolicy, metadata: {name: %s}, spec: {maxParallel: %s}}"


def refusal(folder, endpoint, *flags, **options):
    options["spawn"] = forking.spawn
    with pytest.raises(RuntimeError) as caught, Daemon(folder / "refused", endpoint, *flags, **options):
        pass
    assert "Traceback" not in str(caught.value)
    return str(caught.value)


def version_at(endpoint):
    with FakeKubelet(endpoint) as kubelet:
        return kubelet.call("Version").runtime_name


def in_force(daemon):
    return [policy.name for policy in daemon.client.status().policies.in_force]


@pytest.mark.parametrize("flag", ["--listen", "--admin-socket"])
def test_the_runtimes_own_socket_is_refused_also_by_symlink(folder, runtime, flag):
    (folder / "alias").symlink_to(folder)
    error = refusal(folder, runtime.endpoint, f"{flag}={folder}/alias/{runtime.path.name}")
    assert "the same socket as the runtime's own" in error
    assert version_at(runtime.endpoint)


def test_a_second_daemon_disturbs_nothing(folder, runtime, start_daemon):
    first = start_daemon(runtime.endpoint)
    assert "in use by another program" in refusal(folder, runtime.endpoint, f"--listen={first.listen}")
    assert "owns the state folder" in refusal(folder, runtime.endpoint, f"--state-dir={first.state_dir}")
    assert version_at(first.endpoint)
    assert first.client.status().pid == first.pid


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--listen=tcp://127.0.0.1:1", "write unix:///path"),
        ("--metrics-address=9000", "write HOST:PORT"),
        ("--drain-timeout=5", "--drain-timeout"),
        ("--policy-configmap=a/b", "needs --kubeconfig"),
    ],
)
def test_bad_flags(folder, flag, cause):
    assert cause in refusal(folder, folder / "runtime.sock", flag)


def test_flags_can_come_from_the_environment(folder, cli):
    same = str(folder / "same.sock")
    names = ("LISTEN", "RUNTIME_ENDPOINT", "ADMIN_SOCKET", "STATE_DIR", "POLICIES")
    environment = os.environ | {f"CRIPROXY_{name}": same for name in names}
    assert f"--listen {same} is the same socket" in cli("serve", env=environment, code=1).stderr


def test_bad_policies_at_start_need_a_last_good_set(folder, runtime, start_daemon):
    assert "policy.yaml:1" in refusal(folder, runtime.endpoint, policies=POLICY % ("bad", 0))
    daemon = start_daemon(runtime.endpoint, policies=POLICY % ("good", 1))
    daemon.stop()
    daemon.write_policy(POLICY % ("bad", 0))
    daemon.start()
    assert (in_force(daemon), daemon.client.status().policies.from_last_good) == (["good"], True)


def test_a_file_change_and_sighup_each_reload(runtime, start_daemon):
    daemon = start_daemon(runtime.endpoint)
    daemon.write_policy(POLICY % ("new", 1))
    wait_for(lambda: in_force(daemon) == ["new"] and len(daemon.logs("policies.loaded")) == 2)
    os.kill(daemon.pid, signal.SIGHUP)
    wait_for(lambda: len(daemon.logs("policies.loaded")) == 3)


def test_it_starts_without_the_runtime_and_over_its_own_stale_sockets(runtime, start_daemon):
    runtime.stop()
    daemon = start_daemon(runtime.endpoint)
    daemon.kill()
    assert daemon.listen.is_socket()
    daemon.start()
    with pytest.raises(grpc.RpcError) as caught:
        version_at(daemon.endpoint)
    assert caught.value.code() is grpc.StatusCode.UNAVAILABLE
    runtime.start()
    wait_for(lambda: daemon.client.status().runtime.reachable)
    assert version_at(daemon.endpoint)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (daemon.listen, daemon.admin_socket)} == {0o600}


def test_sigterm_ends_a_pull_removes_the_sockets_and_exits_cleanly(runtime, start_daemon):
    daemon = start_daemon(runtime.endpoint, "--drain-timeout=1h")
    runtime.set_link_rate(0)
    with FakeKubelet(daemon.endpoint) as kubelet:
        pull = kubelet.start_pull("registry.example/slow:1")
        wait_for(lambda: runtime.pulls_in_flight)
        assert daemon.stop() == 0
        assert pull.code() is grpc.StatusCode.UNAVAILABLE
    assert sorted(os.listdir(daemon.listen.parent)) == ["criproxy.log", "policies.d", "state"]
    assert daemon.logs()[-1]["event"] == "daemon.stopped"
