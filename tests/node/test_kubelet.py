import os
import time

import pytest

from criproxy.node.kubelet import parse_flags
from tests.node.conftest import GOOD, PROXY, RUNTIME

CONFIG = "/var/lib/kubelet/config.yaml"
#: These tests have neither.
ABSENT = {"daemon": "error", "runtime": "error"}


def test_flags_are_read_as_the_kubelet_reads_them():
    arguments = [
        "--config",
        "a",
        "--serialize-image-pulls",
        "false",
        "--registry_qps=1",
        "--config=b=c",
        "--last",
    ]
    assert parse_flags(arguments) == {
        "config": "b=c",
        "serialize-image-pulls": "true",
        "registry-qps": "1",
        "last": "true",
    }


@pytest.mark.parametrize(
    ("change", "trouble"),
    [
        ({}, {}),
        ({"containerRuntimeEndpoint": None}, {"kubelet-endpoint": "error"}),
        ({"containerRuntimeEndpoint": "tcp://nonsense"}, {"kubelet-endpoint": "error"}),
        ({"containerRuntimeEndpoint": "/var/run/criproxy/criproxy.sock"}, {}),
        ({"containerRuntimeEndpoint": RUNTIME, "imageServiceEndpoint": PROXY}, {}),
        ({"imageServiceEndpoint": RUNTIME}, {"kubelet-endpoint": "warning"}),
        ({"serializeImagePulls": None}, {"serialize-image-pulls": "warning"}),
        ({"serializeImagePulls": None, "maxParallelImagePulls": 3}, {"max-parallel-image-pulls": "warning"}),
        ({"registryPullQPS": None}, {"registry-pull-qps": "warning"}),
        ({"registryPullQPS": "many"}, {"kubelet": "error"}),
    ],
)
def test_each_setting_that_defeats_the_proxy_is_found(node, change, trouble):
    node.path("/var/run").symlink_to("/run")
    assert node.doctor("--kubelet-config", node.write("/k.yaml", GOOD | change)).trouble == ABSENT | trouble


def test_drop_ins_override_the_file_and_flags_override_both_and_the_cure_says_where(node):
    node.write(CONFIG, GOOD | {"maxParallelImagePulls": 4})
    node.write("/etc/k.d/10.conf", {"serializeImagePulls": False, "maxParallelImagePulls": None})
    node.write("/etc/k.d/20/a.conf", {"serializeImagePulls": True, "registryPullQPS": 0})
    node.write("/etc/k.d/30.yaml", {"containerRuntimeEndpoint": RUNTIME})
    findings = node.doctor(node.start_kubelet("--config", CONFIG, "--config-dir=etc/k.d", "--registry-qps=7"))
    assert findings.trouble == ABSENT | {"serialize-image-pulls": "warning", "registry-pull-qps": "warning"}
    assert (
        "set `serializeImagePulls: false` in /etc/k.d/20/a.conf"
        in findings.of("serialize-image-pulls")["cure"]
    )
    assert "flag to --registry-qps=0" in findings.of("registry-pull-qps")["cure"]


def test_a_file_changed_since_the_kubelet_started(node):
    option = node.start_kubelet(f"--config={CONFIG}")
    os.utime(node.path(CONFIG), (time.time() + 60,) * 2)
    assert node.doctor(option).of("kubelet")["message"].endswith(f"before the last change to {CONFIG}")


def test_a_stopped_kubelet_is_read_from_kubeadms_files(node):
    node.write(
        "/etc/default/kubelet", f"# x\nKUBELET_EXTRA_ARGS='--v=2 --container-runtime-endpoint {RUNTIME}'\n"
    )
    findings = node.doctor()
    assert findings.of("kubelet")["severity"] == "note"
    assert f"--container-runtime-endpoint={PROXY}" in findings.of("kubelet-endpoint")["cure"]


def test_the_installed_drop_in_has_the_last_word_and_makes_kubeadms_record_harmless(node):
    node.write(CONFIG, GOOD | {"containerRuntimeEndpoint": RUNTIME})
    node.write("/var/lib/kubelet/instance-config.yaml", {"containerRuntimeEndpoint": RUNTIME})
    command = f"/usr/bin/kubelet --config={CONFIG} --container-runtime-endpoint={PROXY}"
    node.write("/etc/systemd/system/kubelet.service.d/zz-criproxy.conf", f"[Service]\nExecStart={command}")
    findings = node.doctor()
    assert findings.trouble == ABSENT
    assert "overrides" in findings.of("kubeadm-socket")["message"]


def test_no_kubelet_at_all(node):
    node.path(CONFIG).unlink()
    assert node.doctor().trouble == ABSENT | {"kubelet": "error"}


def test_a_broken_file_is_named_and_not_quoted(node):
    node.write(CONFIG, "staticPodURLHeader: 'CANARY")
    output = node.run().stdout
    assert f"can't read {CONFIG}: it isn't YAML" in output
    assert "serializeImagePulls is unknown" in output
    assert "CANARY" not in output


@pytest.mark.parametrize(("recorded", "severity"), [(RUNTIME, "warning"), (PROXY, "ok")])
def test_kubeadms_recorded_socket(node, recorded, severity):
    node.write("/var/lib/kubelet/instance-config.yaml", {"containerRuntimeEndpoint": recorded})
    node.write(
        "/var/lib/kubelet/kubeadm-flags.env",
        f'KUBELET_KUBEADM_ARGS="--container-runtime-endpoint={recorded}"',
    )
    findings = node.doctor(node.start_kubelet(f"--config={CONFIG}"))
    assert [f["severity"] for f in findings if f["check"] == "kubeadm-socket"] == [severity] * 2


@pytest.mark.parametrize(
    ("listen", "severity"), [(PROXY, "error"), ("unix:///run/criproxy/run/crio/crio.sock", "ok")]
)
def test_crios_socket_suffix(node, listen, severity):
    node.write(CONFIG, GOOD | {"containerRuntimeEndpoint": listen})
    node.write("/run/crio/crio.sock", "")
    assert node.doctor("--listen", listen).of("crio-socket")["severity"] == severity
