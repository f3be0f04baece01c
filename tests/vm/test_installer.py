"""`criproxy install` from the tarball, on today's usual node."""

import json
import subprocess
from pathlib import Path

import pytest

from criproxy import __version__
from criproxy.cri.methods import with_streams
from criproxy.relay.priority import NICENESS
from tests.features.resize.samples import MI, policy
from tests.real.resizes import START, Pod
from tests.vm.conftest import DIST
from tests.vm.machine import SECONDS
from tests.waiting import wait_for

HOME = f"/opt/criproxy/{__version__}"
CRIPROXY = f"{HOME}/bin/criproxy"
OUR_FLAGS = ["--serialize-image-pulls=false", "--registry-qps=0"]


class GuestPod(Pod):
    def __init__(self, machine, name, **options):
        self.node, self.name = machine, name
        machine.create_pod(name, **{"resources": START} | options)
        uid = machine.wait_ready(name, timeout=SECONDS)["metadata"]["uid"].replace("-", "_")
        self.slice = (
            f"/sys/fs/cgroup/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{uid}.slice"
        )

    def enforce(self, *policies):
        folder = "/etc/criproxy/policies.d"
        self.node.sh(
            f"mkdir -p {folder} && cat >{folder}/p.yaml && {CRIPROXY} reload", stdin="".join(policies)
        )

    def scope(self, container="app"):
        return f"{self.slice}/cri-containerd-{self.node.container_id(self.name, container)}.scope"

    def limits_of(self, container):
        quota, _, memory = self.node.sh(f"cd {self.scope(container)} && cat cpu.max memory.max").split()
        return int(quota) // 100, int(memory) // MI

    @property
    def verdicts(self):
        return ask(self.node, f"resizes --pod {self.name}")


def ask(machine, command):
    return json.loads(machine.sh(f"{CRIPROXY} {command} -o json"))


def wait_proxied(machine):
    def lists():
        calls = machine.sh(f"{CRIPROXY} calls", check=False)
        return any(name in calls for name in with_streams(["ListPodSandbox"]))

    wait_for(lists, "the kubelet's calls", SECONDS)


def test_one_command_gives_the_whole_product(machine):
    machine.put(DIST / "criproxy.tar.gz", "/var/tmp")
    machine.sh("tar -C / -xzf /var/tmp/criproxy.tar.gz")
    machine.sh(f"{CRIPROXY} install --restart-kubelet --verify 5m")
    command = machine.kubelet_command()
    assert (command[:-4], command[-2:]) == (machine.stock_command, OUR_FLAGS)
    assert [
        each for each in ask(machine, "doctor") if each["severity"] in ("warning", "error", "skipped")
    ] == []
    wait_for(lambda: machine.marks()[0] == __version__, "the Node's label")
    pid = machine.sh("systemctl show -P MainPID criproxy")
    assert int(machine.sh(f"cut -d' ' -f19 /proc/{pid}/stat")) == NICENESS
    assert int(machine.sh("cat /sys/fs/cgroup/system.slice/criproxy.service/cpu.weight")) == 1000


def test_a_pull_shows_its_progress_on_its_pod(machine):
    machine.link.rate = 0.5
    machine.create_pod("slow", machine.push_image("slow", [40]))

    def progress():
        return [event for event in machine.pod_events("slow") if "% of 4" in event["message"]]

    assert wait_for(progress, "an Event with a share", SECONDS)[0]["reason"] == "PullProgress"
    machine.link.rate = None
    machine.wait_ready("slow", timeout=SECONDS)
    machine.delete_pod("slow", wait=False)


def test_a_quota_that_systemd_rounded_up_is_no_cpu_change(machine):
    pod = GuestPod(machine, "rounded")
    pod.enforce(policy("new.cpuLimit <= 0.255", scope="Pod"))
    pod.resize(cpu="255m")
    wait_for(lambda: machine.sh(f"cat {pod.slice}/cpu.max") == "26000 100000", "the pod's quota", SECONDS)
    pod.resize(memory="256Mi")
    wait_for(lambda: pod.limits[1] == 256 and not pod.in_progress, "the resize", SECONDS)
    assert [(each["change"], each["verdict"]) for each in pod.verdicts] == [
        ("CPU limit 200m -> 255m", "Accepted"),
        ("memory limit 128Mi -> 256Mi", "Accepted"),
    ]
    machine.delete_pod(pod.name, wait=False)


