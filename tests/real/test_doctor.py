"""The doctor before a real kubelet, containerd and API server."""

import json
import re
import sys
from pathlib import Path

import pytest

from criproxy.installer.verify import why_not_serving
from criproxy.node.root import Root
from criproxy.service.installed import Setup
from tests.node.conftest import Findings
from tests.real.harness import CRIO, NODE_NAME
from tests.waiting import wait_for

RBAC = Path(__file__).parents[2] / "deploy/rbac.yaml"
ANNOTATION = "kubeadm.alpha.kubernetes.io/cri-socket"
#: containerd has none of them from 2.3.
LIMITS = {
    CRIO: {"pull-progress", "runtime-events"},
    **{version: {"pod-resize", "runtime-events"} for version in ("1.6", "1.7")},
    **{version: {"pod-resize"} for version in ("2.0", "2.1", "2.2")},
}


@pytest.fixture(scope="module")
def proxy(node):
    return node.start_proxy(kube=True)


def doctor(node, proxy, *options):
    """Inside the node, where it finds the kubelet by itself."""
    command = [sys.executable, "-m", "criproxy", "doctor", "-ojson", f"--admin-socket={proxy.admin_socket}"]
    result = node.run([*command, *options], check=False)
    assert result.stderr == ""
    findings = Findings(json.loads(result.stdout))
    assert result.returncode == ("error" in findings.trouble.values())
    return findings


@pytest.mark.containerd("the proxy's socket lacks CRI-O's suffix here")
def test_a_stock_kubelet_is_cured_by_following_the_findings(node, proxy, cli):
    stock = {"serializeImagePulls": None, "registryPullQPS": None}
    node.start_kubelet(config=stock)
    findings = doctor(node, proxy)
    assert findings.trouble == {
        "kubelet-endpoint": "error",
        "serialize-image-pulls": "warning",
        "registry-pull-qps": "warning",
    }
    assert findings.of("api-rights")["severity"] == "ok"

    cures = [re.search("set `(.*?)`", findings.of(check)["cure"])[1] for check in findings.trouble]
    drop_in = node.path("/run/kubelet.d/50-criproxy.conf")
    drop_in.parent.mkdir()
    drop_in.write_text(
        "\n".join(["apiVersion: kubelet.config.k8s.io/v1beta1", "kind: KubeletConfiguration", *cures])
    )
    kubelet = node.start_kubelet(config=stock, flags=["--config-dir", "/run/kubelet.d"])
    assert proxy.client.calls("Status"), "the kubelet agrees that the drop-in has the last word"
    assert doctor(node, proxy).trouble == {}
    setup = Setup(listen=proxy.listen, admin_socket=proxy.admin_socket)
    for only in (False, True):  # the installer agrees, whichever form of the lists this kubelet uses
        wait_for(
            lambda only=only: why_not_serving(Root(Path("/")), setup, images_only=only) is None, timeout=90
        )

    # From outside, the drop-in exists only under the kubelet's own root.
    outside = Findings(
        json.loads(cli("doctor", "-ojson", f"--kubelet-pid={kubelet.pid}", daemon=proxy).stdout)
    )
    assert "/run/kubelet.d/50-criproxy.conf" in outside.of("kubelet")["message"]
    assert (outside.trouble, outside.of("api-rights")["severity"]) == ({}, "skipped")

    node.kubectl("annotate", "node", NODE_NAME, f"{ANNOTATION}={node.runtime_endpoint}")
    cure = doctor(node, proxy).of("kubeadm-socket")["cure"]
    node.run(cure.strip("`").split())
    assert doctor(node, proxy).of("kubeadm-socket")["severity"] == "ok"


def test_missing_rights_are_named_until_the_shipped_role_is_applied(node, proxy):
    stranger = doctor(node, proxy, "--kubeconfig", node.kubeconfig_for("stranger"))
    assert [f["message"].partition(",")[0] for f in stranger if f["check"] == "api-rights"] == [
        "no right to list pods or watch pods",
        "no right to list nodes or watch nodes",
        "no right to create events or patch events",
        "no right to patch nodes or patch nodes/status",
        "no right to patch pods/status",
    ]
    option = "--policy-configmap=kube-system/criproxy"
    assert "deploy/rbac.yaml" in doctor(node, proxy, option).of("api-rights")["cure"]
    node.kubectl("apply", "-f", RBAC)
    wait_for(lambda: doctor(node, proxy, option).of("api-rights")["severity"] == "ok")


def test_with_the_daemon_down_it_tells_what_the_runtime_cannot_do(node, proxy):
    proxy.kill()
    findings = doctor(node, proxy, f"--listen={proxy.listen}")
    assert findings.of("daemon")["message"].endswith("connection refused")
    assert findings.of("runtime")["message"].startswith("cri-o " if node.is_crio else "containerd ")
    limits = {finding["check"] for finding in findings} & {"pull-progress", "pod-resize", "runtime-events"}
    assert limits == LIMITS.get(node.runtime, set())
