"""The chart, with the real Helm, on a stock node that has no Python."""

import json
import os
import re
import subprocess
import sys

import pytest

from criproxy import __version__
from tests.features.resize.samples import policy
from tests.fleet.helm import CHART, ROOT
from tests.real.harness import NODE_NAME, REGISTRY
from tests.vm.conftest import DIST
from tests.vm.machine import SECONDS
from tests.waiting import wait_for

RELEASE_COMMIT = "b2c34d3"
NO_CONTROLLER = "--set=controller.enabled=false"  # the machine runs no Deployments
REPOSITORY = f"--set=image.repository={REGISTRY}/criproxy"
NAMESPACE = "kube-system"
HOME = f"opt/criproxy/{__version__}"
#: It passes its check and starts, and then fails a call that the kubelet can't do without.
BROKEN = """
import criproxy.relay.upstream as upstream
from criproxy.relay.call import CallError, Code
working = upstream.Upstream.try_open
def broken(self, call, *rest):
    if call.method.name in ("ListContainers", "StreamContainers"):
        raise CallError(Code.INTERNAL, "broken")
    return working(self, call, *rest)
upstream.Upstream.try_open = broken
"""


@pytest.fixture(scope="module", autouse=True)
def _images(machine):
    archive = DIST / "criproxy-image.tar"
    machine.push_archive("criproxy:1", archive)
    for tag in ("2", "3"):
        machine.push_archive(f"criproxy:{tag}", archive, {f"{HOME}/BUILD": f"build-{tag}"})
    daemon = ROOT / "criproxy/daemon.py"
    changes = {
        "BUILD": "broken",
        "lib/python3.13/site-packages/criproxy/daemon.py": daemon.read_text() + BROKEN,
    }
    machine.push_archive(
        "criproxy:broken", archive, {f"{HOME}/{name}": text for name, text in changes.items()}
    )


def helm(machine, *arguments):
    home = {f"HELM_{kind}_HOME": str(machine.dir / "helm") for kind in ("CACHE", "CONFIG", "DATA")}
    machine.run(["helm", f"--namespace={NAMESPACE}", *arguments], env=home, timeout=2 * SECONDS)


def upgrade(machine, *options, wait=True):
    waiting = ["--wait", f"--timeout={SECONDS}s"] if wait else []
    helm(machine, "upgrade", "criproxy", CHART, "--reuse-values", NO_CONTROLLER, *options, *waiting)


def pods(machine):
    """The DaemonSet's, and not that of the policy check."""
    selector = "labelSelector=app.kubernetes.io/name=criproxy"
    return machine.api.get(f"/api/v1/namespaces/{NAMESPACE}/pods?{selector}")["items"]


def pod_name(machine):
    (pod,) = pods(machine)
    return pod["metadata"]["name"]


def wait_for_a_ready_pod(machine):
    """By no name: a DaemonSet may replace its pod, as when the kubelet has yet to see a new label."""

    def is_ready():
        conditions = [each for pod in pods(machine) for each in pod["status"].get("conditions", [])]
        return any((each["type"], each["status"]) == ("Ready", "True") for each in conditions)

    wait_for(is_ready, "a pod that is Ready", SECONDS)


def criproxy(machine, *arguments, **options):
    command = ["-n", NAMESPACE, "exec", "-i", pod_name(machine), "--", "criproxy", *arguments]
    return machine.kubectl(*command, timeout=SECONDS, **options)


def says_ready(machine):
    """A kubelet that is restarting serves no log."""
    logs = ["-n", NAMESPACE, "logs", "daemonset/criproxy"]
    return "Ready: the kubelet's calls" in machine.kubectl(*logs, check=False)


def releases(machine):
    """The one that runs, and all that are on the node."""
    running = machine.sh("readlink /proc/$(systemctl show --value -p MainPID criproxy)/exe").split("/")[3]
    return running, set(machine.sh("ls -A /opt/criproxy-releases").split())


def wait_restored(machine):
    wait_for(lambda: not pods(machine), "the pod to go", SECONDS)
    job = "systemctl show --value -p ActiveState criproxy-job"  # it may outlive the pod
    wait_for(lambda: machine.sh(job) == "inactive", "the removal to end", SECONDS)
    assert sorted(machine.files() ^ machine.stock_files)[:20] == []
    assert (machine.kubelet_command(), machine.marks()) == (machine.stock_command, (None, {}))


