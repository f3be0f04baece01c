"""`criproxy simulate`."""

import math
import signal
from typing import get_args

import click

from criproxy.testing.simulator import SimulatedRuntime
from criproxy.testing.simulator.events import EventMode

_ENDING_SIGNALS = {signal.SIGINT, signal.SIGTERM}


@click.command()
@click.option(
    "--listen",
    default="runtime.sock",
    show_default=True,
    metavar="ENDPOINT",
    help="The socket to serve the CRI on.",
)
@click.option(
    "--events",
    type=click.Choice(get_args(EventMode)),
    default="broadcast",
    show_default=True,
    help="Container events as in containerd 2 (broadcast), 1.7 (steal) or 1.6 (none), or in CRI-O (ends).",
)
@click.option(
    "--containerd-api/--no-containerd-api",
    default=True,
    show_default=True,
    help="Also serve containerd's leases, content and task events.",
)
@click.option("--crio", is_flag=True, help="Behave as CRI-O does, in place of containerd.")
@click.option(
    "--link-rate",
    type=click.FloatRange(min=0),
    default=math.inf,
    metavar="MIB_PER_SECOND",
    help="The rate that pulls share; 0 freezes them. Every image is 1 MiB.  [default: no limit]",
)
def simulate(listen: str, events: EventMode, containerd_api: bool, crio: bool, link_rate: float) -> None:
    """Serve a simulated runtime until interrupted. It keeps pods and images in memory, and runs nothing."""
    runtime = SimulatedRuntime(listen, events=events, containerd_api=containerd_api, crio=crio)
    runtime.set_link_rate(link_rate * 2**20)
    # Blocked before any thread starts, so that only `sigwait` receives them.
    signal.pthread_sigmask(signal.SIG_BLOCK, _ENDING_SIGNALS)
    with runtime:
        click.echo(f"Simulating a container runtime at {runtime.endpoint}")
        signal.sigwait(_ENDING_SIGNALS)
