"""Where tools/install-node-programs puts things, and whether this machine can run a node."""

import os
import shutil
from pathlib import Path

from tests.real.harness import cgroups

CONTAINERD_VERSIONS = ("1.6", "1.7", "2.1")
DEFAULT_CONTAINERD = "1.6"
CRIO = "cri-o"
SYSTEM_CONTAINERD = "1.6"  # Debian 12's own; the others are unpacked into the programs folder
CNI_FOLDER = Path("/usr/lib/cni")
NEEDED = (
    *("unshare", "nsenter", "ip", "openssl", "busybox", "runc", "containerd", "ctr"),
    *("etcd", "kube-apiserver", "kubelet", "kubectl", "kubeadm", str(CNI_FOLDER / "bridge")),
)


def programs_folder():
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("CRIPROXY_NODE_PROGRAMS") or Path(cache) / "criproxy")


def search_path(containerd=DEFAULT_CONTAINERD):
    own = [
        programs_folder() / name / "bin"
        for name in (f"containerd-{containerd}", "kubernetes", "prometheus", "helm")
    ]
    return os.pathsep.join([*map(str, own), os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"])


def find_program(name):
    """The path of `name` (such as grpcurl, promtool or haproxy), or None."""
    return shutil.which(name, path=search_path())


def runtimes(*containerd):
    """Those versions of containerd, and CRI-O if its programs are on PATH."""
    return [*containerd, *([CRIO] if all(map(find_program, ("crio", "pinns", "conmon"))) else [])]


def why_unavailable(containerd=DEFAULT_CONTAINERD):
    """Why no node can run here, or None if one can."""
    if os.geteuid() != 0:
        return "a real node needs root"
    if not cgroups.usable():
        return "a real node needs writable cgroup v1 hierarchies under /sys/fs/cgroup"
    missing = [name for name in NEEDED if not find_program(name)]
    unpacked = programs_folder() / f"containerd-{containerd}" / "bin" / "containerd"
    if not missing and containerd not in runtimes(SYSTEM_CONTAINERD) and not unpacked.exists():
        missing.append("crio and pinns" if containerd == CRIO else f"containerd {containerd}")
    if missing:
        return f"a real node needs {', '.join(missing)}, which tools/install-node-programs gets on Debian"
    return None
