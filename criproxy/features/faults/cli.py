"""`criproxy fault`."""

import os
import signal
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import BinaryIO

import click

from criproxy.admin.connection import Connection
from criproxy.admin.output import admin_socket_option, daemon_options, print_data, print_table, timeout_option
from criproxy.admin.v1.faults_pb2 import Fault
from criproxy.core.text import format_seconds, safe
from criproxy.features.faults.client import Faults, never_fired

_SIGNALS = [signal.Signals[f"SIG{name}"] for name in ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "CHLD")]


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
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)  # before gRPC's threads, which inherit this
    with Connection(admin_socket) as connection, Faults(connection).lease(text, filename=name) as faults:
        names = [item.name for item in faults]
        _warn(warning for item in faults for warning in item.warnings)
        status = _run(command, os.environ | {"CRIPROXY_ADMIN_SOCKET": str(connection.path)}, mask)
    _warn(never_fired(item) for item in faults if not item.hits)
    ended = {item.name for item in faults}
    _warn(f"fault {name} was gone before the command ended" for name in names if name not in ended)
    sys.exit(status)


def _run(command: tuple[str, ...], environment: Mapping[str, str], mask: Iterable[int]) -> int:
    """The exit status, as a shell would give it. `_SIGNALS` must be blocked; `mask` is for the command."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, the status is lost
    ignored_by_python = (signal.SIGPIPE, signal.SIGXFSZ)
    try:
        pid = os.posix_spawnp(command[0], command, environment, setsigmask=mask, setsigdef=ignored_by_python)
    except (OSError, ValueError) as error:
        click.echo(
            f"Error: can't run {safe(command[0])!r}: {getattr(error, 'strerror', 'no name')}", err=True
        )
        return 127 if isinstance(error, FileNotFoundError | ValueError) else 126
    early = signal.sigpending()
    while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
        info = signal.sigwaitinfo(_SIGNALS)
        # Those from the keyboard reach the command too, which may take a second one for impatience.
        is_typed = info.si_signo in (signal.SIGINT, signal.SIGQUIT) and info.si_code > 0
        if info.si_signo != signal.SIGCHLD and (info.si_signo in early or not is_typed):
            os.kill(pid, info.si_signo)
        early.discard(info.si_signo)
    status = os.waitstatus_to_exitcode(ended[1])
    return status if status >= 0 else 128 - status


def _read(file: BinaryIO) -> tuple[str, str]:
    """Its name and its text."""
    from criproxy.policy.tree import MAX_FILE_BYTES, decode_text  # slow to import, for `--help`

    name = safe(str(getattr(file, "name", "<stdin>")))
    return name, decode_text(name, file.read(MAX_FILE_BYTES + 1))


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