def create_pod_that_a_restart_would_fail(machine):
    machine.kubectl("label", "node", NODE_NAME, "brief=true")

    def runs():  # the kubelet refuses it until it has seen the label
        if machine.get_pod("stale"):
            if (phase := machine.get_pod("stale")["status"]["phase"]) != "Failed":
                return phase == "Running"
            machine.delete_pod("stale", timeout=SECONDS)
        machine.create_pod("stale", spec={"nodeSelector": {"brief": "true"}})

    wait_for(runs, "the pod", SECONDS)
    machine.kubectl("label", "node", NODE_NAME, "brief-")


def test_install_needs_only_the_image_and_waits_for_a_pod_that_it_would_fail(machine):
    create_pod_that_a_restart_would_fail(machine)
    waiting = ["--wait", f"--timeout={SECONDS}s"]
    helm(machine, "install", "criproxy", CHART, REPOSITORY, NO_CONTROLLER, "--set=image.tag=1", *waiting)
    shown = wait_for(lambda: machine.marks()[1], "the condition", SECONDS)
    assert (shown["reason"], "the pod default/stale" in shown["message"]) == ("Waiting", True), shown
    assert machine.files() == machine.stock_files
    machine.delete_pod("stale", timeout=SECONDS)
    wait_for(lambda: says_ready(machine), "the install", SECONDS)
    assert "--serialize-image-pulls=false" in machine.kubelet_command()
    command = re.search(
        r"kubectl get nodes -o custom-columns='(.*)'", (CHART / "templates/NOTES.txt").read_text()
    )
    row = machine.kubectl("get", "nodes", "--no-headers", f"-ocustom-columns={command[1]}").split()
    assert row[:3] + row[4:] == [NODE_NAME, __version__, "Serving", "no", "policy"]

    machine.link.rate = 0.5
    machine.create_pod("slow", machine.push_image("slow", [60]))
    wait_for(lambda: "PullProgress" in str(machine.pod_events("slow")), "a progress Event", SECONDS)
    assert "slow:1" in criproxy(machine, "pulls")
    machine.delete_pod("slow", wait=False)
    machine.link.rate = None
    findings = json.loads(criproxy(machine, "doctor", "-ojson"))
    assert [each for each in findings if each["severity"] in ("warning", "error", "skipped")] == []

    plugin = [sys.executable, "-P", "-m", "criproxy.kubectl", f"--request-timeout={SECONDS}s"]
    env = {"PYTHONPATH": str(ROOT), "KUBECACHEDIR": str(machine.dir / "kubectl")}
    (status,) = json.loads(machine.run([*plugin, "status", "-ojson"], env=env, timeout=SECONDS).stdout)
    assert (status["node"], status["version"]) == (NODE_NAME, __version__)
    assert NODE_NAME in machine.run([*plugin, "doctor"], env=env, timeout=SECONDS).stdout


def test_a_policy_edit_and_a_new_pod_restart_nothing(machine):
    before, name = machine.pids(), pod_name(machine)
    text = policy("true", name="here") + policy(
        "true", name="gpu", nodeSelector={"matchLabels": {"pool": "gpu"}}
    )
    (values := machine.dir / "values.json").write_text(json.dumps({"policies": {"resize.yaml": text}}))
    upgrade(machine, "-f", values)
    digest = criproxy(machine, "policy", "check", "-", stdin=text).split()[-1]
    wait_for(lambda: machine.marks()[1]["message"] == f"{digest}: ResizePolicy/here", "the edit", SECONDS)
    machine.kubectl("label", "node", NODE_NAME, "pool=gpu")
    wait_for(lambda: "ResizePolicy/gpu" in machine.marks()[1]["message"], "the pool's policy", SECONDS)
    assert pod_name(machine) == name

    machine.delete_pod(name, namespace=NAMESPACE, timeout=SECONDS)
    wait_for_a_ready_pod(machine)
    assert machine.pids() == before


def test_an_upgrade_and_a_rollback_restart_only_the_daemon_and_keep_one_old_version(machine):
    others, (first, _) = machine.pids()[1:], releases(machine)
    upgrade(machine, "--set=image.tag=2")
    assert releases(machine) == ("build-2", {first, "build-2"})
    upgrade(machine, "--set=image.tag=3", "--set=env.CRIPROXY_ENABLE_FAULTS=true")
    assert releases(machine) == ("build-3", {"build-2", "build-3"})
    fault = {"apiVersion": "criproxy/v1", "kind": "Fault", "metadata": {"name": "slow-exec"}}
    fault["spec"] = {"match": {"methods": ["Attach"]}, "delay": "1s"}
    criproxy(machine, "fault", "apply", "-f", "-", stdin=json.dumps(fault))
    assert "slow-exec" in criproxy(machine, "fault", "list")
    helm(machine, "rollback", "criproxy", "--wait", f"--timeout={SECONDS}s")
    assert (releases(machine), machine.pids()[1:]) == (("build-2", {"build-2", "build-3"}), others)


