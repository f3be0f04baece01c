"""Canaries in real pods and real errors show in nothing of ours, in the cluster or on the node."""

import base64
import contextlib
import http.server
import json
import threading

import grpc
import pytest

from criproxy.cri.v1 import cri_pb2 as cri
from criproxy.notices.cluster import IMAGES_PULLED
from criproxy.testing import FakeKubelet
from tests.real.harness import PASSWORD, PRIVATE_REGISTRY, USERNAME
from tests.security import surfaces
from tests.security.rig import all_features
from tests.security.surfaces import canary
from tests.waiting import wait_for

SECRET = {name: canary(name) for name in ("env", "argument", "annotation", "signature", "auth")}
SIGNING_PORT = 5003
SIGNING_REGISTRY = f"127.0.0.1:{SIGNING_PORT}"


class Signer(http.server.BaseHTTPRequestHandler):
    """Redirects to a signed URL, and there hangs up once the server's `go` is set."""

    def do_GET(self):
        if "Signature" in self.path:
            self.server.go.wait(300)
            return
        self.send_response(307)
        self.send_header("Location", f"http://{SIGNING_REGISTRY}/blob?Signature={SECRET['signature']}")
        self.end_headers()

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def signing_registry(node):
    hosts, url = node.dir / "hosts" / SIGNING_REGISTRY, f"http://{SIGNING_REGISTRY}"
    hosts.mkdir()
    (hosts / "hosts.toml").write_text(f'server = "{url}"\n[host."{url}"]\n')
    with http.server.ThreadingHTTPServer(("127.0.0.1", SIGNING_PORT), Signer, False) as server:
        server.socket.close()
        server.socket, server.go = node.namespaces.socket(), threading.Event()
        server.server_bind()
        server.server_activate()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.go
        finally:
            server.go.set()
            server.shutdown()


def events_of(node, name, *, ours):
    return json.dumps([e for e in node.pod_events(name) if ("criproxy" in str(e["source"])) == ours])


def run_private_pod(node):
    """Returns the leases as they were during its pull."""
    login = json.dumps({"auths": {PRIVATE_REGISTRY: {"username": USERNAME, "password": PASSWORD}}})
    secret = {"type": "kubernetes.io/dockerconfigjson", "stringData": {".dockerconfigjson": login}}
    node.api.create("/api/v1/namespaces/default/secrets", secret | {"metadata": {"name": "login"}})
    node.link.held = {"private"}
    node.create_pod(
        "private",
        node.push_image("private", [1], registry=PRIVATE_REGISTRY),
        command=["sh", "-c", "sleep 9999", SECRET["argument"]],
        containers=[{"env": [{"name": "TOKEN", "value": SECRET["env"]}]}],
        annotations={"note": SECRET["annotation"]},
        resources={"limits": {"memory": "64Mi"}},
        spec={"imagePullSecrets": [{"name": "login"}]},
    )
    wait_for(lambda: "Pulling" in events_of(node, "private", ours=True), "our Event", 180)
    leases = node.ctr("leases", "list")
    node.link.held = set()
    node.wait_ready("private")
    return leases


@pytest.mark.containerd("it needs containerd's errors and leases")
def test_secrets_show_in_nothing_of_ours(node):
    proxy = node.start_proxy("--enable-faults", "--log-level=debug", policies=all_features(), kube=True)
    node.start_kubelet(proxy.endpoint)
    with signing_registry(node) as hang_up:
        node.create_pod("signed", f"{SIGNING_REGISTRY}/app:1")
        node.create_pod("typo", command=[SECRET["argument"]], spec={"restartPolicy": "Never"})
        shown = {"leases": run_private_pod(node)}
        node.resize("private", {"limits": {"memory": "2Gi"}, "requests": {"memory": "64Mi"}})
        wait_for(lambda: "Pulling" in events_of(node, "signed", ours=True), "our Event")
        hang_up.set()
        wait_for(lambda: "/blob?REDACTED" in events_of(node, "signed", ours=True), "our Event of the error")
        wait_for(
            lambda: "/blob?REDACTED" in str(node.pod_condition("signed", IMAGES_PULLED)), "the condition"
        )
    wait_for(lambda: "too much" in events_of(node, "private", ours=True), "our Event of the decline")

    # containerd quotes a program that it can't find, a signed URL and a login without a colon, all whole.
    wait_for(lambda: SECRET["argument"] in events_of(node, "typo", ours=False), "the kubelet's Event")
    quoted = SECRET["signature"] if node.runtime.startswith("1.") else "Signature="  # later ones may hide it
    wait_for(lambda: quoted in events_of(node, "signed", ours=False), "the kubelet's Event")
    auth = cri.AuthConfig(auth=base64.b64encode(SECRET["auth"].encode()).decode())
    with FakeKubelet(proxy.endpoint) as kubelet, pytest.raises(grpc.RpcError, match=SECRET["auth"]):
        kubelet.call("PullImage", cri.PullImageRequest(image={"image": f"{PRIVATE_REGISTRY}/a:1"}, auth=auth))

    for name in ("private", "signed", "typo"):
        shown[f"Events of {name}"] = events_of(node, name, ours=True)
        shown[f"condition of {name}"] = json.dumps(node.pod_condition(name, IMAGES_PULLED))
    shown["metrics"] = node.proxy_get(proxy)
    shown |= surfaces.command_outputs(proxy) | surfaces.admin_replies(proxy) | surfaces.files(proxy)
    assert "criproxy/image" in shown["leases"]
    assert surfaces.leaks([*SECRET.values(), PASSWORD], shown) == {}
    assert "criproxy_kube_writes_total{" in shown["metrics"]
    assert surfaces.promtool_complaints(shown["metrics"]) == ""
