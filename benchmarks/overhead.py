"""Time per call on real containerd: direct, through HAProxy and through criproxy.

h2load makes one call at a time. The three take turns in every order, and a ratio is the median of the
rounds' ratios. h2load counts a gRPC error as a success, so the bytes that it received are checked.
"""

import argparse
import re
import subprocess
import sys
from itertools import cycle, islice, permutations
from pathlib import Path
from statistics import median

import grpc

from benchmarks.features_on import POLICIES
from criproxy.core.endpoints import is_live
from criproxy.cri.methods import METHODS
from criproxy.cri.v1 import cri_pb2 as cri
from criproxy.testing import FakeKubelet
from tests.real.harness import DEFAULT_CONTAINERD, Node
from tests.real.harness.pods import BUSYBOX
from tests.real.harness.programs import find_program
from tests.waiting import wait_for

GRPC_FRAME_BYTES = 5
CALLS = {"Version": 300, "ListContainers": 60}
MICROSECONDS = {"us": 1, "ms": 1e3, "s": 1e6}
KUBELET_ANNOTATIONS = {
    "io.kubernetes.container.hash": "5b1c9e07",
    "io.kubernetes.container.restartCount": "0",
    "io.kubernetes.container.terminationMessagePath": "/dev/termination-log",
    "io.kubernetes.container.terminationMessagePolicy": "File",
    "io.kubernetes.pod.terminationGracePeriod": "30",
}

HAPROXY = """
defaults
  mode http
  timeout connect 5s
  timeout client 1m
  timeout server 1m
listen cri
  bind {listen} proto h2
  server runtime {runtime} proto h2
"""


def start_relays(node: Node) -> dict[str, Path]:
    haproxy, config = node.dir / "haproxy.sock", node.dir / "haproxy.cfg"
    config.write_text(HAPROXY.format(listen=haproxy, runtime=node.runtime_socket))
    node.spawn("haproxy", [find_program("haproxy"), "-db", "-f", config])
    proxy = node.start_proxy(policies=POLICIES)
    wait_for(lambda: is_live(haproxy))
    return {"direct": node.runtime_socket, "HAProxy": haproxy, "criproxy": proxy.listen}


def create_containers(node: Node, count: int) -> None:
    """With the labels and annotations that the kubelet gives each container, which are most of a list."""
    with FakeKubelet(node.runtime_endpoint) as kubelet:
        image = cri.ImageSpec(image=kubelet.pull(BUSYBOX), user_specified_image=BUSYBOX)
        for number in range(count):
            if number % 50 == 0:
                pod = kubelet.run_sandbox(f"pod-{number}")
            name = f"container-{number}"
            config = cri.ContainerConfig(
                metadata=cri.ContainerMetadata(name=name),
                image=image,
                labels={**pod.config.labels, "io.kubernetes.container.name": name},
                annotations=KUBELET_ANNOTATIONS,
            )
            request = cri.CreateContainerRequest(
                pod_sandbox_id=pod.sandbox_id, config=config, sandbox_config=pod.config
            )
            kubelet.call("CreateContainer", request)


def reply_size(socket: Path, method: str) -> int:
    with grpc.insecure_channel(f"unix:{socket}") as channel:
        return len(channel.unary_unary(METHODS[method].path)(b""))


def time_per_call(socket: Path, method: str, calls: int, reply_bytes: int, body: Path) -> float:
    """In microseconds."""
    command = [find_program("h2load"), "-B", f"unix:{socket}", f"-n{calls}", "-c1", "-m1", "-d", body]
    command += ["-H", "content-type: application/grpc", "-H", "te: trailers"]
    output = subprocess.check_output([*command, f"http://localhost{METHODS[method].path}"], text=True)
    received = int(re.search(r"\((\d+)\) data", output)[1])
    if received != calls * (GRPC_FRAME_BYTES + reply_bytes):
        sys.exit(f"{socket} didn't answer every {method} in full:\n{output}")
    amount, unit = re.search(r"finished in ([\d.]+)(\w+)", output).groups()
    return float(amount) * MICROSECONDS[unit] / calls


def report(title: str, times: dict[str, list[float]]) -> None:
    def ratio(name: str, base: str) -> float:
        return median(a / b for a, b in zip(times[name], times[base], strict=True))

    print(f"\n{title}\n{'':12}{'µs a call':>10}{'/ direct':>10}{'/ HAProxy':>11}")
    for name, values in times.items():
        print(f"{name:12}{median(values):10.0f}{ratio(name, 'direct'):10.2f}{ratio(name, 'HAProxy'):11.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--containerd", default=DEFAULT_CONTAINERD)
    parser.add_argument("--containers", type=int, default=250)
    parser.add_argument("--rounds", type=int, default=48)
    options = parser.parse_args()
    with Node(options.containerd) as node:
        create_containers(node, options.containers)
        sockets = start_relays(node)
        body = node.dir / "empty-request"
        body.write_bytes(bytes(GRPC_FRAME_BYTES))
        for method, calls in CALLS.items():
            size = reply_size(node.runtime_socket, method)
            times: dict[str, list[float]] = {name: [] for name in sockets}
            for order in islice(cycle(permutations(sockets)), options.rounds + 1):
                for name in order:
                    times[name].append(time_per_call(sockets[name], method, calls, size, body))
            warm = {name: values[1:] for name, values in times.items()}
            report(f"{method}, {size:,} bytes, containerd {options.containerd}", warm)


if __name__ == "__main__":
    main()