def test_a_broken_version_rolls_itself_back_and_its_pod_says_why(machine):
    before = releases(machine)
    upgrade(machine, "--set=image.tag=broken", wait=False)

    def failures():
        events = machine.api.get(f"/api/v1/namespaces/{NAMESPACE}/events?fieldSelector=reason=InstallFailed")
        return events["items"]

    (event,) = wait_for(failures, "the pod to give up", SECONDS)
    cause = "so the node is as it was: .* (List|Stream)Containers calls fail with Internal"
    assert re.search(cause, event["message"])
    assert event["involvedObject"]["uid"] == pods(machine)[0]["metadata"]["uid"]
    assert machine.pod_condition(pod_name(machine), "Ready", namespace=NAMESPACE)["status"] == "False"
    assert releases(machine) == before
    machine.create_pod("afterwards")
    machine.wait_ready("afterwards", timeout=SECONDS)
    pids = machine.pids()
    helm(machine, "rollback", "criproxy", "--wait", f"--timeout={SECONDS}s")
    assert machine.pids() == pids


def test_the_pod_reports_a_bypass_that_a_broken_python_cannot(machine):
    python = "/opt/criproxy-releases/build-2/bin/python"
    machine.sh(f"chmod -x {python} && systemctl kill --signal=KILL criproxy")
    wait_for(lambda: machine.marks()[1]["reason"] == "Bypassed", "the condition", SECONDS)
    is_ready = machine.pod_condition
    wait_for(
        lambda: is_ready(pod_name(machine), "Ready", namespace=NAMESPACE)["status"] == "False", "", SECONDS
    )
    machine.sh(f"chmod +x {python}")
    wait_for(lambda: machine.marks()[1]["reason"] == "Serving", "the condition", SECONDS)
    machine.wait_ready(pod_name(machine), namespace=NAMESPACE, timeout=SECONDS)


def test_after_a_reboot_with_no_api_server_the_pools_policies_hold(machine):
    machine.stop_apiserver()
    machine.reboot()
    status = "/opt/criproxy-releases/build-2/bin/criproxy status"
    wait_for(lambda: "ResizePolicy/gpu" in machine.sh(status, check=False), "the daemon", SECONDS)
    machine.start_apiserver()

    def has_come_back():
        status = machine.container_status(pod_name(machine), namespace=NAMESPACE)
        return status["restartCount"] and status["ready"]

    wait_for(has_come_back, "the pod", SECONDS)
    assert "is already installed" in machine.kubectl("-n", NAMESPACE, "logs", pod_name(machine))


def test_a_tainted_node_is_restored_by_a_job_that_waits_and_outlives_the_pod(machine):
    upgrade(machine, "--set-json=tolerations=[]")
    create_pod_that_a_restart_would_fail(machine)
    kubelet = machine.pids()[1]
    machine.kubectl("taint", "node", NODE_NAME, "dedicated:NoSchedule")
    machine.delete_pod(pod_name(machine), namespace=NAMESPACE, timeout=SECONDS)
    assert "the pod default/stale" in machine.sh("cat /run/criproxy-job.out")
    assert (machine.pids()[1], machine.get_pod("stale")["status"]["phase"]) == (kubelet, "Running")
    machine.delete_pod("stale", timeout=SECONDS)
    wait_restored(machine)
    helm(machine, "uninstall", "criproxy")
    machine.kubectl("taint", "node", NODE_NAME, "dedicated-")


def test_a_node_that_the_chart_of_0_2_0_installed_upgrades_and_uninstalls(machine):
    (old := machine.dir / "0.2.0").mkdir()
    files = subprocess.check_output(["git", "archive", RELEASE_COMMIT], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=files, cwd=old, check=True)
    subprocess.run(
        [sys.executable, "image/build.py"], cwd=old, env=os.environ | {"PYTHONPATH": "."}, check=True
    )
    machine.push_archive("criproxy:0.2.0", old / "dist/criproxy-image.tar")
    waiting = ["--wait", f"--timeout={SECONDS}s"]
    helm(machine, "install", "criproxy", old / CHART.relative_to(ROOT), REPOSITORY, *waiting)
    wait_for(lambda: says_ready(machine), "the install", SECONDS)
    assert machine.marks()[0] == "0.2.0"
    upgrade(machine, "--set=image.tag=1")
    wait_for(lambda: says_ready(machine), "the upgrade", SECONDS)
    wait_for(lambda: machine.marks()[0] == __version__, "the label", SECONDS)
    helm(machine, "uninstall", "criproxy")
    wait_restored(machine)
