"""`criproxy fault`."""

import re
from collections.abc import Sequence
from typing import BinaryIO

import click

from criproxy.admin.connection import Connection
from criproxy.admin.output import daemon_options, print_data, print_table
from criproxy.admin.v1.faults_pb2 import Fault
from criproxy.core.errors import UserError
from criproxy.core.text import format_seconds, safe
from criproxy.features.faults.client import Faults

#: As for a policy file.
MAX_FILE_BYTES = 2**20


@click.group()
def fault() -> None:
    """Arm, await and release faults. The daemon must run with --enable-faults."""


@fault.command()
@click.option(
    "-f", "--filename", "file", type=click.File("rb"), required=True, help="YAML or JSON; - is stdin."
)
@daemon_options
def apply(file: BinaryIO, admin_socket: str, output: str) -> None:
    """Arm the Faults in a file. One that was applied before starts afresh."""
    name, data = safe(str(getattr(file, "name", "<stdin>"))), file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise UserError(f"{name} is larger than 1 MiB; split it")
    try:
        text = data.decode()
    except UnicodeDecodeError as error:
        raise UserError(f"{name} isn't UTF-8, at byte {error.start}; save it as UTF-8") from None
    with Connection(admin_socket) as connection:
        _report(Faults(connection).apply(text, filename=name), "armed", output)


@fault.command("list")
@daemon_options
def list_faults(admin_socket: str, output: str) -> None:
    """List the faults and their counts."""
    with Connection(admin_socket) as connection:
        faults = Faults(connection).list()
    if output != "table":
        print_data(faults, output)
        return
    rows = [
        (
            item.name,
            item.state,
            ",".join(item.methods),
            item.effect,
            item.matched,
            f"{item.hits}/{item.times}" if item.times else item.hits,
            item.held,
            format_seconds(item.expires_in_seconds) if item.HasField("expires_in_seconds") else "",
            item.source,
        )
        for item in faults
    ]
    header = ["name", "state", "methods", "effect", "matched", "hits", "held", "expires", "source"]
    print_table(header, rows, "No faults.")


def _seconds(context: click.Context, option: click.Parameter, text: str) -> float:
    if plain := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)s?", text):
        return float(plain[1])
    from criproxy.policy.units import parse_duration  # slow to import

    try:
        return parse_duration(text)
    except UserError as error:
        raise click.BadParameter(str(error)) from None


@fault.command()
@click.argument("name")
@click.option(
    "--hits", type=click.IntRange(0, 2**53), default=1, show_default=True, help="In all, since it was armed."
)
@click.option(
    "--timeout",
    "timeout_seconds",
    default="30s",
    show_default=True,
    callback=_seconds,
    metavar="DURATION",
    help="Such as 90s or 2m. A bare number is seconds.",
)
@daemon_options
def wait(name: str, hits: int, timeout_seconds: float, admin_socket: str, output: str) -> None:
    """Wait until a fault has hit. Fails after the timeout, or as soon as it never will."""
    with Connection(admin_socket) as connection:
        found = Faults(connection).wait(name, hits, timeout_seconds=timeout_seconds)
    if output != "table":
        print_data(found, output)
    else:
        click.echo(f"{found.name} has {_count(found.hits, 'hit')}")


@fault.command()
@click.argument("name")
@click.option("--count", type=click.IntRange(1, 2**31), help="Only the oldest this many.  [default: all]")
@click.option(
    "--code",
    "--error",
    "code",
    help="Fail them with this gRPC code, such as NotFound. OK spares them the fault's own error.",
)
@click.option("--message", help="Fail them with this text.")
@daemon_options
def release(
    name: str, count: int | None, code: str | None, message: str | None, admin_socket: str, output: str
) -> None:
    """Let go of the calls that a fault holds now, or cut its delays short if it has no hold.

    It stays armed for later calls, until it is spent or deleted.
    """
    with Connection(admin_socket) as connection:
        released = Faults(connection).release(name, count, code=code, message=message)
    if output != "table":
        print_data({"released": released}, output)
    else:
        click.echo(f"{name} released {_count(released, 'call')}")


@fault.command()
@click.argument("name")
@daemon_options
def delete(name: str, admin_socket: str, output: str) -> None:
    """Delete a fault. What it delays or holds goes on untouched."""
    with Connection(admin_socket) as connection:
        found = Faults(connection).delete(name)
    if output != "table":
        print_data(found, output)
    else:
        _report([found], "deleted", output)


@fault.command()
@daemon_options
def reset(admin_socket: str, output: str) -> None:
    """Delete every fault, those from policy files too."""
    with Connection(admin_socket) as connection:
        _report(Faults(connection).reset(), "deleted", output)


def _report(faults: Sequence[Fault], verb: str, output: str) -> None:
    if output != "table":
        print_data(faults, output)
        return
    for item in faults:
        click.echo(f"{item.name} {verb}")
    if not faults:
        click.echo("No faults.", err=True)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
