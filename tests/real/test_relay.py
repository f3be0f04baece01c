"""A real kubelet and containerd, with nothing but the proxy between them."""

import json

import pytest

from tests.real.harness.programs import find_program
from tests.waiting import wait_for


def test_a_pods_whole_life(each_node):
    node = each_node
    proxy = node.start_proxy()
    node.start_kubelet(proxy.endpoint)
    image = node.push_image("web", [1])
    node.run_pod("web", image, command=["sh", "-c", "echo hello; trap exit TERM; sleep 9999 & wait"])
    assert node.kubectl("exec", "web", "--", "echo", "inside") == "inside\n"
    wait_for(lambda: node.kubectl("logs", "web") == "hello\n")
    node.kubectl("delete", "pod", "web")
    assert node.get_pod("web") is None

    done = [call.method for call in proxy.client.calls(pod="web") if call.code == "OK"]
    life = ["RunPodSandbox", "PullImage", "CreateContainer", "StartContainer", "Exec", "StopContainer"]
    assert [method for method in dict.fromkeys(done) if method in life] == life
    assert (
        proxy.client.status().runtime.version.lstrip("v").startswith("1." if node.is_crio else node.runtime)
    )
    assert proxy.logs("feature.crashed") == []


@pytest.mark.containerd("it uses containerd's API")
def test_a_service_that_the_proxy_has_never_heard_of_passes(node):
    """containerd's own API, whose writes (or, from version 2, transfers) stream in both directions."""
    proxy = node.start_proxy()
    through = ["ctr", "--address", proxy.listen, "--namespace", "k8s.io"]
    image = node.push_image("native", [3])
    node.run([*through, "images", "pull", "--plain-http", image.reference])
    assert image.reference in node.ctr("images", "list", "--quiet")
    method = "content.v1.Content/Write" if node.runtime.startswith("1.") else "streaming.v1.Streaming/Stream"
    assert f"/containerd.services.{method}" in {call.method for call in proxy.client.calls()}


@pytest.mark.containerd("it uses containerd's API")
def test_an_error_that_quotes_a_very_long_name_arrives_whole(node):
    """Go's gRPC is on both sides, and sends the text as one header."""
    proxy = node.start_proxy()
    name = "x" * 120_000
    direct, relayed = (
        node.run(["ctr", "--address", address, "containers", "info", name], check=False).stderr
        for address in (node.runtime_socket, proxy.listen)
    )
    assert (name in relayed, relayed.endswith("not found\n"), relayed == direct) == (True, True, True)


def test_grpcurl_can_use_the_admin_api_by_reflection(node):
    proxy = node.start_proxy()
    method = "criproxy.admin.v1.Daemon/GetStatus"
    reply = node.run([find_program("grpcurl"), "-plaintext", f"unix://{proxy.admin_socket}", method])
    assert json.loads(reply.stdout)["runtime"]["name"] == ("cri-o" if node.is_crio else "containerd")
