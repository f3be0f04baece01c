"""The daemon's memory as pods come and go, until its bounded histories are full. Needs no root.

Each pod has an image of its own and is resized once, and a subscriber takes our own events.
"""

import argparse
import threading

from benchmarks.process import resident_mib
from benchmarks.scale import new_rig


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pods", type=int, default=8000)
    options = parser.parse_args()
    with new_rig() as rig, rig.kubelet.events() as events:
        threading.Thread(target=lambda: sum(1 for _ in events), daemon=True).start()
        for number in range(options.pods + 1):
            if number % 1000 == 0:
                print(f"{number:6} pods {resident_mib(rig.daemon.pid):6.1f} MiB", flush=True)
            image = f"registry.example/image-{number}:1"
            pod = rig.kubelet.run_pod(f"pod-{number}", image=image, resources={"memory_limit": 2**28})
            rig.kubelet.resize(pod.container_id, memory_limit=2**29)
            rig.kubelet.remove_pod(pod)


if __name__ == "__main__":
    main()
