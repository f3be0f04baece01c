import re
import select
import socket
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from criproxy import testing
from criproxy.doctor import sockets
from criproxy.doctor.checks import judge
from criproxy.doctor.sockets import Access
from criproxy.doctor.survey import Options, survey
from tests.kube.apiserver import ApiServer, write_kubeconfig
from tests.node.conftest import GOOD, PROXY, RUNTIME
from tests.waiting import wait_for

CONFIG = "--config=/var/lib/kubelet/config.yaml"


def test_a_sound_node_then_loose_permissions_then_a_bad_policy(node, serve):
    daemon = serve()
    kubelet = node.start_kubelet(CONFIG)
    assert node.doctor(kubelet).trouble == {}
    assert node.run(kubelet, "--strict").exit_code == 0

    daemon.listen.chmod(0o666)
    daemon.listen.parent.chmod(0o777)
    node.path(RUNTIME).chmod(0o666)
    cures = [f["cure"] for f in node.doctor(kubelet) if f["check"] == "socket-permissions"]
    assert [cure.split()[1] for cure in cures] == ["600", "go-w", "o="]

    daemon.write_policy("kind: Nonsense")
    wait_for(lambda: daemon.client.status().policies.error)
    assert "policy.yaml:1" in node.doctor(kubelet).of("policies")["message"]


def test_faults_are_a_warning_which_fails_only_a_strict_run(node, serve):
    serve("--enable-faults")
    assert node.doctor().trouble == {"faults": "warning"}
    assert node.run("--strict").exit_code == 1


async def test_a_silent_or_unprivileged_kubelet(node, serve):
    serve()
    node.start_kubelet(CONFIG)
    seen = await survey(Options(root=node.root, kubelet_pid=node.processes[0].pid))
    seen.daemon.quiet_seconds = 600
    seen.kubelet.process = replace(seen.kubelet.process, uid=1000)
    seen.proxy.access = Access(0o600, 0)
    assert [f.check for f in judge(seen) if f.severity == "error"] == [
        "socket-permissions",
        "kubelet-endpoint",
    ]


def test_with_the_daemon_down_the_runtime_is_still_found_and_asked(node, containerd):
    findings = node.doctor()
    assert findings.trouble == {"daemon": "error"}
    assert findings.of("runtime")["message"].startswith("containerd ")


def test_the_bypass_is_found_without_waking_it_even_with_the_daemon_up(node, serve):
    daemon = serve()
    with socket.socket(socket.AF_UNIX) as bypass:
        bypass.bind(str(node.path("/run/criproxy/bypass.sock")))
        node.path("/run/criproxy/bypass.sock").chmod(0o600)
        bypass.listen()
        daemon.listen.unlink()
        daemon.listen.hardlink_to(bypass.getsockname())
        findings = node.doctor()
        assert select.select([bypass], [], [], 0)[0] == []
    assert findings.trouble == {"bypass": "error"}
    assert "the fail-open bypass is active" in findings.of("bypass")["message"]


def test_with_the_daemon_down_its_installed_settings_are_read(node):
    command = "/bin/criproxy serve --listen /run/p.sock \\\n --runtime-endpoint '/run/r r.sock'"
    node.write("/etc/systemd/system/criproxy.service", f"[Service]\nExecStart={command}\n")
    node.write("/etc/criproxy/criproxy.env", "CRIPROXY_LISTEN=/x\nCRIPROXY_ENABLE_FAULTS='true'\n#'\n")
    findings = node.doctor()
    assert "/run/r r.sock" in findings.of("runtime")["message"]
    assert "unix:///run/p.sock" in findings.of("kubelet-endpoint")["cure"]
    assert findings.trouble["faults"] == "warning"


def test_another_program_at_the_proxys_socket(node, containerd):
    with testing.SimulatedRuntime(node.path(PROXY)):
        assert "served by another process" in node.doctor().of("bypass")["message"]


def test_a_link_to_the_runtime_is_a_bypass_without_return(node, containerd):
    node.path(PROXY).symlink_to("/run/containerd/containerd.sock")
    assert "never comes back" in node.doctor().of("bypass")["message"]


