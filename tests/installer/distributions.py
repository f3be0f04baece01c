"""The shape of each distribution's files. `image` is there at installation, and `boot` comes later."""

import json
from typing import NamedTuple

LIB, ETC = "/usr/lib/systemd/system", "/etc/systemd/system"
CONTAINERD, K3S = "/run/containerd/containerd.sock", "/run/k3s/containerd/containerd.sock"


class Distribution(NamedTuple):
    image: dict
    boot: dict = {}  # noqa: RUF012
    #: What the daemon must be given.
    runtime: str = CONTAINERD
    kubeconfig: str | None = "/var/lib/kubelet/kubeconfig"
    node_name: str | None = None
    image_service: str | None = None


def service(*lines):
    return "\n".join(["[Service]", *lines, ""])


def config(**fields):
    kind = {"apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration"}
    return json.dumps(kind | fields, indent="\t")


WITH_A_UNIT = {
    "kubeadm": Distribution(
        {
            f"{LIB}/kubelet.service": service("ExecStart=/usr/bin/kubelet"),
            f"{LIB}/kubelet.service.d/10-kubeadm.conf": service(
                'Environment="IDENTITY=--kubeconfig=/etc/kubernetes/kubelet.conf '
                '--config=/var/lib/kubelet/config.yaml"',
                "EnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env",
                "ExecStart=",
                "ExecStart=/usr/bin/kubelet $IDENTITY $KUBELET_KUBEADM_ARGS",
            ),
        },
        {
            "/var/lib/kubelet/config.yaml": "kind: KubeletConfiguration\n",
            "/var/lib/kubelet/kubeadm-flags.env": 'KUBELET_KUBEADM_ARGS="--hostname-override=worker-7"\n',
        },
        kubeconfig="/etc/kubernetes/kubelet.conf",
        node_name="worker-7",
    ),
    "EKS": Distribution(
        {
            f"{ETC}/kubelet.service": service(
                "EnvironmentFile=/etc/eks/kubelet/environment", "ExecStart=/usr/bin/kubelet $ARGS"
            )
        },
        {
            "/etc/eks/kubelet/environment": 'ARGS="--config=/etc/kubernetes/kubelet/config.json '
            "--config-dir=/etc/kubernetes/kubelet/config.json.d --kubeconfig=/var/lib/kubelet/kubeconfig "
            '--hostname-override=i-0abc"',
            "/etc/kubernetes/kubelet/config.json": config(containerRuntimeEndpoint=f"unix://{CONTAINERD}"),
            "/etc/kubernetes/kubelet/config.json.d/40-lazy.conf": config(
                imageServiceEndpoint="unix:///run/soci.sock"
            ),
        },
        node_name="i-0abc",
        image_service="/run/soci.sock",
    ),
    "AKS": Distribution(
        {
            f"{ETC}/kubelet.service": service("ExecStart=/usr/local/bin/kubelet --v=2"),
            "/etc/default/kubelet": "FLAGS=--max-pods=30 --serialize-image-pulls=true\n",
        },
        {  # an update moves the program
            f"{ETC}/kubelet.service": service(
                "EnvironmentFile=/etc/default/kubelet",
                "ExecStart=/opt/bin/kubelet \\\n  --kubeconfig /var/lib/kubelet/kubeconfig \\\n  $FLAGS",
            )
        },
    ),
    "GKE": Distribution(
        {},
        {
            f"{ETC}/kubelet.service": service(
                "EnvironmentFile=/etc/default/kubelet", "ExecStart=/home/kubernetes/bin/kubelet $OPTS"
            ),
            "/etc/default/kubelet": 'OPTS="--config /home/k.yaml --kubeconfig /var/lib/kubelet/kubeconfig"\n',
            "/home/k.yaml": "kind: KubeletConfiguration\nmaxPods: 64\n",
        },
    ),
    "OpenShift": Distribution(
        {
            f"{ETC}/kubelet.service": service(
                "Environment=V=2",
                "ExecStart=/usr/local/bin/kubenswrapper \\\n /usr/bin/kubelet \\",
                " --kubeconfig=/var/lib/kubelet/kubeconfig \\",
                " --container-runtime-endpoint=/var/run/crio/crio.sock --hostname-override=${N} --v=${V}",
            )
        },
        runtime="/var/run/crio/crio.sock",
    ),
    "minikube": Distribution(
        {f"{LIB}/kubelet.service": service("ExecStart=/var/lib/minikube/binaries/v1.33.0/kubelet")},
        {
            f"{ETC}/kubelet.service.d/10-kubeadm.conf": service(
                "ExecStart=",
                "ExecStart=/var/lib/minikube/binaries/v1.34.0/kubelet --hostname-override=minikube "
                "--kubeconfig=/etc/kubernetes/kubelet.conf "
                "--container-runtime-endpoint=unix:///run/cri-dockerd.sock",
            )
        },
        runtime="/run/cri-dockerd.sock",
        kubeconfig="/etc/kubernetes/kubelet.conf",
        node_name="minikube",
    ),
}

