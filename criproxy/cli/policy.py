"""`criproxy policy`: work on policy files without a daemon."""

import json

import click

from criproxy import features
from criproxy.cli.lazy import LazyGroup
from criproxy.core.errors import UserError
from criproxy.core.text import counted, safe
from criproxy.policy.manifests import read_deployed
from criproxy.policy.schema import json_schema


@click.group(cls=LazyGroup, commands=features.commands("policy"))
def policy() -> None:
    """Check, test and describe policy files, without a daemon."""


@policy.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=click.Path(readable=False))
@click.option("--strict", is_flag=True, help="Fail on warnings too.")
def check(paths: tuple[str, ...], strict: bool) -> None:
    """Load policies as the daemon would, and list them or their problems.

    A PATH is a file, a folder, or - for standard input. Several are checked together, as one set.
    A file may also be a ConfigMap, a List, or all that `helm template` or kustomize prints.
    """
    deployed = list(map(read_deployed, paths))
    policies = features.loader().parse(source for each in deployed for source in each.policies)
    for document in policies:
        click.echo(f"{document.kind} {document.name} ({safe(policies.origin_of(document))})")
    count, warnings = len(policies.documents), [*policies.warnings, *policies.lacks()]
    warnings += [warning for each in deployed for warning in each.warnings]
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
