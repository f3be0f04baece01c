"""`reconcile` beside a 100 ms poll: how often each wakes when idle, and how soon each sees an exit."""

import asyncio
import random
import statistics
import time

from benchmarks.events_rig import proxied
from criproxy.client import reconcile

POLL_SECONDS = 0.1
#: The helper's timer needs 4.7 s to grow to a second.
RAMP_SECONDS = 6
EXITS = 30


def run(seconds: float) -> None:
    for mode, source in (("broadcast", "the runtime's events"), ("none", "synthetic events")):
        print(source)
        asyncio.run(_measure(mode, seconds))


async def _measure(mode: str, seconds: float) -> None:
    wakes: dict[str, list[float]] = {"poll": [], "reconcile": []}

    async def step(_: object) -> None:
        wakes["reconcile"].append(time.monotonic())

    async def poll() -> None:
        while True:
            wakes["poll"].append(time.monotonic())
            await asyncio.sleep(POLL_SECONDS)

    with proxied(events=mode) as (runtime, daemon, direct):
        pods = [direct.run_pod(f"pod-{number}", containers=["app", "sidecar"]) for number in range(EXITS)]
        loops = [asyncio.create_task(each) for each in (poll(), reconcile(step, daemon.admin_socket))]
        await asyncio.sleep(RAMP_SECONDS)
        for times in wakes.values():
            times.clear()
        await asyncio.sleep(seconds)
        idle = {name: len(times) / seconds for name, times in wakes.items()}

        exits, dice = [], random.Random(1)
        for pod in pods:
            await asyncio.sleep(dice.uniform(0.4, 0.6))
            exits.append(time.monotonic())
            runtime.exit_container(pod.container_id)
        await asyncio.sleep(1.5)
        for loop in loops:
            loop.cancel()
        await asyncio.wait(loops)

    for name, times in wakes.items():
        reactions_ms = [1000 * (min(each for each in times if each > at) - at) for at in exits]
        print(
            f"  {name:9}  idle: {idle[name]:.1f} wakes/s; "
            f"reaction: median {statistics.median(reactions_ms):.1f} ms, max {max(reactions_ms):.1f} ms"
        )
    print(f"  the poll wakes {idle['poll'] / idle['reconcile']:.1f} times as often", flush=True)
