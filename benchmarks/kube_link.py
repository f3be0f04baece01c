"""What the API-server link adds to the daemon, with 110 pods on a real API server.

Two daemons run side by side, one with the link and one without. No kubelet runs and neither gets a call,
so the difference is the link's alone. Each pod has 4 kB of annotations and 40 environment variables.
The link trims the heap after its list, which also returns what start-up left, so memory is a net figure.
"""

import time

from benchmarks.process import cpu_seconds, resident_mib
from tests.node.harness import Node
from tests.waiting import wait_for

PODS = 110
IDLE_SECONDS = 20
CHANGES = 550


def main() -> None:
    with Node() as node:
        node.start_control_plane()
        container = {"env": [{"name": f"V{number}", "value": "x" * 40} for number in range(40)]}
        for number in range(PODS):
            node.create_pod(f"pod-{number}", containers=[container], annotations={"manifest": "x" * 4000})
        plain, linked = node.start_proxy(), node.start_proxy(kube=True)

        def wait_for_pods(count: int) -> None:
            wait_for(
                lambda: plain.client.status() and linked.client.status().features["kube"]["pods"] == count
            )

        def added_cpu_seconds() -> float:
            return cpu_seconds(linked.pid) - cpu_seconds(plain.pid)

        wait_for_pods(PODS)
        before = added_cpu_seconds()
        time.sleep(IDLE_SECONDS)
        idle = (added_cpu_seconds() - before) / IDLE_SECONDS

        before = added_cpu_seconds()
        for number in range(CHANGES):
            change = {"metadata": {"labels": {"change": str(number)}}}
            node.api.patch(f"/api/v1/namespaces/default/pods/pod-{number % PODS}", change)
        node.create_pod("last")
        wait_for_pods(PODS + 1)
        per_change = (added_cpu_seconds() - before) / CHANGES

        without, with_link = resident_mib(plain.pid), resident_mib(linked.pid)
        print(
            f"memory: {without:.1f} MiB without the link, {with_link:.1f} with ({with_link / without:.2f}x)"
        )
        print(f"CPU added while idle: {idle:.2%} of a core")
        print(f"CPU added by a change to a pod: {per_change * 1000:.2f} ms")


if __name__ == "__main__":
    main()
