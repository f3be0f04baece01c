"""An emulated Debian 13 node, as kubeadm sets one up: systemd, cgroup v2, containerd, and no Python.

The control plane and the registries run beside QEMU, in a `Node`'s namespaces. It is slow, so it shows
behaviour and never time.
"""

import json
import os
import shlex
import shutil

from tests.real.harness import NODE_NAME, REGISTRY, Node, api, programs, settings
from tests.real.harness.node import NODE_IDENTITY
from tests.waiting import wait_for

SYSTEM = programs.programs_folder() / "debian-13"
#: In QEMU's own network, where HOST is the loopback of the node's namespaces.
GUEST, HOST = "10.0.2.15", "10.0.2.2"
SECONDS = 600
UNITS = "usr/lib/systemd/system"

FILES = {
    "etc/hostname": "debian\n",  # not the node's name
    "etc/hosts": "127.0.0.1 localhost debian\n",
    "etc/resolv.conf": "",
    "etc/fstab": "/dev/vda / ext4 defaults 0 0\n",
    "etc/systemd/network/guest.network": f"[Match]\nType=ether\nKind=!*\n[Network]\nAddress={GUEST}/24\n",
    "etc/cni/net.d/pods.conflist": json.dumps(settings.NETWORK),
    f"etc/containerd/hosts/{REGISTRY}/hosts.toml": f'[host."http://{HOST}:5000"]\n',
    "etc/containerd/config.toml": f"""version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{settings.PAUSE}"
cni.bin_dir = "{programs.CNI_FOLDER}"
registry.config_path = "/etc/containerd/hosts"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options.SystemdCgroup = true
""",
    f"{UNITS}/kubelet.service": """[Unit]
StartLimitIntervalSec=0
[Service]
ExecStart=/usr/bin/kubelet
Restart=always
RestartSec=10
[Install]
WantedBy=multi-user.target
""",
    f"{UNITS}/kubelet.service.d/10-kubeadm.conf": """[Service]
Environment="FILES=--kubeconfig=/etc/kubernetes/kubelet.conf --config=/var/lib/kubelet/config.yaml"
EnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env
ExecStart=
ExecStart=/usr/bin/kubelet $FILES $KUBELET_KUBEADM_ARGS
""",
    # Emulated, Python takes most of the real limits to start.
    **{
        f"{UNITS}/{unit}.service.d/emulated.conf": "[Service]\nTimeoutStartSec=3min\n"
        for unit in ("criproxy", "criproxy-report")
    },
    "var/lib/kubelet/kubeadm-flags.env": (
        f'KUBELET_KUBEADM_ARGS="--hostname-override={NODE_NAME} --node-ip={GUEST}"\n'
    ),
}


def why_no_machine():
    if not (SYSTEM.exists() and programs.find_program("qemu-system-x86_64")):
        return "an emulated machine needs what tools/install-vm-programs gets, as root on Debian"
    return programs.why_unavailable()


