"""A real kubelet and containerd while the proxy, or containerd, comes and goes."""

import signal
import time

import pytest

from criproxy.client import Client
from tests.node.harness import settings
from tests.node.harness.pods import NODE_NAME
from tests.node.harness.programs import find_program
from tests.node.systemd import UNITS, Installation, Systemd, why_no_systemd
from tests.waiting import wait_for

MIB = 2**20
KUBELET_UNIT = """
[Unit]
StartLimitIntervalSec=0
[Service]
ExecStart={kubelet}
Restart=always
RestartSec=1
"""
KUBEADM_DROP_IN = """
[Service]
Environment="KUBELET_KUBECONFIG_ARGS=--kubeconfig={kubeconfig}"
Environment="KUBELET_CONFIG_ARGS=--config={config}"
EnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env
EnvironmentFile=-/etc/default/kubelet
ExecStart=
ExecStart={kubelet} $KUBELET_KUBECONFIG_ARGS $KUBELET_CONFIG_ARGS $KUBELET_KUBEADM_ARGS $KUBELET_EXTRA_ARGS
"""


def lapses_of_readiness(node):
    events = node.api.get(f"/api/v1/events?fieldSelector=involvedObject.name={NODE_NAME}")["items"]
    return [event.get("count") for event in events if event["reason"] == "NodeNotReady"]


def container_of(node, name):
    status = node.container_status(name)
    return status["containerID"], status["restartCount"], list(status["state"])


@pytest.fixture(scope="class")
def proxy(node):
    proxy = node.start_proxy()
    node.start_kubelet(proxy.endpoint, config={"nodeStatusUpdateFrequency": "1s"})
    node.run_pod("old")
    yield proxy
    node.link.reset()
    node.delete_all_pods()
    node.stop_kubelet()
    proxy.stop()


