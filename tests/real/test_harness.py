"""The node itself: what the other tests rely on when they draw conclusions from it."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.real.harness import (
    NODE_NAME,
    OTHER_REGISTRY,
    PASSWORD,
    PRIVATE_REGISTRY,
    REGISTRY,
    USERNAME,
    Weather,
    keeper,
)
from tests.real.harness.namespaces import CHECKOUT
from tests.waiting import wait_for

pytestmark = pytest.mark.containerd("it tests the harness with ctr")

MIB = 2**20
OWNER = """
import signal
from tests.real.harness import Node
with Node() as node:
    print(node.dir, node.processes["runtime"].pid, node.namespaces._keeper.pid, flush=True)
    signal.pause()
"""


@pytest.fixture
def link(node):
    node.link.reset()
    yield node.link
    node.link.reset()


def pull(node, image, *flags):
    return node.ctr("images", "pull", "--plain-http", *flags, image)


def test_each_containerd_is_the_version_that_it_is_called(each_node):
    server = each_node.ctr("version").partition("Server:")[2]
    # 2.1 comes from a Debian suite that still moves. The installer warns of a later 2.x; it will do.
    expected = "2." if each_node.runtime == "2.1" else f"{each_node.runtime}."
    assert server.split()[1].removeprefix("v").startswith(expected)


@pytest.mark.parametrize("keeper_too", [False, True])
def test_nothing_is_left_when_the_owner_is_killed(make_node, keeper_too):
    make_node()
    with subprocess.Popen([sys.executable, "-c", OWNER], stdout=subprocess.PIPE, cwd=CHECKOUT) as owner:
        try:
            folder, containerd_pid, keeper_pid = owner.stdout.readline().decode().split()
            folder = Path(folder)
            cgroups = list(map(Path, (folder / keeper.CGROUP_LIST).read_text().splitlines()))
            assert all(cgroup.is_dir() for cgroup in cgroups)
            if keeper_too:
                os.kill(int(keeper_pid), signal.SIGKILL)
        finally:
            owner.kill()
    wait_for(lambda: not Path("/proc", containerd_pid).exists(), "containerd to end")
    wait_for(lambda: (keeper_too and keeper.sweep()) or not folder.exists(), "the folder to go")
    assert not any(cgroup.exists() for cgroup in cgroups)


def test_a_sweep_spares_a_live_node(node):
    keeper.sweep()
    assert "pause" in node.ctr("images", "list")


def test_the_machines_settings_are_locked_and_there_is_no_route_out(node):
    options = node.run(["findmnt", "-no", "OPTIONS", "--target", "/proc/sys/vm/swappiness"]).stdout
    assert options.startswith("ro,")
    assert "default" not in node.run(["ip", "route"]).stdout


def test_programs_inside_can_be_signalled_by_their_pid(node):
    script = ["sh", "-c", "trap 'exit 7' USR1; cat /proc/sys/kernel/hostname; sleep 600 & wait"]
    spawned = node.spawn("trap", script)
    wait_for(lambda: NODE_NAME in spawned.log())
    assert spawned.stop(signal.SIGUSR1) == 7

    with subprocess.Popen([*node.command_prefix, *script], stdout=subprocess.PIPE, text=True) as prefixed:
        assert prefixed.stdout.readline().strip() == NODE_NAME
        prefixed.send_signal(signal.SIGUSR1)
    assert prefixed.returncode == 7


def test_the_link_counts_exactly_the_bytes_that_were_missing(node, link):
    first = node.push_image("first", [("shared", 2), 1], multi_arch=True)
    second = node.push_image("second", [("shared", 2), 0.5])
    pull(node, first)
    pull(node, second)
    assert first.layers[1] == second.layers[1]
    missing = [first.config, *first.layers[1:]]  # a newer ctr also fetches the other platform's config
    assert [link.bytes_sent("first", blob.digest) for blob in missing] == [blob.size for blob in missing]
    assert link.bytes_sent("second") == second.config.size + second.layers[2].size
    assert second.layers[2].size == pytest.approx(0.5 * MIB, rel=0.01)


def test_a_frozen_link_shows_what_waits_and_a_slow_one_is_shared(node, link):
    images = [node.push_image("left", [1, 1]), node.push_image("right", [2])]
    link.rate = 0
    with ThreadPoolExecutor() as threads:
        pulls = [threads.submit(pull, node, image) for image in images]
        wait_for(lambda: link.in_flight == {"left": 2, "right": 1}, "three downloads")
        configs = sum(image.config.size for image in images)
        wait_for(lambda: link.bytes_sent() == configs, "both configs, which come beside the layers")
        thawed_at = time.monotonic()
        link.rate = 8
        for finished in pulls:
            finished.result()
    assert time.monotonic() - thawed_at > 0.35  # a lower bound, which no load can break
    assert (link.in_flight, link.peak, link.peak_repositories) == ({}, {"left": 2, "right": 1}, 2)


def test_the_private_registry_needs_its_password(node, link):
    image = node.push_image("secret", [0.1], registry=PRIVATE_REGISTRY)
    with pytest.raises(RuntimeError, match=r"401|authorization"):
        pull(node, image)
    pull(node, image, "--user", f"{USERNAME}:{PASSWORD}")


def test_the_registry_can_be_rate_limited(node, link):
    image = node.push_image("popular")
    link.rate_limited.add("popular")
    with pytest.raises(RuntimeError, match="429 Too Many Requests"):
        pull(node, image)


def test_tokens_expire_and_only_anonymous_callers_are_rate_limited(node, link):
    image, account = node.push_image("hub", [0.1]), ("--user", f"{USERNAME}:{PASSWORD}")
    link.weather[REGISTRY] = Weather(auth="bearer", anonymous=429)
    with pytest.raises(RuntimeError, match="429 Too Many Requests"):
        pull(node, image)
    pull(node, image, *account)
    link.weather[REGISTRY].password = "renewed"
    with pytest.raises(RuntimeError, match="401"):
        pull(node, image, *account)


def test_a_slow_registry_leaves_the_link_to_the_others(node, link):
    slow, fast = node.push_image("slow", [4], registry=OTHER_REGISTRY), node.push_image("fast", [4])
    link.rate, link.weather[OTHER_REGISTRY].connection_rate = 20, 0.02
    with ThreadPoolExecutor() as threads:
        crawling = threads.submit(pull, node, slow)
        wait_for(lambda: link.in_flight == {"slow": 1})
        pull(node, fast)
        assert link.bytes_sent("slow") < 2 * MIB
        link.reset()
        crawling.result()


def test_a_layer_can_hang_halfway(node, link):
    image = node.push_image("halfway", [1], small_files=True, zstd=True)
    link.weather[REGISTRY].hang = "layer"
    layers = image.layers[1], image.zstd_layers[1]  # the runtime may take either
    with ThreadPoolExecutor() as threads:
        hanging = threads.submit(pull, node, image)
        wait_for(
            lambda: any(link.bytes_sent(digest=one.digest) == one.size - one.size // 2 for one in layers)
        )
        link.weather[REGISTRY].hang = None
        hanging.result()


@pytest.mark.parametrize("ignore_range", [False, True])
def test_ranges_can_be_ignored(node, link, ignore_range):
    layer = node.push_image("ranged", [0.1]).layers[1]
    link.weather[REGISTRY].ignore_range = ignore_range
    with node.namespaces.connect(5000) as connection, connection.makefile("rb") as reply:
        path = f"/v2/ranged/blobs/{layer.digest}"
        connection.sendall(f"GET {path} HTTP/1.1\r\nRange: bytes=1000-\r\nConnection: close\r\n\r\n".encode())
        body = reply.read().partition(b"\r\n\r\n")[2]
    assert len(body) == layer.size - (0 if ignore_range else 1000)


def test_a_pod_is_resized_crashes_and_outlives_restarts_of_everything(node):
    node.start_kubelet()
    limits = {"cpu": "200m", "memory": "64Mi"}
    node.run_pod("web", namespace="shop", priority=10, resources={"limits": limits})
    web = {"name": "web", "namespace": "shop"}
    assert node.kubectl("exec", "-n", "shop", "web", "--", "hostname") == "web\n"

    node.resize(resources=dict.fromkeys(("requests", "limits"), limits | {"cpu": "300m"}), **web)
    wait_for(lambda: node.container_cgroup(setting="cpu.cfs_quota_us", **web) == 30000, "the resize")
    assert node.pod_cgroup(setting="memory.limit_in_bytes", **web) == 64 * MIB

    node.stop_apiserver()
    node.restart_runtime(signal.SIGKILL)
    node.start_apiserver()
    node.start_kubelet(config={"serializeImagePulls": True})
    assert node.container_status(**web)["restartCount"] == 0

    node.crash_container(**web)
    wait_for(lambda: node.container_status(**web)["restartCount"] == 1, "the restart", timeout=120)
    assert "Started" in [event["reason"] for event in node.pod_events(**web)]
    node.delete_all_pods()


def test_the_nodes_certificate_expires_and_rotates(node):
    node.start_control_plane()

    def whoami():
        return node.kubectl("--kubeconfig", node.node_kubeconfig, "auth", "whoami", check=False)

    node.rotate_node_certificate(lifetime_seconds=-1)
    assert "system:node" not in whoami()
    node.rotate_node_certificate()
    assert f"system:node:{NODE_NAME}" in whoami()
    assert node.run(["kubeadm", "version", "-o", "short"]).stdout.startswith("v1.34.")


def test_a_proxy_runs_inside_with_its_metrics_in_reach(node):
    proxy = node.start_proxy(kube=True)
    node.start_kubelet(proxy.endpoint)
    node.run_pod("proxied")
    assert "RunPodSandbox" in node.proxy_get(proxy)
    node.delete_all_pods()
    node.stop_kubelet()
    assert proxy.stop() == 0
