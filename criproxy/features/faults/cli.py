"""`criproxy fault`."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import BinaryIO

import click

from criproxy.admin.connection import Connection
from criproxy.admin.output import admin_socket_option, daemon_options, print_data, print_table, timeout_option
from criproxy.admin.v1.faults_pb2 import Fault
from criproxy.core.errors import UserError
from criproxy.core.text import format_seconds, safe
from criproxy.features.faults.client import Faults, never_fired

#: As for a policy file.
MAX_FILE_BYTES = 2**20


@click.group()
def fault() -> None:
    """Arm, await and release faults. The daemon must run with --enable-faults."""


_file_option = click.option(
    "-f", "--filename", "file", type=click.File("rb"), required=True, help="YAML or JSON; - is stdin."
)


@fault.command()
@_file_option
@daemon_options
def apply(file: BinaryIO, admin_socket: str, output: str) -> None:
    """Arm the Faults in a file. One that was applied before starts afresh."""
    name, text = _read(file)
    with Connection(admin_socket) as connection:
        faults = Faults(connection).apply(text, filename=name)
    _warn(warning for item in faults for warning in item.warnings)
    _report(faults, "armed", output)


@fault.command(context_settings={"allow_interspersed_args": False})
@_file_option
@admin_socket_option
@click.argument("command", nargs=-1, required=True, metavar="-- COMMAND...")
def run(file: BinaryIO, admin_socket: str, command: tuple[str, ...]) -> None:
    """Arm the Faults in a file for as long as a command runs, and exit with its status.

    They end with this process too, even if it is killed.
    """
    name, text = _read(file)
    with Connection(admin_socket) as connection, Faults(connection).lease(text, filename=name) as faults:
        names = [item.name for item in faults]
        _warn(warning for item in faults for warning in item.warnings)
        status = _run(command, os.environ | {"CRIPROXY_ADMIN_SOCKET": str(connection.path)})
    _warn(never_fired(item) for item in faults if not item.hits)
    ended = {item.name for item in faults}
    _warn(f"fault {name} was gone before the command ended" for name in names if name not in ended)
    sys.exit(status)


def _run(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """The exit status, as a shell would give it."""
    child: subprocess.Popen[bytes] | None = None
    early: list[int] = []

    def pass_on(number: int, frame: object) -> None:
        if child is None:
            early.append(number)
        # A terminal sends these to the command too, which may take a second one for impatience.
        elif number not in (signal.SIGINT, signal.SIGQUIT) or not any(map(os.isatty, range(3))):
            child.send_signal(number)

    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM):
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup, which the command inherits
            signal.signal(number, pass_on)
    try:
        child = subprocess.Popen(command, env=environment, close_fds=False)
    except OSError as error:
        click.echo(f"Error: can't run {safe(command[0])}: {error.strerror}", err=True)
        return 127 if isinstance(error, FileNotFoundError) else 126
    for missed in early:
        child.send_signal(missed)
    status = child.wait()
    return status if status >= 0 else 128 - status


def _read(file: BinaryIO) -> tuple[str, str]:
    """Its name and its text."""
    name, data = safe(str(getattr(file, "name", "<stdin>"))), file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise UserError(f"{name} is larger than 1 MiB; split it")
    try:
        return name, data.decode()
    except UnicodeDecodeError as error:
        raise UserError(f"{name} isn't UTF-8, at byte {error.start}; save it as UTF-8") from None


def _warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        click.echo(f"Warning: {warning}", err=True)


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
            "lease" if item.leased else item.source,
        )
        for item in faults
    ]
    header = ["name", "state", "methods", "effect", "matched", "hits", "held", "expires", "source"]
    print_table(header, rows, "No faults.")


@fault.command()
@click.argument("name")
@click.option(
    "--hits", type=click.IntRange(0, 2**53), default=1, show_default=True, help="In all, since it was armed."
)
@timeout_option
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
