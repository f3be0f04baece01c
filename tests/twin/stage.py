"""Sets a real node up for a scene, and carries out what the steps do to it."""

import contextlib
import json
import os

from criproxy.cri.v1 import cri_pb2 as cri
from criproxy.testing import FakeKubelet
from tests.real.harness import BUSYBOX, Node, Weather, settings
from tests.twin.scene import HOSTS, PASSWORDS, SECRETS, Pod

#: The kubelet's default thresholds for eviction, as the share that is free.
FREE_BYTES, FREE_INODES = 0.15, 0.05
IDLE = "trap 'exit 0' TERM; sleep 2147483 & wait"


def _runtime_config(chosen):
    text = ""
    if chosen.discard_unpacked_layers:
        text += '[plugins."io.containerd.grpc.v1.cri".containerd]\ndiscard_unpacked_layers = true\n'
    if unpacks := chosen.max_concurrent_unpacks:
        text += f'[plugins."io.containerd.transfer.v1.local"]\nmax_concurrent_unpacks = {unpacks}\n'
    return text


def _kubelet_config(chosen):
    config = {
        "featureGates": {"KubeletEnsureSecretPulledImages": chosen.verifies_credentials},
        "serializeImagePulls": chosen.max_pulls == 1,
        "maxParallelImagePulls": None if chosen.max_pulls == 1 else chosen.max_pulls,
        # With a watch, it pulls without a Secret that takes a second to come.
        "configMapAndSecretChangeDetectionStrategy": "Get",
        # A slow machine would pass the usual two minutes, and a quick one wouldn't.
        "imageMinimumGCAge": "1ms" if chosen.collects_new_images else "1h",
    }
    return config | ({"evictionHard": None, "imageGCHighThresholdPercent": None} if chosen.disk_mib else {})


class Stage:
    """`checkout` is the folder of the criproxy to run, or None for no proxy."""

    def __init__(self, scene, checkout):
        self._scene, self._checkout = scene, checkout
        self.editions = {name: [] for name in scene.images}  # what each tag has meant, in order
        self.proxy = None
        self._gates = {}

    def __enter__(self):
        chosen = self._scene.settings
        self.node = node = Node(
            chosen.containerd,
            image_disk_mib=chosen.disk_mib,
            image_disk_inodes=chosen.disk_inodes,
            runtime_config=_runtime_config(chosen),
        )
        with contextlib.ExitStack() as self._cleanup:
            self._cleanup.enter_context(node)
            self._prepare_images()
            node.start_control_plane()
            for account, password in SECRETS.items():
                self._create_secret(account, password)
            # A node may read a Secret only a moment after a pod names it, and the kubelet pulls without it.
            self.create(Pod("secrets", secrets=tuple(SECRETS), waits="volume"))
            if self._checkout:
                self.proxy = node.start_proxy(kube=True, checkout=self._checkout)
            node.start_kubelet(self.proxy and self.proxy.endpoint, config=_kubelet_config(chosen))
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def _prepare_images(self):
        node = self.node
        node.pull_directly(BUSYBOX)  # every image has its layer, and pods would race for it
        if not self._scene.settings.has_pause_image:
            with FakeKubelet(node.runtime_endpoint) as kubelet:
                kubelet.call("RemoveImage", cri.RemoveImageRequest(image=cri.ImageSpec(image=settings.PAUSE)))
            node.push_image("pause", [0.25])
        node.link.reset()
        for name, registry in self._scene.registries.items():
            node.link.weather[HOSTS[name]] = Weather(
                latency_seconds=registry.latency_seconds,
                ignore_range=registry.ignore_range,
                auth=registry.auth,
                anonymous=200 if name == "hub" else 401,
                accounts=PASSWORDS,
            )
        for name in self._scene.images:
            self.push(name)

    def _create_secret(self, account, password):
        auths = {HOSTS[name]: {"username": account, "password": password} for name in ("hub", "private")}
        secret = {
            "metadata": {"name": account},
            "type": "kubernetes.io/dockerconfigjson",
            "stringData": {".dockerconfigjson": json.dumps({"auths": auths})},
        }
        self.node.api.create("/api/v1/namespaces/default/secrets", secret)

    def push(self, name):
        """Point the tag at a new edition."""
        image, editions = self._scene.images[name], self.editions[name]
        *lower, last = image.layers_mib
        pushed = self.node.push_image(
            name,
            [*lower, (f"{name} edition {len(editions)}", last)],
            registry=HOSTS[image.registry],
            multi_arch=image.multi_arch,
            small_files=image.small_files,
        )
        editions.append(pushed)

    def layers(self, name):
        """The image's own, in all editions."""
        return {layer for edition in self.editions[name] for layer in edition.layers[1:]}

    def create(self, pod):
        latest = {name: self.editions[name][-1] for name in pod.images}
        images = {name: image.by_digest if pod.by_digest else image for name, image in latest.items()}
        script = "true" if pod.exits else IDLE
        if pod.writes_mib:
            pace = "" if pod.exits else "; sleep 0.2"
            write = f"dd if=/dev/zero bs=1M count=2 >>/tmp/data{pace}"
            script = f"for _ in $(seq {pod.writes_mib // 2}); do {write}; done; touch /tmp/written; {script}"
        common = {"command": ["sh", "-c", script]}
        if pod.writes_mib and not pod.exits:
            common["readinessProbe"] = {"exec": {"command": ["ls", "/tmp/written"]}, "periodSeconds": 1}
        containers = [
            {"name": name, "image": image, "imagePullPolicy": pod.policy} for name, image in images.items()
        ]
        spec = {
            "restartPolicy": "Never",
            "imagePullSecrets": [{"name": name} for name in pod.secrets],
            "priorityClassName": "system-node-critical" if pod.critical else None,
        }
        self.node.create_pod(
            pod.name,
            containers=[common | each for each in containers or [{}]],
            spec=spec | (self._obstacle(pod) if pod.waits else {}),
        )

    def _obstacle(self, pod):
        mounts = [{"name": "gate", "mountPath": "/gate"}]
        command = ["sh", "-c", "trap 'exit 1' TERM; head -n 1 /gate & wait"]
        if pod.waits == "volume":
            source = {"configMap": {"name": "missing"}}
        else:
            os.mkfifo(path := self.node.dir / f"gate-{pod.name}")
            self._gates[pod.name] = gate = os.open(path, os.O_RDWR)
            self._cleanup.callback(os.close, gate)
            source = {"hostPath": {"path": str(path)}}
        return {
            "initContainers": [
                {"name": "init", "image": BUSYBOX, "command": command, "volumeMounts": mounts}
            ],
            "volumes": [{"name": "gate", **source}],
        }

    def release(self, name):
        os.write(self._gates[name], b"go\n")

    def stored(self):
        """Whether each edition that is on the node has the tag, by its image and number."""
        with FakeKubelet(self.node.runtime_endpoint) as kubelet:
            listed = {image.id: image for image in kubelet.call("ListImages").images}
        return {
            (name, number): "tagged" if edition.reference in found.repo_tags else "untagged"
            for name, editions in self.editions.items()
            for number, edition in enumerate(editions)
            if (found := listed.get(edition.config.digest))
        }

    def is_disk_low(self):
        if not self._scene.settings.disk_mib:
            return False
        disk = os.statvfs(self.node.path(settings.CONTAINERD_ROOT))
        return disk.f_bavail < FREE_BYTES * disk.f_blocks or disk.f_favail < FREE_INODES * disk.f_files
