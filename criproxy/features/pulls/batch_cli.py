"""`criproxy pull`."""

import sys
from collections import deque

import click

from criproxy.admin.connection import Connection
from criproxy.admin.output import daemon_options, print_data
from criproxy.core.errors import UserError
from criproxy.core.text import inert
from criproxy.features.pulls import bars
from criproxy.features.pulls.client import Pulls

MAX_INPUT_BYTES = 2**20


@click.command()
@click.argument("images", metavar="IMAGE...", nargs=-1, required=True)
@click.option("--serial", is_flag=True, help="One image at a time, in the order given.")
@click.option("--if-not-present", is_flag=True, help="Skip the images that the node has.")
@daemon_options
def pull(images: tuple[str, ...], serial: bool, if_not_present: bool, admin_socket: str, output: str) -> None:
    """Pull images ahead of need, within the PullPolicy's limits.

    An IMAGE of - reads names from standard input, as in `kubeadm config images list | criproxy pull -`.
    """
    names = [inert(name) for image in images for name in (_read_names() if image == "-" else [image])]
    if not names:
        raise UserError("standard input names no image")
    with Connection(admin_socket) as connection:
        frames = Pulls(connection).pull(names, serial=serial, if_not_present=if_not_present)
        if output == "table":
            last = bars.show(frames, output)
        else:
            (last,) = deque(frames, maxlen=1)
            print_data(last, output)
    if failed := [f"{pull.image}: {pull.error}" for pull in last if pull.state != "done"]:
        raise UserError("\n".join([f"{len(failed)} of {len(last)} pulls failed", *failed]))


def _read_names() -> list[str]:
    """Separated by white space. A # starts a comment."""
    data = sys.stdin.buffer.read(MAX_INPUT_BYTES + 1)
    if len(data) > MAX_INPUT_BYTES:
        raise UserError("standard input is over 1 MiB; it should be a list of image names")
    lines = data.decode("utf-8-sig", errors="replace").splitlines()
    return [name for line in lines for name in line.partition("#")[0].split()]