class TestAPlainProcess:
    def test_every_pod_converges_through_twenty_restarts(self, node, proxy):
        old = container_of(node, "old")
        names = [f"pod-{number}" for number in range(10)]
        status_at, at_boot = 0, lapses_of_readiness(node)
        for number in range(20):
            if number % 2 == 0:
                node.create_pod(name := names[number // 2], node.push_image(name, [1]))
            wait_for(lambda: proxy.client.calls("ListPodSandbox"), "the kubelet to be back")
            # The kubelet asks for Status every 5 s. If it always missed us, this would be one long outage.
            if time.monotonic() - status_at > 8:
                wait_for(lambda: proxy.client.calls("Status"), "the kubelet's health check")
                status_at = time.monotonic()
            proxy.kill() if number % 3 == 0 else proxy.stop()
            proxy.start()
            assert node.is_ready()
        for name in names:
            node.wait_ready(name, timeout=400)
        assert lapses_of_readiness(node) == at_boot
        assert container_of(node, "old") == old

        def running():  # a sandbox and a container each, and no orphan
            return node.ctr("tasks", "list").count("RUNNING")

        wait_for(lambda: running() == 2 * (len(names) + 1), "stray tasks to be stopped", 180)
        for name in names:
            node.delete_pod(name, wait=False)

    def test_pods_survive_containerds_restart(self, node, proxy):
        old, pid = container_of(node, "old"), proxy.pid
        node.restart_containerd(signal.SIGKILL)
        node.run_pod("after-containerd")
        assert node.kubectl("exec", "old", "--", "echo", "alive") == "alive\n"
        assert (container_of(node, "old"), proxy.pid) == (old, pid)

    def test_a_pull_interrupted_by_sigkill_resumes(self, node, proxy):
        image = node.push_image("interrupted", [40])
        layer = image.layers[-1]
        node.link.rate = 8
        node.create_pod("interrupted", image)

        def sent():
            return node.link.bytes_sent(digest=layer.digest)

        wait_for(lambda: sent() > 12 * MIB)
        node.link.rate = 0
        wait_for(lambda: [pull for pull in proxy.client.pulls.list() if pull.bytes_done >= sent()])
        proxy.kill()
        wait_for(lambda: not node.link.in_flight, "containerd to drop the download")
        proxy.start()
        node.link.rate = None
        node.wait_ready("interrupted")
        first, second = [each for each in node.link.requests if each.reference == layer.digest]
        assert first.range in (None, "bytes=0-")
        assert int(second.range.removeprefix("bytes=").rstrip("-")) > 10 * MIB
        assert sent() < layer.size + 2 * MIB


@pytest.fixture(scope="class")
def systemd(node):
    if reason := why_no_systemd():
        pytest.skip(reason)
    node.start_kubelet(wait=False)  # for its configuration file
    node.stop_kubelet()
    systemd = Systemd(node.namespaces)
    systemd.installation = Installation(node.dir / "environment")
    paths = {"kubelet": find_program("kubelet"), "kubeconfig": node.node_kubeconfig}
    systemd.write(f"{UNITS}/kubelet.service", KUBELET_UNIT.format(**paths))
    systemd.write(
        f"{UNITS}/kubelet.service.d/10-kubeadm.conf",
        KUBEADM_DROP_IN.format(**paths, config=node.kubelet_config),
    )
    recorded = f"--container-runtime-endpoint={node.containerd_endpoint}"
    systemd.write("/var/lib/kubelet/kubeadm-flags.env", f'KUBELET_KUBEADM_ARGS="{recorded}"\n')
    own = f"--node-ip={settings.NODE_ADDRESS} --image-service-endpoint={node.containerd_endpoint}"
    systemd.write("/etc/default/kubelet", f"KUBELET_EXTRA_ARGS={own} --max-pods=77\n")
    systemd.systemctl("daemon-reload")
    systemd.systemctl("start", "kubelet")
    node.run_pod("old")
    systemd.old = container_of(node, "old")
    return systemd


class TestUnderSystemd:
    """The kubelet is a unit, set up as kubeadm does it. The tests are one story, in order."""

    @pytest.fixture(autouse=True)
    def _the_old_pod_never_notices(self, node, systemd):
        yield
        print(systemd.journal("--lines=60"))
        assert container_of(node, "old") == systemd.old

    def install(self, systemd, *flags):
        return systemd.criproxy("install", *flags, python=systemd.installation.python).stdout

    def methods_seen(self, systemd, **which):
        with Client(systemd.admin_socket) as client:
            return {call.method for call in client.calls(**which)}

    def test_images_only_waits_for_the_operator_and_then_sees_image_calls_alone(self, node, systemd):
        kubelet = systemd.main_pid("kubelet")
        assert "`systemctl restart kubelet`" in self.install(systemd, "--images-only")
        assert systemd.main_pid("kubelet") == kubelet
        systemd.systemctl("restart", "kubelet")
        node.run_pod("images", node.push_image("images", [1]))
        seen = self.methods_seen(systemd)
        assert "PullImage" in seen
        assert all("Image" in method for method in seen), seen

        systemd.systemctl("stop", "criproxy")
        wait_for(systemd.is_bypassed)
        node.run_pod("images-bypassed", node.push_image("images-bypassed", [1]))

    def test_the_drop_in_wins_over_kubeadm_and_keeps_the_operators_flags(self, node, systemd):
        flags = f"CRIPROXY_KUBECONFIG={node.node_kubeconfig}\nCRIPROXY_NODE_NAME={NODE_NAME}\n"
        systemd.write("/etc/criproxy/criproxy.env", flags)
        self.install(systemd, "--all-calls", "--restart-kubelet")
        node.run_pod("all", node.push_image("all", [1]))
        assert self.methods_seen(systemd, pod="all") >= {"RunPodSandbox", "PullImage", "StartContainer"}
        assert node.api.get(f"/api/v1/nodes/{NODE_NAME}")["status"]["capacity"]["pods"] == "77"
        with Client(systemd.admin_socket) as client:  # from inside its sandbox
            wait_for(lambda: client.status().features["kube"]["watchingPods"])

    def test_the_kubelet_goes_through_the_bypass_and_comes_back(self, node, systemd):
        kubelet = systemd.main_pid("kubelet")
        systemd.installation.lose_packages()
        systemd.crash()
        wait_for(systemd.is_bypassed)
        node.run_pod("bypassed", node.push_image("bypassed", [1]))
        assert "bypass" in systemd.criproxy("doctor", check=False).stdout
        assert systemd.main_pid("kubelet") == kubelet

        systemd.systemctl("restart", "kubelet")  # a broken proxy doesn't hold it up, as at boot
        kubelet = systemd.main_pid("kubelet")
        node.run_pod("rebooted")

        systemd.installation.repair()
        systemd.wait_for_proxy()
        wait_for(lambda: "ListPodSandbox" in self.methods_seen(systemd), "the kubelet to return")
        systemd.criproxy("upgrade")
        node.run_pod("upgraded")
        assert "RunPodSandbox" in self.methods_seen(systemd, pod="upgraded")
        assert systemd.main_pid("kubelet") == kubelet

    def test_uninstall_keeps_the_proxy_for_as_long_as_the_kubelet_needs_it(self, node, systemd):
        kubelet = systemd.main_pid("kubelet")
        refusal = systemd.criproxy("uninstall", check=False)
        assert "still uses the proxy" in refusal.stderr
        assert (systemd.is_proxied(), systemd.main_pid("kubelet")) == (True, kubelet)

        systemd.systemctl("restart", "kubelet")
        systemd.criproxy("uninstall")
        node.run_pod("direct")
        assert {path.name for path in systemd.path(UNITS).rglob("*")} == {
            "kubelet.service",
            "kubelet.service.d",
            "10-kubeadm.conf",
        }
        assert not systemd.path("/run/criproxy").exists()
        assert systemd.systemctl("list-units", "--no-legend", "criproxy*") == ""
