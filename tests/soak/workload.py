"""Pods that come, change size and go, and what must be true of them in the end."""

import http.client
import itertools
from contextlib import suppress
from dataclasses import dataclass

from criproxy.notices.cluster import IMAGES_PULLED
from tests.real.harness import BUSYBOX, OTHER_REGISTRY, REGISTRY, ApiError
from tests.waiting import wait_for

MAX_PODS = 10
#: In MiB. Named layers are shared between images.
LAYERS = ([0.05], [0.05], [0.3, 0.1], [1], [("base", 1), 0.2], [3], [2, 2, 1], [("base", 1), 6])
API_AWAY = (OSError, http.client.HTTPException, ApiError)


@dataclass(frozen=True)
class Size:
    millicores: int
    mebibytes: int

    @classmethod
    def random(cls, turn):
        return cls(turn.choice((200, 300, 500)), turn.choice((48, 64, 96, 128)))

    @property
    def resources(self):
        limits = {"cpu": f"{self.millicores}m", "memory": f"{self.mebibytes}Mi"}
        return {"limits": limits, "requests": {"cpu": "10m", "memory": "16Mi"}}


class Workload:
    def __init__(self, node):
        self._node = node
        self._numbers = itertools.count(1)
        self._images = []
        #: By pod, the size that was last asked for each container.
        self.wanted = {}
        #: By pod and container, the IDs that were seen running, in order.
        self.ran = {}
        #: Containers that were replaced before they were ever seen running.
        self.false_starts = set()

    def churn(self, turn):
        action = turn.deal(*"cccrrrrrrd")
        if not self.wanted or (action == "c" and len(self.wanted) < MAX_PODS):
            self.create(turn)
        elif action == "r":
            self._resize(turn, turn.choice(list(self.wanted)))
        else:
            self._delete(turn, turn.choice(list(self.wanted)))

    def create(self, turn):
        name = f"pod-{next(self._numbers)}"
        sizes = {f"c{index}": Size.random(turn) for index in range(turn.deal(1, 1, 1, 2))}
        containers = [
            {"name": container, "image": self._image(turn, f"{name}-{container}"), "resources": s.resources}
            for container, s in sizes.items()
        ]
        options = {"labels": {"tier": turn.choice("ab")}, "priority": turn.choice((None, None, 1000))}
        if turn.deal(True, False, False, False):  # its other images are prefetched meanwhile
            init = {"name": "init", "image": str(BUSYBOX), "command": ["sleep", "3"]}
            options["spec"] = {"initContainers": [init | {"resources": Size(200, 48).resources}]}
        self._insist(lambda: self._node.create_pod(name, containers=containers, **options))
        self.wanted[name] = sizes
        turn.note("pods created", name)

    def _image(self, turn, name):
        """Mostly a fresh one; else the one before, whose pull may still be under way."""
        if not self._images or turn.random() < 0.85:
            registry = turn.choice((REGISTRY, REGISTRY, OTHER_REGISTRY))
            layers, multi_arch = turn.choice(LAYERS), turn.random() < 0.2
            self._images.append(self._node.push_image(name, layers, registry=registry, multi_arch=multi_arch))
        return self._images[-1]

    def _resize(self, turn, name):
        container, size = turn.choice(list(self.wanted[name])), Size.random(turn)
        # With or without a proxy, kubelet 1.34 leaves the pod's cgroup as it is if a container grows before
        # its first start. On cgroup v1 that container can then never start.
        if not all((name, each) in self.ran for each in self.wanted[name]):
            return
        self._insist(lambda: self._node.resize(name, size.resources, container))
        self.wanted[name][container] = size
        turn.note("resized", f"{name}/{container} {size}")

    def _delete(self, turn, name):
        del self.wanted[name]
        self._insist(lambda: self._node.delete_pod(name, wait=False))
        turn.note("deleted", name)

    def _insist(self, request):
        def done():
            try:
                request()
            except API_AWAY as error:
                return getattr(error, "status", None) == 409  # an earlier try did arrive
            return True

        wait_for(done, "the API server to take a request", 300)

    def observe(self, _turn=None):
        with suppress(*API_AWAY):
            for pod in self._node.list_pods():
                for status in pod["status"].get("containerStatuses", []):
                    key = pod["metadata"]["name"], status["name"]
                    if "running" in status["state"]:
                        ids, container_id = self.ran.setdefault(key, []), status["containerID"]
                        if not ids and status["restartCount"]:
                            self.false_starts.add(key)
                        if container_id not in ids:
                            ids.append(container_id)

    def restarted(self):
        return [
            f"{pod}/{container} ran, and was restarted: {' '.join(ids)}"
            for (pod, container), ids in self.ran.items()
            if len(ids) > 1
        ]

    def unconverged(self):
        """Why the node isn't yet as it was asked to be."""
        self.observe()
        pods = {pod["metadata"]["name"]: pod for pod in self._node.list_pods()}
        reasons = [f"{name} was deleted, and is still there" for name in pods.keys() - self.wanted.keys()]
        reasons += [f"{name} is gone" for name in self.wanted.keys() - pods.keys()]
        for name in sorted(pods.keys() & self.wanted.keys()):
            reasons += [f"{name} {reason}" for reason in self._differences(name, pods[name]["status"])]
        return reasons

    def _differences(self, name, status):
        conditions = {condition["type"]: condition for condition in status.get("conditions", [])}
        containers = status.get("containerStatuses", [])
        if conditions.get("Ready", {}).get("status") != "True":
            yield f"isn't Ready: {status['phase']} {[container['state'] for container in containers]}"
            return
        for kind, condition in conditions.items():
            if kind.startswith("PodResize") or (kind == IMAGES_PULLED and condition["status"] != "True"):
                yield f"still shows {kind}: {condition.get('reason')}: {condition.get('message')}"
        for container, size in self.wanted[name].items():
            quota, memory = (
                self._node.container_cgroup(name, setting, container)
                for setting in ("cpu.cfs_quota_us", "memory.limit_in_bytes")
            )
            if (actual := Size(quota // 100, memory // 2**20)) != size:
                yield f"runs {container} at {actual}, not {size}"
