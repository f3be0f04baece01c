"""The image's contents, and the chart before the real API server. tests/vm runs them on a node."""

import json
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import yaml

from criproxy import __version__
from tests.features.pulls.support import policy
from tests.real.harness import NODE_NAME
from tests.waiting import wait_for

pytestmark = pytest.mark.containerd("the chart is the same for each runtime")

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy/helm/criproxy"
IMAGE = "--set=image.repository=registry.example/criproxy"
OPTIONS = [f"--set={name}.enabled=true" for name in ("podMonitor", "alerts", "dashboard")]
HOSTILE = '# {{ fail "a template" }} $(NODE_NAME) \u00e9 "\n  ---\n'


@pytest.fixture
def helm(node):
    def run(*arguments, values=None, **options):
        home = {f"HELM_{kind}_HOME": str(node.dir / "helm") for kind in ("CACHE", "CONFIG", "DATA")}
        given = ["--values=-"] if values else []
        return node.run(["helm", *arguments, *given], stdin=json.dumps(values), env=home, **options)

    return run


def rendered(helm, *options, **values):
    text = helm("template", "criproxy", CHART, IMAGE, *options, values=values).stdout
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(text) if each}


def test_the_image_is_small_and_runs_the_demo_as_a_pod_and_from_the_tarball(node):
    subprocess.run([sys.executable, ROOT / "image/build.py", f"--output={node.dir}"], check=True)
    archive = node.dir / "criproxy-image.tar"
    assert archive.stat().st_size < 80 * 2**20
    node.ctr("images", "import", "--base-name=own/criproxy", "--no-unpack", archive)
    assert f"own/criproxy:{__version__}" in node.ctr("images", "list")
    node.start_kubelet()
    scratch = {"volumes": [{"name": "tmp", "emptyDir": {}}], "restartPolicy": "Never"}
    demo = {"args": ["demo"], "volumeMounts": [{"name": "tmp", "mountPath": "/tmp"}]}
    node.create_pod("demo", node.push_archive("criproxy:1", archive), containers=[demo], spec=scratch)
    ended = wait_for(
        lambda: node.container_status("demo").get("state", {}).get("terminated"), "the demo", 300
    )
    assert (ended["exitCode"], "Done in" in (log := node.kubectl("logs", "demo"))) == (0, True), log

    with tarfile.open(node.dir / "criproxy.tar.gz") as tarball:
        tarball.extractall(node.dir / "elsewhere", filter="data")
    program = node.dir / f"elsewhere/opt/criproxy/{__version__}/bin/criproxy"
    assert "Done in" in node.run([program, "demo", "resize"], env={"PYTHONPATH": ""}).stdout
    # Its Python is built for old systems, and lacks some of the calls that ours has.
    source = "".join(path.read_text() for path in ROOT.glob("criproxy/**/*.py"))
    used = set(re.findall(r"\b(?:os|signal|fcntl|time)\.\w+(?=\()", source))
    node.run([program.with_name("python"), "-c", f"import os, signal, fcntl, time; {', '.join(used)}"])


def test_it_lints_and_bears_this_version(helm):
    helm("lint", "--strict", CHART, IMAGE, *OPTIONS)
    (container,) = rendered(helm)["DaemonSet", "criproxy"]["spec"]["template"]["spec"]["containers"]
    assert container["image"] == f"registry.example/criproxy:{__version__}"


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"image": {"repository": ""}}, "set image.repository"),
        ({"nodeSelectors": {}}, "nodeSelectors"),
        ({"image": {"repository": "a", "tag": 1.1}}, "tag"),
        ({"env": {"A": "$(B)"}}, "env"),
        ({"policies": {"a b": ""}}, "a b"),
    ],
)
def test_bad_values_are_named(helm, values, cause):
    result = helm("template", CHART, values=values, check=False)
    assert (result.returncode, cause in result.stderr) == (1, True), result.stderr


def test_values_stay_text(helm):
    selector = {"gpu": True, "rack": 12345678, "a": "{{ 1 }}: x"}
    objects = rendered(
        helm, *OPTIONS, policies={"a.yaml": HOSTILE}, nodeSelector=selector, image={"tag": 20261230}
    )
    assert objects["ConfigMap", "criproxy"]["data"] == {"a.yaml": HOSTILE}
    pod = objects["DaemonSet", "criproxy"]["spec"]["template"]["spec"]
    assert pod["nodeSelector"] == {
        "gpu": "true",
        "rack": "12345678",
        "a": "{{ 1 }}: x",
        "kubernetes.io/os": "linux",
    }
    assert pod["containers"][0]["image"].endswith(":20261230")
    assert objects["PrometheusRule", "criproxy"]["spec"] == yaml.safe_load(
        (ROOT / "deploy/alerts.yaml").read_text()
    )
    assert (
        objects["ConfigMap", "criproxy-dashboard"]["data"]["criproxy.json"]
        == (ROOT / "deploy/dashboard.json").read_text()
    )


@pytest.mark.parametrize("shape", ["text", "mapping", "list"])
def test_policies_of_each_shape_check_as_the_file_does(helm, cli, shape):
    text = policy(maxParallel=2, maxImageSize=30_000_000_000, priorities=[{"priority": 1_000_000}])
    policies = {
        "text": {"p.yaml": text},
        "mapping": {"p.yaml": json.loads(text)},
        "list": [json.loads(text)],
    }[shape]
    output = helm("template", CHART, IMAGE, *OPTIONS, values={"policies": policies}).stdout
    checked, own = (cli("policy", "check", "--strict", "-", input=each).stdout for each in (output, text))
    assert checked.splitlines()[-1] == own.splitlines()[-1]


def test_installed_it_gives_nodes_their_policies_and_no_more(node, helm):
    node.start_kubelet()
    pools = [json.loads(policy(maxParallel=n)) for n in (1, 2)]
    pools[1]["metadata"]["name"], pools[1]["spec"]["nodeSelector"] = "gpu", {"matchLabels": {"pool": "gpu"}}
    helm(
        "install",
        "criproxy",
        CHART,
        "-nkube-system",
        IMAGE,
        "--set=dashboard.enabled=true",
        values={"policies": pools},
    )
    proxy = node.start_proxy("--policy-configmap=kube-system/criproxy", kube=True)

    def shown():
        found = node.api.get(f"/api/v1/nodes/{NODE_NAME}")
        serving = (
            each["message"] for each in found["status"]["conditions"] if each["type"] == "criproxy/Serving"
        )
        return found["metadata"]["labels"].get("criproxy/version"), next(serving, "").partition(": ")[2]

    wait_for(lambda: shown() == (__version__, "PullPolicy/p"))
    node.kubectl("label", "node", NODE_NAME, "pool=gpu", "criproxy/version-")
    wait_for(lambda: shown() == (__version__, "PullPolicy/gpu"))
    assert f'criproxy_policy_info{{digest="{proxy.client.status().policies.digest}"}} 1' in node.proxy_get(
        proxy
    )
    as_node = ["auth", "can-i", "-nkube-system", f"--kubeconfig={node.node_kubeconfig}"]
    asked = (
        ("get", "daemonsets/criproxy"),
        ("update", "configmaps/criproxy"),
        ("get", "configmaps/criproxy-dashboard"),
    )
    assert [node.kubectl(*as_node, *each, check=False).split()[0] for each in asked] == ["yes", "no", "no"]

    node.stop_apiserver()
    proxy.restart()
    assert [each.name for each in proxy.client.status().policies.in_force] == ["gpu"]
