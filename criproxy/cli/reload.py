"""`criproxy reload`."""

import click

from criproxy.admin.output import daemon_options, print_data, print_table
from criproxy.client import Client
from criproxy.core.text import inert


@click.command()
@daemon_options
def reload(admin_socket: str, output: str) -> None:
    """Make the daemon read its policies now, and list those in force. A bad file changes nothing."""
    with Client(admin_socket) as client:
        policies = client.reload()
    if output != "table":
        print_data(policies, output)
        return
    rows = [(item.kind, item.name, item.source) for item in policies.in_force]
    print_table(["kind", "name", "source"], rows, "No policies; the defaults hold.")
    for warning in policies.warnings:
        click.secho(f"Warning: {inert(warning)}", fg="yellow", err=True)
