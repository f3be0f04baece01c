"""`criproxy policy`: work on policy files without a daemon."""

import json
from pathlib import Path

import click

from criproxy import features
from criproxy.cli.lazy import LazyGroup
from criproxy.core.text import safe
from criproxy.policy.files import Source, read_sources
from criproxy.policy.schema import json_schema
from criproxy.policy.tree import MAX_FILE_BYTES


@click.group(cls=LazyGroup, commands=features.commands("policy"))
def policy() -> None:
    """Check, test and describe policy files, without a daemon."""


@policy.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=click.Path(readable=False))
def check(paths: tuple[str, ...]) -> None:
    """Load policies as the daemon would, and list them or their problems.

    A PATH is a file, a folder, or - for standard input. Several are checked together, as one set.
    """
    policies = features.loader().parse(source for path in paths for source in _sources(path))
    for document in policies:
        click.echo(f"{document.kind} {document.name} ({safe(policies.origin_of(document))})")
    count = sum(policies.counts.values())
    if not count:
        hint = "a folder's .yaml, .yml and .json files are read, and its subfolders are not"
        click.echo(f"Warning: no policies found in {safe(', '.join(paths))}; {hint}", err=True)
    for name in features.FEATURES:
        entry = features.entry(name)
        for kind in (features.part(name, path) for path in entry.kinds):
            if entry.switch and policies.of(kind):
                flag = "--" + entry.switch.replace("_", "-")
                click.echo(f"Note: a daemon skips {kind.__name__}s unless it runs with {flag}", err=True)
    click.echo(f"OK: {count} {'policy' if count == 1 else 'policies'}, digest {policies.digest}")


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