RANCHER = {
    "k3s": Distribution(
        {
            f"{ETC}/k3s.service": service(
                f"EnvironmentFile=-{ETC}/k3s.service.env",
                "ExecStart=/usr/bin/k3s \\\n server \\\n '--kubelet-arg' 'max-pods=50' \\\n",
            ),
            f"{ETC}/k3s.service.env": "K3S_NODE_NAME='edge-1'\n",
            "/var/lib/kubelet/config.yaml": "maxParallelImagePulls: 9  # left over\n",
        },
        {
            "/var/lib/rancher/k3s/agent/etc/kubelet.conf.d/00-k3s-defaults.conf": config(
                serializeImagePulls=False
            )
        },
        runtime=K3S,
        kubeconfig="/var/lib/rancher/k3s/agent/kubelet.kubeconfig",
        node_name="edge-1",
    ),
    "RKE2": Distribution(
        {
            "/usr/local/lib/systemd/system/rke2-server.service": service(
                "ExecStart=/usr/local/bin/rke2 server"
            ),
            "/usr/local/lib/systemd/system/rke2-agent.service": service(
                "ExecStart=/usr/local/bin/rke2 agent"
            ),
            f"{ETC}/multi-user.target.wants/rke2-agent.service": "",
            "/etc/rancher/rke2/config.yaml": "data-dir: /data\nkubelet-arg: max-pods=50\n",
        },
        {
            "/etc/rancher/rke2/config.yaml.d/50-name.yaml": "node-name: rack-4\n",
            "/data/agent/etc/kubelet.conf.d/00-rke2-defaults.conf": config(),
        },
        runtime=K3S,
        kubeconfig="/data/agent/kubelet.kubeconfig",
        node_name="rack-4",
    ),
}

#: With what `install` must say.
UNSUPPORTED = {
    "Flatcar with Typhoon": (
        {
            f"{ETC}/kubelet.service": service(
                "ExecStartPre=/usr/bin/docker run -d --name kubelet kubelet:1 --config=/etc/k.yaml",
                "ExecStart=docker logs -f kubelet",
            ),
            "/var/lib/kubelet/config.yaml": "kind: KubeletConfiguration\n",
        },
        "runs docker, not the kubelet itself.*--container-runtime-endpoint=",
    ),
    "k0s": ({f"{ETC}/k0sworker.service": service("ExecStart=/usr/local/bin/k0s worker")}, "runs k0s"),
    "Talos": ({"/etc/os-release": 'NAME="Talos"\nID=talos\n'}, "Talos takes no systemd units"),
    "Bottlerocket": (
        {
            "/etc/os-release": "ID=bottlerocket\n",
            f"{LIB}/kubelet.service": service("ExecStart=/usr/bin/kubelet"),
        },
        "Bottlerocket takes no systemd units",
    ),
}
