"""`criproxy explain`."""

import math
import sys
from datetime import UTC

import click

from criproxy.admin.connection import Connection
from criproxy.admin.output import daemon_options, pod_name, print_data, print_table
from criproxy.admin.v1.starts_pb2 import Start, StartSegment
from criproxy.core.text import format_seconds, inert
from criproxy.features.starts.client import Starts
from criproxy.features.starts.record import UNTIL

BAR_WIDTH = 30


@click.command()
@click.argument("pod", required=False, metavar="[[NAMESPACE/]POD]")
@click.option("-n", "--namespace", default="", help="Only pods in this namespace.")
@click.option(
    "--limit", type=click.IntRange(1, 200), default=20, show_default=True, help="How many starts to list."
)
@daemon_options
def explain(pod: str | None, namespace: str, limit: int, admin_socket: str, output: str) -> None:
    """Show where the time of a pod's latest start went. With no pod, list the node's slowest starts."""
    with Connection(admin_socket) as connection:
        starts = Starts(connection)
        found = (
            starts.slowest(namespace=namespace, limit=limit)
            if pod is None
            else starts.explain(pod.strip(), namespace=namespace)
        )
    if output != "table":
        print_data(found, output)
    elif isinstance(found, Start):
        _draw(found)
    else:
        header = ["pod", "began", "took", "until", "largest cause"]
        print_table(header, map(_row, found), "No start has been seen.")


def _row(start: Start) -> list[str]:
    took = format_seconds(start.total_seconds)
    return [pod_name(start.namespace, start.pod), _began(start), took, start.until, start.summary]


def _began(start: Start) -> str:
    return start.began_at.ToDatetime(UTC).astimezone().strftime("%Y-%m-%d %H:%M:%S")


def _draw(start: Start) -> None:
    pod, took = inert(pod_name(start.namespace, start.pod)), format_seconds(start.total_seconds)
    until = UNTIL.get(start.until, "now, and is still starting")
    click.echo(f"{pod} took {took} from its {start.since} at {_began(start)} to {until}.")
    if start.since == "sandbox" and start.until != "ready":
        click.echo("The API server didn't show its binding or readiness, so the time of those is unknown.")
    rows: dict[tuple[str, str], list[StartSegment]] = {}
    for segment in start.timeline:
        rows.setdefault((segment.name, segment.detail), []).append(segment)
    click.echo()
    print_table(
        ["phase", "took", "timeline", "detail"],
        [
            [
                name,
                format_seconds(sum(each.seconds for each in parts)),
                _bar(parts, start.total_seconds),
                detail,
            ]
            for (name, detail), parts in rows.items()
        ],
    )
    click.echo("\n" + inert(start.summary))


def _bar(segments: list[StartSegment], total_seconds: float) -> str:
    """A cell is solid if the segments fill half of it, and thin if they only touch it."""
    shares = [0.0] * BAR_WIDTH
    for each in segments:
        left = each.offset_seconds / total_seconds * BAR_WIDTH
        right = left + each.seconds / total_seconds * BAR_WIDTH
        for cell in range(int(left), min(math.ceil(right), BAR_WIDTH)):
            shares[cell] += min(right, cell + 1) - max(left, cell)
    empty, thin, solid = "·│█" if (sys.stdout.encoding or "").lower() == "utf-8" else ".|#"
    if max(shares) >= 0.5:
        thin = empty
    return "".join(solid if share >= 0.5 else thin if share > 0 else empty for share in shares)
