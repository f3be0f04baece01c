import os

import pytest

from criproxy.kube import credentials
from criproxy.node import proxies
from criproxy.node.root import Root
from tests.kube.apiserver import write_kubeconfig
from tests.kube.tunnel import Tunnel
from tests.waiting import until

SERVER = "https://api.invalid:6443"
CLUSTER = {"certificate-authority": "pki/ca.crt", "tls-server-name": "127.0.0.1"}


@pytest.fixture(autouse=True)
def copy(folder, monkeypatch):
    """Writes the installer's copy of the kubelet's variables."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(credentials, "ROOT", Root(folder))
    (path := Root(folder).locate(proxies.PROXY_FILE)).parent.mkdir(parents=True)
    return lambda **variables: path.write_bytes(proxies.encode(variables))


@pytest.mark.parametrize("has_tls", [False, True])
async def test_the_link_goes_through_the_proxy(start_link, folder, tls_server, monkeypatch, has_tls):
    with Tunnel(tls_server.server_port, tls_server.tls if has_tls else None) as tunnel:
        monkeypatch.setenv("https_proxy", tunnel.url)
        link = start_link(write_kubeconfig(folder / "k", SERVER, CLUSTER))
        await until(lambda: link.report().facts["watchingPods"])
        assert link.report().summary.endswith(f"{SERVER} through the proxy 127.0.0.1:{tunnel.server_port}")
        assert set(tunnel.asked) == {"api.invalid:6443"}


async def test_a_refusal_is_explained_and_a_change_needs_no_restart(
    start_link, folder, tls_server, notices, copy
):
    with Tunnel(tls_server.server_port) as tunnel:
        copy(HTTPS_PROXY=tunnel.url.replace("CANARY", "CANARY2"))
        link = start_link(write_kubeconfig(folder / "k", SERVER, CLUSTER))
        await until(lambda: "the proxy refused, with status 407" in str(link.report().warnings))
        assert "CANARY" not in str([link.report(), notices.of(object)])
        copy(HTTPS_PROXY=tunnel.url)
        await until(lambda: link.report().facts["watchingPods"])


def test_the_kubeconfigs_proxy_wins_even_over_no_proxy(folder, copy):
    copy(HTTPS_PROXY="other.invalid", NO_PROXY="*")
    path = write_kubeconfig(folder / "k", SERVER, {"proxy-url": "http://own.invalid"})
    assert credentials.load_credentials(path).proxy_url == "http://own.invalid"


def test_a_credential_plugin_gets_the_variables(folder, copy):
    copy(HTTPS_PROXY="p.invalid")
    script = """printf '{"status": {"token": "%s"}}' $HTTPS_PROXY"""
    user = {"exec": {"apiVersion": "v1", "command": "/bin/sh", "args": ["-c", script]}}
    assert (
        credentials.load_credentials(write_kubeconfig(folder / "k", SERVER, user=user)).token == "p.invalid"
    )
