"""`criproxy policy`: work on policy files without a daemon."""

import json
from pathlib import Path

import click

from criproxy import features
from criproxy.cli.lazy import LazyGroup
from criproxy.core.errors import UserError
from criproxy.core.text import counted, safe
from criproxy.policy.files import Source, read_sources
from criproxy.policy.schema import json_schema
from criproxy.policy.tree import MAX_FILE_BYTES


@click.group(cls=LazyGroup, commands=features.commands("policy"))
def policy() -> None:
    """Check, test and describe policy files, without a daemon."""


@policy.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=click.Path(readable=False))
@click.option("--strict", is_flag=True, help="Fail on warnings too.")
def check(paths: tuple[str, ...], strict: bool) -> None:
    """Load policies as the daemon would, and list them or their problems.

    A PATH is a file, a folder, or - for standard input. Several are checked together, as one set.
    """
    policies = features.loader().parse(source for path in paths for source in _sources(path))
    for document in policies:
        click.echo(f"{document.kind} {document.name} ({safe(policies.origin_of(document))})")
    count, warnings = len(policies.documents), list(policies.warnings)
    if not count:
        hint = "a folder's .yaml, .yml and .json files are read, and its subfolders are not"
        warnings.append(f"no policies found in {safe(', '.join(paths))}; {hint}")
    for warning in warnings:
        click.echo(f"Warning: {warning}", err=True)
    for kind, flag in features.switches().items():
        if policies.counts[kind]:
            click.echo(f"Note: a daemon skips {kind}s unless it runs with {flag}", err=True)
    if strict and warnings:
        raise UserError("there are warnings, and --strict allows none")
    click.echo(f"OK: {counted(count, 'policy')}, digest {policies.digest}")


@policy.command()
def schema() -> None:
    """Print the JSON Schema of policy files."""
    click.echo(json.dumps(json_schema(features.loader().kinds), indent=2))


def _sources(path: str) -> tuple[Source, ...]:
    # The daemon refuses pipes, which could stall it. Here, `<(helm template ...)` is welcome.
    if path == "-" or Path(path).is_fifo():
        with click.open_file(path, "rb") as stream:
            return (Source("standard input" if path == "-" else path, stream.read(MAX_FILE_BYTES + 1)),)
    return read_sources(path)
