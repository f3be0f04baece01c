import sys
from pathlib import Path

import click

from tests.real.harness import CONTAINERD_VERSIONS, DEFAULT_CONTAINERD, Node, why_unavailable
from tests.soak.run import Soak


@click.command(context_settings={"show_default": True})
@click.option(
    "--minutes", type=click.FloatRange(1, 60), default=20, help="Of chaos. Each takes 100 MiB of memory."
)
@click.option("--seed", default=1, help="Fixes every choice. How they interleave is up to the machine.")
@click.option("--containerd", type=click.Choice(CONTAINERD_VERSIONS), default=DEFAULT_CONTAINERD)
@click.option("--evented", is_flag=True, help="Run the kubelet with EventedPLEG during the long stretch.")
@click.option("--logs", type=click.Path(file_okay=False, path_type=Path), help="Keep the node's logs here.")
def main(minutes, seed, containerd, evented, logs):
    """Churn pods on a real node while everything around them fails. Exits with 1 unless all is well after."""
    if reason := why_unavailable(containerd):
        raise click.ClickException(reason)
    with Node(containerd) as node:
        soak = Soak(node, seed, evented)
        try:
            report = soak.run(minutes * 60)
        finally:
            if logs:
                soak.keep_logs(logs)
    click.echo(report)
    sys.exit(1 if report.problems else 0)


main()
