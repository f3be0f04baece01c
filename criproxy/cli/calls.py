"""`criproxy calls`."""

import click

from criproxy.admin.output import clock_time, daemon_options, pod_name, print_data, print_table
from criproxy.client import Client
from criproxy.core.patterns import POD_HELP
from criproxy.core.text import format_seconds

TABLE_ROWS = 50


@click.command()
@click.option("-m", "--method", "methods", multiple=True, help="Only this method. May be repeated.")
@click.option("-n", "--namespace", default="", help="Only pods in this namespace.")
@click.option("--pod", "pods", multiple=True, metavar="POD", help=POD_HELP)
@click.option("--failed", is_flag=True, help="Only calls that ended with an error.")
@click.option("--fault", default="", help="Only calls that this fault hit.")
@click.option("--after", type=click.IntRange(0, 2**63), default=0, help="Only calls after this number.")
@click.option(
    "--limit",
    type=click.IntRange(0, 2**31),
    help=f"Only the newest this many; 0 is all.  [default: {TABLE_ROWS} in a table, else all]",
)
@daemon_options
def calls(
    methods: tuple[str, ...],
    namespace: str,
    pods: tuple[str, ...],
    failed: bool,
    fault: str,
    after: int,
    limit: int | None,
    admin_socket: str,
    output: str,
) -> None:
    """List recent calls in order of arrival."""
    if limit is None:
        limit = TABLE_ROWS if output == "table" else 0
    with Client(admin_socket) as client:
        found = client.calls(
            methods, namespace=namespace, pods=pods, after=after, limit=limit, failed=failed, fault=fault
        )
    if output != "table":
        print_data(found, output)
        return
    rows = [
        (
            call.sequence,
            clock_time(call.started_at),
            call.method,
            pod_name(call.namespace, call.pod),
            call.container or call.image,
            call.code or "in flight",
            format_seconds(call.duration_seconds),
            " ".join(f"{key}={value}" for key, value in sorted(call.notes.items())),
        )
        for call in found
    ]
    print_table(["seq", "time", "method", "pod", "for", "code", "took", "notes"], rows, "No calls.")
