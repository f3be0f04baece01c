"""From inside its sandbox, the daemon has what the real kubelet's unit gives the kubelet."""

import json

from criproxy.client import Client
from tests.kube.tunnel import Tunnel
from tests.real.harness import PASSWORD, PRIVATE_REGISTRY, api, settings
from tests.real.systemd import UNITS
from tests.real.test_credentials import CONFIG, kubelet_pulls, providers
from tests.real.test_systemd_kubelet import install, pytestmark, systemd
from tests.waiting import wait_for

__all__ = ["pytestmark", "systemd"]


def restart_kubelet(systemd, *lines):
    systemd.write(f"{UNITS}/kubelet.service.d/own.conf", "\n".join(["[Service]", *lines, ""]))
    systemd.systemctl("daemon-reload")
    systemd.systemctl("restart", "kubelet")


def test_the_kubelets_credentials_are_found(node, systemd):
    def write(name, content):
        (path := node.path(node.dir / name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
        path.chmod(0o700)
        return node.dir / name

    install(systemd)
    config, programs = providers(write, cloud={})
    write("home/.docker/config.json", CONFIG.replace(PRIVATE_REGISTRY, f"{PRIVATE_REGISTRY}/login"))
    flags = f"--image-credential-provider-config={config} --image-credential-provider-bin-dir={programs}"
    systemd.write("/etc/default/kubelet", f"KUBELET_EXTRA_ARGS=--node-ip={settings.NODE_ADDRESS} {flags}\n")
    variables = f"Environment=HOME={node.dir}/home PASSWORD_FILE=password"
    restart_kubelet(systemd, variables, f"WorkingDirectory={node.dir}/cwd")
    for name in ("login", "cloud"):
        assert kubelet_pulls(node, name)
        systemd.criproxy("pull", str(image := node.push_image(name, [0.01], registry=PRIVATE_REGISTRY)))
        assert str(image) in node.image_names()
    assert PASSWORD not in systemd.journal()


def test_a_proxy_that_the_kubelet_gets_later_is_followed(node, systemd):
    def link():
        with Client(systemd.admin_socket) as client:
            return client.status().features["kube"]

    install(systemd)
    pid, server = systemd.main_pid(), f"https://{settings.NODE_ADDRESS}:{api.PORT}"  # nothing listens there
    node.node_kubeconfig.write_text(node.node_kubeconfig.read_text().replace(api.URL, server))
    wait_for(lambda: not link()["watchingPods"], "the link to be lost")
    with Tunnel(api.PORT, new_socket=node.namespaces.socket) as tunnel:
        restart_kubelet(systemd, f"Environment=https_proxy={tunnel.url} NO_PROXY=10.99.0.0/16")
        node.run_pod("proxied")
        wait_for(lambda: link()["watchingPods"], "the link to be back", 90)
        doctor = systemd.criproxy("doctor", "-ojson", check=False).stdout
        assert [each for each in json.loads(doctor) if each["severity"] == "error"] == []
        install(systemd, "--verify=60s")
    assert systemd.main_pid() == pid
    assert "CANARY" not in doctor + systemd.journal() + systemd.systemctl("show", "criproxy")