class Machine(Node):
    def __enter__(self):
        super().__enter__()
        with self._cleanup:
            self.stop_runtime()  # the guest has its own
            self.start_control_plane()
            common = [f"--kubeconfig={self.kubeconfig}", "--leader-elect=false", "--secure-port=0"]
            self.spawn("scheduler", ["kube-scheduler", *common])
            wanted = "--controllers=daemonset-controller,garbage-collector-controller"
            self.spawn("controllers", ["kube-controller-manager", *common, wanted])
            self._make_disk()
            self._power_on()
            self._wait_for_boot()
            wait_for(self.is_ready, "the node to be Ready", SECONDS)
            self._cleanup = self._cleanup.pop_all()
        return self

    def _make_disk(self):
        own, merged = self.dir / "guest", self.dir / "merged"
        self.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.dir / "key"])
        identity = json.loads(self.kubeconfig_for(*NODE_IDENTITY).read_text())
        pem = identity["users"][0]["user"]["client-key"]
        identity["clusters"][0]["cluster"] = {
            "server": f"https://{HOST}:{api.PORT}",
            "tls-server-name": "127.0.0.1",
            "certificate-authority": "/etc/kubernetes/ca.crt",
        }
        current = "/var/lib/kubelet/pki/kubelet-client-current.pem"
        identity["users"][0]["user"] = {"client-certificate": current, "client-key": current}
        stock = dict.fromkeys(("serializeImagePulls", "registryPullQPS", "tlsCertFile", "tlsPrivateKeyFile"))
        with open(pem) as key:
            made = {
                "root/.ssh/authorized_keys": (self.dir / "key.pub").read_text(),
                "etc/kubernetes/ca.crt": self._authority.certificate.read_text(),
                "etc/kubernetes/kubelet.conf": json.dumps(identity, indent="\t"),
                "var/lib/kubelet/pki/first.pem": key.read(),
                "var/lib/kubelet/config.yaml": json.dumps(
                    settings.kubelet("", stock | {"cgroupDriver": "systemd"})
                ),
            }
        for name, text in (FILES | made).items():
            self._write(f"guest/{name}", text)
        (own / "root").chmod(0o700)
        (own / current[1:]).symlink_to("/var/lib/kubelet/pki/first.pem")
        (own / "usr/bin").mkdir()
        shutil.copy(programs.find_program("kubelet"), own / "usr/bin")
        (wants := own / "etc/systemd/system/multi-user.target.wants").mkdir(parents=True)
        for unit in ("kubelet", "systemd-networkd"):
            (wants / f"{unit}.service").symlink_to(f"/{UNITS}/{unit}.service")
        (wants.parent / "serial-getty@ttyS0.service").symlink_to("/dev/null")
        merged.mkdir()
        self.run(["mount", "-n", "-t", "overlay", "-o", f"lowerdir={own}:{SYSTEM}", "overlay", merged])
        self.run(["mke2fs", "-q", "-t", "ext4", "-d", merged, self.dir / "disk.img", "12G"], timeout=SECONDS)
        self.run(["umount", "-n", merged])

    def _power_on(self):
        # The API server dials the kubelet's address. QEMU shows a caller from loopback as HOST.
        self.run(["ip", "route", "add", "local", GUEST, "dev", "lo", "src", "127.0.0.1"])
        (kernel,), (initrd,) = SYSTEM.glob("boot/vmlinuz-*"), SYSTEM.glob("boot/initrd.img-*")
        options = f"""-accel tcg,thread=multi -cpu Westmere -smp 2 -m 4G -display none -serial stdio
            -kernel {kernel} -initrd {initrd} -append 'root=/dev/vda rw console=ttyS0 quiet mitigations=off'
            -drive file={self.dir}/disk.img,format=raw,if=virtio,cache=unsafe -device virtio-rng-pci
            -nic user,model=virtio-net-pci,hostfwd=tcp:{GUEST}:22-:22,hostfwd=tcp:{GUEST}:10250-:10250"""
        self.spawn("machine", ["qemu-system-x86_64", *shlex.split(options)])

    def _wait_for_boot(self, old_boot=""):
        def is_up():
            assert self.processes["machine"].poll() is None, self.processes["machine"].log()
            found = self._ssh(["cat /proc/sys/kernel/random/boot_id"], check=False)
            return found.returncode == 0 and found.stdout.strip() != old_boot

        wait_for(is_up, "the machine to boot", SECONDS)

    def reboot(self):
        boot = self.sh("cat /proc/sys/kernel/random/boot_id")
        self._ssh(["systemctl reboot"], check=False)
        wait_for(lambda: self._ssh(["true"], check=False).returncode, "the machine to go down", SECONDS)
        self._wait_for_boot(boot)

    def _ssh(self, words, program="ssh", **options):
        own = {
            "IdentityFile": self.dir / "key",
            "StrictHostKeyChecking": "no",
            "UserKnownHostsFile": os.devnull,
            "LogLevel": "error",
            "ConnectTimeout": 20,
            "ServerAliveInterval": 20,
            "ControlMaster": "auto",
            "ControlPath": self.dir / "ssh",
            "ControlPersist": SECONDS,
        }
        host = [f"root@{GUEST}"] if program == "ssh" else []
        command = [
            program,
            "-F",
            os.devnull,
            *(f"-o{key}={value}" for key, value in own.items()),
            *host,
            *words,
        ]
        return self.run(command, timeout=SECONDS, **options)

    def sh(self, script, **options):
        """Its output, from the guest."""
        return self._ssh([script], **options).stdout.strip()

    def put(self, path, guest_path):
        self._ssh(["-q", path, f"root@{GUEST}:{guest_path}"], program="scp")

    def pids(self):
        """Of the units that a needless restart would change."""
        return self.sh("systemctl show --value -p MainPID criproxy kubelet containerd").split()

    def kubelet_command(self):
        return self.sh("cat /proc/$(systemctl show --value -p MainPID kubelet)/cmdline").split("\0")[:-1]

    def files(self):
        """Each path under the folders that an installation touches, with its content's checksum."""
        folders = "/etc /opt /usr/local /usr/lib/systemd/system /var/lib/criproxy /run/criproxy*"
        listing = f"find {folders} -printf '%p %y %m %l\\n' ; find {folders} -type f -exec cksum {{}} +"
        return set(self.sh(f"({listing}) 2>/dev/null", check=False).splitlines())

    def marks(self):
        """The Node's label for our version, and our condition."""
        node = self.api.get(f"/api/v1/nodes/{NODE_NAME}")
        conditions = (each for each in node["status"]["conditions"] if each["type"] == "criproxy/Serving")
        return node["metadata"]["labels"].get("criproxy/version"), next(conditions, {})

    def log_tails(self):
        journal = "journalctl --no-pager -n 80 -o short-monotonic -u 'criproxy*'"
        return super().log_tails() | {"journal": self.sh(journal, check=False)}
