"""`criproxy demo`."""

import signal
import sys

import click

from criproxy.demo import runner
from criproxy.demo.screen import Screen
from criproxy.demo.stage import SceneError

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@click.command()
@click.argument("scenes", nargs=-1, type=click.Choice(list(runner.SCENES)))
def demo(scenes: tuple[str, ...]) -> None:
    """Show every feature, or the named ones, on a simulated runtime. It needs no root and ends by itself."""
    for number in _ENDING_SIGNALS:
        signal.signal(number, _unwind)
    try:
        runner.play(list(scenes or runner.SCENES), Screen())
    except SceneError as error:
        raise click.ClickException(str(error)) from error


def _unwind(number: int, frame: object) -> None:
    for each in _ENDING_SIGNALS:
        signal.signal(each, signal.SIG_IGN)  # a second Ctrl-C mustn't cut the clearing up short
    sys.exit(128 + number)
