"""A pod on the real node, as the resize tests handle it."""

import json

import pytest

from tests.features.resize.samples import MI
from tests.waiting import wait_for

START = {"requests": {"cpu": "100m", "memory": "64Mi"}, "limits": {"cpu": "200m", "memory": "128Mi"}}
SECONDS = 180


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
        return [line for line in self.proxy.logs(event) if line["pod"] == f"default/{self.name}"]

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
