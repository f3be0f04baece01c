"""The daemon's CPU time while 500 pulls stand still: with no watcher, one and 30. Needs no root."""

import threading
import time
from contextlib import closing

from benchmarks.process import cpu_seconds
from benchmarks.scale import new_rig
from tests.waiting import wait_for

PULLS, SECONDS = 500, 10


def main() -> None:
    with new_rig() as rig:
        rig.runtime.set_link_rate(0)
        calls = [rig.kubelet.start_pull(f"registry.example/image-{number}:1") for number in range(PULLS)]
        wait_for(lambda: rig.daemon.client.status().calls_in_flight == PULLS)
        time.sleep(2 * SECONDS)  # silent pulls are sampled less often after a while

        def watch(until: float) -> None:
            with closing(rig.daemon.client.pulls.watch()) as frames:
                next(frame for frame in frames if time.monotonic() > until)

        for count in (0, 1, 30):
            cpu, began = cpu_seconds(rig.daemon.pid), time.monotonic()
            threads = [threading.Thread(target=watch, args=[began + SECONDS]) for _ in range(count)]
            for thread in threads:
                thread.start()
            time.sleep(SECONDS)
            share = (cpu_seconds(rig.daemon.pid) - cpu) / (time.monotonic() - began)
            print(f"{count:2} watchers: {share:.0%} of a core", flush=True)
            for thread in threads:
                thread.join()
        rig.runtime.set_link_rate(float("inf"))
        assert all(call.result().image_ref for call in calls)


if __name__ == "__main__":
    main()