def test_a_container_that_restarts_under_its_pods_cap_is_reported(machine):
    pod = GuestPod(machine, "capped")
    pod.enforce(policy('new.memoryLimit <= quantity("128Mi")', name="ceiling"))
    pod.resize(cpu="500m", memory="256Mi")
    pod.wait_declined("ResizePolicy ceiling declined")
    machine.sh(f"echo 1 >{pod.scope()}/cgroup.kill")
    (event,) = wait_for(lambda: pod.events("ResizeCapped"), "the Event", SECONDS)
    assert "CPU limit of 500m, but a declined resize left its pod capped at 200m" in event["message"]
    assert machine.sh(f"cat {pod.slice}/cpu.max") == "20000 100000"
    machine.delete_pod(pod.name, wait=False)


def test_a_pod_with_one_unlimited_container_is_unlimited(machine):
    free = {"name": "free", "resources": {"requests": {"cpu": "10m"}}}
    pod = GuestPod(machine, "open", containers=[{}, free])
    assert machine.sh(f"cat {pod.slice}/cpu.max {pod.slice}/memory.max").split() == ["max", "100000", "max"]
    shown = '"from " + formatMemory(old.memoryLimit) + " to " + formatMemory(new.memoryLimit)'
    pod.enforce(policy({"expression": "false", "messageExpression": shown}, scope="Pod", mode="Audit"))
    pod.patch(app={"requests": {"cpu": "150m"}})
    verdicts = wait_for(lambda: pod.verdicts, "a verdict", SECONDS)
    assert {each["reason"] for each in verdicts} == {"from unlimited to unlimited"}
    machine.sh("rm -r /etc/criproxy/policies.d/*")
    machine.delete_pod(pod.name, wait=False)


def test_after_an_update_that_moves_the_kubelet_and_a_reboot_it_uses_the_proxy(machine):
    unit = "/usr/lib/systemd/system/kubelet.service.d/10-kubeadm.conf"
    machine.sh(f"mv /usr/bin/kubelet /usr/sbin && sed -i s,/usr/bin/kubelet,/usr/sbin/kubelet, {unit}")
    machine.reboot()
    wait_proxied(machine)
    command = machine.kubelet_command()
    assert (command[0], command[-2:]) == ("/usr/sbin/kubelet", OUR_FLAGS)
    machine.sh(f"mv /usr/sbin/kubelet /usr/bin && sed -i s,/usr/sbin/kubelet,/usr/bin/kubelet, {unit}")
    machine.sh("systemctl daemon-reload")


def test_the_node_says_when_it_is_bypassed(machine):
    machine.sh("systemctl stop criproxy")
    wait_for(lambda: machine.marks()[1].get("reason") == "Bypassed", "the condition", SECONDS)
    machine.sh("systemctl start criproxy")
    wait_for(lambda: machine.marks()[1].get("reason") == "Serving", "the condition", SECONDS)


def assert_uninstalls(machine):
    machine.sh(f"{CRIPROXY} uninstall --restart-kubelet && rm -rf /etc/criproxy/policies.d")
    kept = ("/opt/criproxy", "/var/lib/criproxy", "/etc/criproxy d ")
    assert {
        line for line in machine.files() ^ machine.stock_files if not any(k in line for k in kept)
    } == set()
    assert (machine.kubelet_command(), machine.marks()) == (machine.stock_command, (None, {}))


def test_uninstall_restores_the_node(machine):
    assert_uninstalls(machine)


@pytest.mark.parametrize(
    ("commit", "version", "uses_kubeconfig"), [("bbc7145", "0.1.0", False), ("b2c34d3", "0.2.0", True)]
)
def test_a_release_upgrades_with_its_choices_and_uninstalls(machine, commit, version, uses_kubeconfig):
    source = machine.dir / "release.tar"
    command = ["git", "archive", f"--output={source}", commit, "criproxy", "systemd"]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    machine.put(source, "/var/tmp")
    machine.sh(
        f"rm -rf /var/lib/criproxy && cp -al {HOME} /opt/criproxy/release && "
        "cd /opt/criproxy/release/lib/python3*/site-packages && rm -r criproxy && "
        "tar -xf /var/tmp/release.tar && /opt/criproxy/release/bin/criproxy install --restart-kubelet"
    )
    wait_proxied(machine)
    assert ask(machine, "status")["version"] == version
    before, kubelet = machine.kubelet_command(), machine.pids()[1]

    machine.sh(f"{CRIPROXY} upgrade")
    status = ask(machine, "status")
    assert (status["version"], "kube" in status["features"], machine.pids()[1]) == (
        __version__,
        uses_kubeconfig,
        kubelet,
    )
    machine.sh("rm -r /opt/criproxy/release && systemctl restart kubelet")
    assert machine.kubelet_command() == before
    machine.create_pod("upgraded")
    machine.wait_ready("upgraded", timeout=SECONDS)
    assert "RunPodSandbox" in machine.sh(f"{CRIPROXY} calls --pod upgraded")
    machine.delete_pod("upgraded", timeout=SECONDS)
    assert_uninstalls(machine)
