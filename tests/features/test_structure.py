"""A feature is one folder and one line, knows no runtime, has a sweep, and can be left out."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import grpc
import pytest

from criproxy import features
from criproxy.cri.v1 import cri_pb2 as cri
from criproxy.testing import FakeKubelet
from tests.scraping import get, metric
from tests.waiting import wait_for

ROOT = Path(__file__).parents[2]

EXEC_POLICY = "{apiVersion: criproxy/v1, kind: ExecPolicy, metadata: {name: no}, spec: {match: {pods: [db]}}}"
POLICIES = """\
{apiVersion: criproxy/v1, kind: PullPolicy, metadata: {name: one}, spec: {maxParallel: 1}}
---
{apiVersion: criproxy/v1, kind: ResizePolicy, metadata: {name: no},
 spec: {validations: [{expression: "false"}]}}
---
{apiVersion: criproxy/v1, kind: Fault, metadata: {name: f}, spec: {match: {methods: [Version]}, error: {}}}
"""


def lines_with(pattern, folder):
    files = (path for path in (ROOT / folder).rglob("*.py") if "_pb2" not in path.name)
    lines = ((path, line) for path in files for line in path.read_text().splitlines())
    return [f"{path.name}: {line.strip()}" for path, line in lines if re.search(pattern, line)]


def test_every_folder_is_in_the_list():
    folders = {path.parent.name for path in ROOT.glob("criproxy/features/*/__init__.py")}
    assert folders == set(features.FEATURES)


@pytest.mark.parametrize("name", features.FEATURES)
def test_no_feature_names_a_runtime(name):
    assert lines_with(r"(?i)containerd(?![a-z])|cri-?o\b|dockerd", f"criproxy/features/{name}") == []


@pytest.mark.parametrize("name", features.FEATURES)
def test_every_feature_has_a_sweep(name):
    texts = [path.read_text() for path in ROOT.glob(f"tests/features/{name}/test_*.py")]
    assert any("sweep(" in text and f'"criproxy.features.{name}"' in text for text in texts)


@pytest.fixture
def with_the_manuals_feature(tmp_path, monkeypatch):
    """Commands and daemons run from a copy of the package."""
    shutil.copytree(ROOT / "criproxy", tmp_path / "criproxy")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    (tmp_path / "criproxy/features/execs").mkdir()
    manual = (ROOT / "docs/architecture.md").read_text()
    for path, code in re.findall(
        r"^```python\n# (criproxy/features/execs/\S+)\n(.*?)^```", manual, re.M | re.S
    ):
        (tmp_path / path).write_text(code)
    listing = tmp_path / "criproxy/features/__init__.py"
    listing.write_text(listing.read_text().replace("FEATURES = [\n", 'FEATURES = [\n    "execs",\n'))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.chdir(tmp_path)


@pytest.mark.usefixtures("with_the_manuals_feature")
def test_a_folder_and_a_line_add_a_kind_a_metric_and_a_command(runtime, start_daemon, cli):
    daemon = start_daemon(runtime.endpoint, policies=EXEC_POLICY)
    with FakeKubelet(daemon.endpoint) as kubelet:
        web, db = (cri.IdRequest(id=kubelet.run_pod(name).container_id) for name in ("web", "db"))
        kubelet.start_call("Exec", web).exception()
        with pytest.raises(grpc.RpcError, match="ExecPolicy no forbids exec"):
            kubelet.call("Exec", db)
    assert len(daemon.client.calls("Exec")) == 2
    assert metric(daemon, "criproxy_execs_refused_total") == 1
    assert wait_for(lambda: daemon.logs("exec.refused"))[0]["policy"] == "no"
    assert cli("execs", daemon=daemon).stdout == "1 refused\n"
    pooled = EXEC_POLICY.replace("spec: {", "spec: {nodeSelector: {matchLabels: {pool: a}}, ")
    cli("policy", "check", "--strict", "-", input=pooled)
    assert "Count the execs" in cli("--help").stdout
    assert (
        "did you mean pods?"
        in cli("policy", "check", "-", input=EXEC_POLICY.replace("pods", "pod"), code=1).stderr
    )
    subprocess.run([Path(sys.executable).with_name("lint-imports"), "--no-cache"], check=True)


def test_a_feature_that_is_off_leaves_calls_alone_and_says_so(runtime, start_daemon, cli):
    daemon = start_daemon(runtime.endpoint, "--features=none", "--enable-faults", policies=POLICIES)
    runtime.set_link_rate(0)
    with FakeKubelet(daemon.endpoint) as kubelet:
        pulls = [kubelet.start_pull(f"registry.example/{name}:1") for name in "ab"]
        wait_for(lambda: len(runtime.pulls_in_flight) == 2)
        assert not any("criproxy/owner" in labels for labels in runtime.leases.values())
        runtime.set_link_rate(float("inf"))
        assert all(pull.result() for pull in pulls)
        kubelet.call("Version")
        with kubelet.events() as events:
            wait_for(lambda: runtime.event_subscribers)
            kubelet.resize(kubelet.run_pod("web", resources={"cpu_limit": 1}).container_id, cpu_limit=2)
            assert events.take(1)

    status = cli("status", daemon=daemon).stdout
    for line, name in ((1, "pulls"), (3, "resize"), (6, "faults")):
        assert re.search(rf"policy.yaml:{line}: .*the feature {name} is off, so add it to --features", status)
    assert len(daemon.client.status().policies.in_force) == 3
    wait_for(lambda: len(daemon.logs("policies.warning")) == 3, "a warning for each")
    assert status.count("off; --features leaves it out") == len(features.FEATURES)
    assert not re.search("criproxy_(pull|resize|event|fault|start_)", get(daemon, "/metrics")[1])
    for command in (
        "pulls",
        "pulls --watch",
        "pull nginx",
        "resizes",
        "explain",
        "events",
        "fault list",
        "fault reset",
    ):
        error = cli(*command.split(), daemon=daemon, code=1).stderr
        assert "runs without this feature; see its --features" in error


@pytest.mark.parametrize(
    ("text", "running"), [("Resize, pulls", {"pulls", "resize"}), ("all", set(features.FEATURES))]
)
def test_those_that_are_named_run(runtime, start_daemon, cli, text, running):
    daemon = start_daemon(runtime.endpoint, f"--features={text}", policies=POLICIES)
    assert set(json.loads(cli("status", "-ojson", daemon=daemon).stdout)["features"]) == running
    with FakeKubelet(daemon.endpoint) as kubelet, pytest.raises(grpc.RpcError, match="ResizePolicy no"):
        kubelet.resize(kubelet.run_pod("web", resources={"cpu_limit": 1}).container_id, cpu_limit=2)


@pytest.mark.parametrize("text", ["", "pull", "pulls,none"])
def test_a_wrong_list_is_refused_with_the_choices(runtime, start_daemon, text):
    with pytest.raises(RuntimeError, match="write some of starts,faults,pulls,"):
        start_daemon(runtime.endpoint, f"--features={text}")