def test_a_frozen_runtime(node, monkeypatch):
    monkeypatch.setattr(sockets, "PROBE_SECONDS", 0.1)
    with socket.socket(socket.AF_UNIX) as frozen:
        frozen.bind(str(node.path(RUNTIME)))
        frozen.listen()
        assert node.doctor().of("runtime")["message"].endswith("DeadlineExceeded")


@pytest.mark.parametrize("able", [True, False])
def test_what_the_runtime_cannot_do(node, able):
    with testing.SimulatedRuntime(node.path(RUNTIME), containerd_api=able, sandbox_resize=able):
        checks = {finding["check"] for finding in node.doctor()}
    assert checks & {"pull-progress", "pod-resize"} == (set() if able else {"pull-progress", "pod-resize"})


@pytest.mark.parametrize(
    ("name", "version", "words"),
    [
        ("containerd", "1.6.20~ds1", ["no event stream"]),
        ("containerd", "v1.7.2", ["steal"]),
        ("containerd", "v2.1.0", []),
        ("containerd", "", []),
        ("cri-o", "1.33.0", ["enable_pod_events"]),
    ],
)
async def test_the_runtimes_events_are_judged_by_its_version(node, containerd, name, version, words):
    seen = await survey(Options(root=node.root))
    seen.runtime.runtime_name, seen.runtime.runtime_version = name, version
    messages = [finding.message for finding in judge(seen) if finding.check == "runtime-events"]
    assert all(word in message for word, message in zip(words, messages, strict=True))


def test_missing_rights_a_refusing_server_and_a_broken_kubeconfig(node):
    def review(request):
        return request.body and (201, {"status": {"allowed": "configmaps" not in str(request.body)}})

    with ApiServer() as server:
        options = ["--kubeconfig", write_kubeconfig(node.path("/k"), server.url), "--policy-configmap=a/b"]
        server.answer = review
        finding = node.doctor(*options).of("api-rights")
        assert finding["message"].startswith("no right to list configmaps a/b or watch configmaps a/b")
        assert "deploy/rbac.yaml" in finding["cure"]
        server.answer = lambda request: (401, {"message": "Unauthorized"})
        assert node.doctor(*options).of("api-rights")["message"].endswith("401 Unauthorized")
    node.write("/k", "{")
    assert "isn't YAML" in node.doctor(*options).of("api-rights")["message"]


def test_another_roots_kubeconfig_is_not_used_from_here(node, serve):
    serve(f"--kubeconfig={node.path('/absent')}")
    assert node.doctor().of("api-rights")["severity"] == "skipped"


def test_each_format_has_the_same_findings_in_inert_text(node, cli):
    node.write("/var/lib/kubelet/config.yaml", GOOD | {"containerRuntimeEndpoint": "/\x1b[2J"})
    findings = node.doctor()
    assert yaml.safe_load(node.run("-oyaml").stdout) == findings
    admin = node.path("/run/criproxy/admin.sock")
    table = cli("doctor", f"--root={node.root}", f"--admin-socket={admin}", code=1).stdout
    assert f"Cure: {findings.of('kubelet-endpoint')['cure']}" in table
    assert "at /\\x1b[2J" in table
    assert table.endswith("Errors: 3, warnings: 0\n")


def test_every_check_is_in_the_manual():
    project = Path(__file__).parents[2]
    source = "".join(path.read_text() for path in (project / "criproxy/doctor/checks").glob("*.py"))
    section = (project / "docs/reference.md").read_text().split("## Doctor's checks")[1].split("##")[0]
    documented = re.findall(r"`([a-z-]+)`", "".join(re.findall(r"^\| `.*?\|", section, re.MULTILINE)))
    assert set(re.findall(r'Finding\(\s*"([a-z-]+)"', source)) == set(documented)


def test_a_warning_of_the_daemon_comes_with_its_own_cure(node, serve):
    serve().write_policy(
        "{apiVersion: criproxy/v1, kind: PullPolicy, metadata: {name: p}, "
        "spec: {progress: {podCondition: true}}}"
    )
    wait_for(lambda: "status" in node.doctor().trouble)
    finding = node.doctor().of("status")
    assert finding["message"] == "progress.podCondition has no effect without --kubeconfig"
    assert finding["cure"] == "run `criproxy install --use-kubeconfig`"
