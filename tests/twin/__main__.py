import multiprocessing
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

import click

from tests.real.harness import CONTAINERD_VERSIONS, why_unavailable
from tests.twin.compare import THIS_CHECKOUT, compare
from tests.twin.generate import generate

FOLDER = click.Path(file_okay=False, resolve_path=True, path_type=Path)


@click.command()
@click.option("--seeds", type=(int, int), default=(0, 60), metavar="FROM TO", help="TO itself is left out.")
@click.option("--seed", "chosen", type=int, multiple=True, help="Play these in place of a range.")
@click.option("--jobs", type=click.IntRange(1), default=1, help="Seeds at once. Each has two nodes.")
@click.option("--criproxy", "checkout", type=FOLDER, default=THIS_CHECKOUT, help="Run this checkout's proxy.")
@click.option("--direct", is_flag=True, help="Give neither node a proxy, to check the scenes themselves.")
@click.option("--show", is_flag=True, help="Print the scenes, and play none.")
@click.option("--verbose", is_flag=True, help="Print every scene, and the differences that are allowed.")
@click.option("--logs", type=FOLDER, help="Keep the nodes' logs here.")
def main(seeds, chosen, jobs, checkout, direct, show, verbose, logs):
    """Play seeded scenes on a real node with criproxy and on one without. Exits with 1 if they differ."""
    if not (seeds := chosen or range(*seeds)):
        raise click.UsageError("--seeds is empty: its second number is the first seed that isn't played")
    if not (checkout / "criproxy" / "__main__.py").exists():
        raise click.UsageError(f"{checkout} is no checkout of criproxy")
    if show:
        click.echo("\n".join(f"seed {seed}:\n{generate(seed)}" for seed in seeds))
        return
    for containerd in CONTAINERD_VERSIONS:
        if reason := why_unavailable(containerd):
            raise click.ClickException(reason)
    differing, broken = [], []
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"))
    try:
        plays = {pool.submit(compare, seed, None if direct else checkout, logs): seed for seed in seeds}
        for each in as_completed(plays):
            if error := each.exception():
                broken.append(plays[each])
                click.echo(f"seed {plays[each]}: NOT PLAYED\n{''.join(traceback.format_exception(error))}")
            else:
                differing += [plays[each]] if each.result().faults else []
                click.echo(each.result().text(verbose))
    finally:
        pool.shutdown(cancel_futures=True)
    click.echo(
        f"{len(seeds)} seeds. Differing: {sorted(differing) or 'none'}. Not played: {broken or 'none'}."
    )
    sys.exit(1 if differing or broken else 0)


if __name__ == "__main__":
    main()
