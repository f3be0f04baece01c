"""Many subscribers and one that never reads. Delay is from the runtime's stamp to a subscriber's read."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.events_rig import proxied
from benchmarks.process import cpu_seconds, resident_mib

#: Brings an event to about the 2 kB of a pod that a kubelet made.
PADDING = {"padding": "x" * 1400}
STRAGGLER_SECONDS = 10
MEMORY_SAMPLES = 6


def run(seconds: float) -> None:
    for kind in ("lean", "grpcio"):
        for subscribers, per_second in ((100, 100), (5, 2000)):
            _measure(kind, subscribers, per_second, seconds)


def _measure(kind: str, subscribers: int, per_second: int, seconds: float) -> None:
    count = int(per_second * seconds)
    with proxied() as (runtime, daemon, direct), ThreadPoolExecutor(1) as emitter:
        pod = direct.run_pod("web", annotations=PADDING)
        with direct.events() as backlog:
            size = backlog.take(4)[-1].ByteSize()
        job = json.dumps([str(daemon.listen), kind, subscribers, count, seconds + STRAGGLER_SECONDS])
        command = [sys.executable, "-m", "benchmarks.events_readers", job]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as readers:
            assert readers.stdout.readline() == "live\n"
            pids = {"daemon": daemon.pid, "subscribers": readers.pid, "runtime": os.getpid()}
            began, cpu = time.monotonic(), {name: cpu_seconds(pid) for name, pid in pids.items()}
            memory = [resident_mib(daemon.pid)]
            emitting = emitter.submit(runtime.emit_events, pod.container_id, count, per_second=per_second)
            for _ in range(MEMORY_SAMPLES):
                time.sleep(seconds / MEMORY_SAMPLES)
                memory.append(resident_mib(daemon.pid))
            emitting.result()
            elapsed = time.monotonic() - began
            shares = [f"{name} {(cpu_seconds(pid) - cpu[name]) / elapsed:.0%}" for name, pid in pids.items()]
            received, disordered, (p50, p99, worst) = json.loads(readers.stdout.readline())
        dropped = daemon.logs("events.subscriber_dropped")

    frozen = f"ended {dropped[0]['events_behind']} events behind" if dropped else "still within its bound"
    print(
        f"{subscribers} {kind} subscribers, {count / elapsed:.0f} events/s of {size} B, for {elapsed:.0f} s"
    )
    print(f"  lost {subscribers * count - received} of {subscribers * count}, out of order {disordered}")
    print(f"  delay: p50 {p50:.1f} ms, p99 {p99:.1f} ms, max {worst:.1f} ms")
    print(f"  share of a core: {', '.join(shares)}")
    print(f"  the daemon's RSS in MiB: {' '.join(f'{mib:.0f}' for mib in memory)}")
    print(f"  the frozen subscriber: {frozen}", flush=True)
