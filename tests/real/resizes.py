"""A pod on the real node, as the resize tests handle it."""

import json
import re
import subprocess

import pytest

from tests.features.resize.samples import MI, ROOT
from tests.real.harness.programs import find_program
from tests.waiting import wait_for

START = {"requests": {"cpu": "100m", "memory": "64Mi"}, "limits": {"cpu": "200m", "memory": "128Mi"}}
SECONDS = 180


def kubelet_is_at_least(minor):
    kubelet = find_program("kubelet")
    output = subprocess.check_output([kubelet, "--version"], text=True) if kubelet else "v1.0"
    return int(re.search(r"v1\.(\d+)", output)[1]) >= minor


def shipped(name):
    return (ROOT / "policies" / "resize" / f"{name}.yaml").read_text()


class Pod:
    def __init__(self, node, proxy, name, **options):
        self.node, self.proxy, self.name = node, proxy, name
        node.run_pod(name, **{"resources": START} | options)

    def enforce(self, *policies):
        self.proxy.write_policy("".join(policies))
        self.proxy.client.reload()

    def resize(self, **limits):
        self.patch(app={"limits": limits})

    def patch(self, init=(), **resources):
        """As an operator would. The arguments are by container, and `init` names the sidecars among them."""
        spec = {}
        for name, each in resources.items():
            key = "initContainers" if name in init else "containers"
            spec.setdefault(key, []).append({"name": name, "resources": each})
        patch = json.dumps({"spec": spec})
        self.node.kubectl("patch", "pod", self.name, "--subresource", "resize", "--patch", patch)

    def patch_whole(self, **limits):
        """Its pod-level resources."""
        self.node.api.patch(f"{self._path}/resize", {"spec": {"resources": {"limits": limits}}})

    def autoscale(self, millicores, memory_bytes):
        """As the Vertical Pod Autoscaler does: each container's requests, with limits in the old ratio."""
        operations = [
            {"op": "add", "path": f"/spec/containers/{index}/resources/{kind}/{name}", "value": value}
            for index in range(len(self.node.get_pod(self.name)["spec"]["containers"]))
            for kind, factor in (("requests", 1), ("limits", 2))
            for name, value in (("cpu", f"{millicores * factor}m"), ("memory", str(memory_bytes * factor)))
        ]
        mark = {"op": "add", "path": "/metadata/annotations", "value": {"vpaInPlaceUpdated": "true"}}
        self.node.api.request("PATCH", f"{self._path}/resize", operations, "application/json-patch+json")
        self.node.api.request("PATCH", self._path, [mark], "application/json-patch+json")

    @property
    def _path(self):
        return f"/api/v1/namespaces/default/pods/{self.name}"

    @property
    def pod_limits(self):
        quota, memory = (
            self.node.pod_cgroup(self.name, name) for name in ("cpu.cfs_quota_us", "memory.limit_in_bytes")
        )
        return quota // 100, memory // MI

    @property
    def limits(self):
        return self.limits_of("app")

    def limits_of(self, container):
        """Millicores and MiB, from the container's cgroup."""
        quota, memory = (
            self.node.container_cgroup(self.name, name, container)
            for name in ("cpu.cfs_quota_us", "memory.limit_in_bytes")
        )
        return quota // 100, memory // MI

    @property
    def in_progress(self):
        return self.node.pod_condition(self.name, "PodResizeInProgress")

    @property
    def verdicts(self):
        return self.proxy.client.resizes.list(pod=self.name)

    def logs(self, event):
        """Waits for the first, since the daemon writes its log behind its work."""
        name = f"default/{self.name}"
        return wait_for(lambda: [line for line in self.proxy.logs(event) if line["pod"] == name], event)

    def events(self, reason):
        return [event for event in self.node.pod_events(self.name) if event["reason"] == reason]

    def wait_declined(self, text):
        wait_for(lambda: text in self.in_progress.get("message", ""), f"{text!r} in the status", SECONDS)
        return self.in_progress

    def wait_retried(self):
        count = self.verdicts[-1].count
        wait_for(lambda: self.verdicts[-1].count >= count + 2, "the kubelet's retries", SECONDS)

    def wait_resized(self, millicores, mebibytes):
        wanted = (millicores, mebibytes)
        wait_for(lambda: self.limits == wanted and not self.in_progress, f"limits of {wanted}", SECONDS)

    def wait_restarted(self, container, millicores, mebibytes):
        def is_back():
            status = self.node.container_status(self.name, container)
            return status["restartCount"] and "running" in status["state"]

        wait_for(is_back, "the container to come back", SECONDS)
        assert self.limits_of(container) == (millicores, mebibytes)

    def crash(self):
        dead = self.node.crash_container(self.name)

        def is_back():
            status = self.node.container_status(self.name)
            return "running" in status["state"] and dead not in status["containerID"]

        wait_for(is_back, "the container to come back", SECONDS)


@pytest.fixture
def run_pod(node, proxy):
    names = []

    def run(name, **options):
        names.append(name + getattr(proxy, "suffix", ""))
        return Pod(node, proxy, names[-1], **options)

    yield run
    for name in names:
        node.delete_pod(name, wait=False)
