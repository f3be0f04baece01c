import asyncio
import os
import socket

import pytest

from criproxy.service.notify import Notifier


@pytest.fixture(params=["path", "abstract"])
def manager(folder, request):
    """A stand-in for systemd's socket, and its address."""
    address = f"{'@' if request.param == 'abstract' else ''}{folder}/notify"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as receiver:
        receiver.bind(address.replace("@", "\0"))
        receiver.setblocking(False)
        yield receiver, address


async def test_it_reports_and_leaves_nothing_for_child_processes(manager):
    receiver, address = manager
    environment = {"NOTIFY_SOCKET": address, "WATCHDOG_USEC": "5000", "WATCHDOG_PID": str(os.getpid())}
    notifier = Notifier(environment)
    assert environment == {}
    notifier.ready("serving")
    notifier.stopping(7.5)
    feeding = asyncio.create_task(notifier.feed_watchdog())
    heard = [await asyncio.get_running_loop().sock_recv(receiver, 256) for _ in range(4)]
    feeding.cancel()
    assert heard == [
        b"READY=1\nSTATUS=serving",
        b"STOPPING=1\nSTATUS=draining\nEXTEND_TIMEOUT_USEC=7500000",
        *[b"WATCHDOG=1"] * 2,
    ]


@pytest.mark.parametrize(
    "watchdog", [{}, {"WATCHDOG_USEC": "x"}, {"WATCHDOG_USEC": "5", "WATCHDOG_PID": "0"}]
)
async def test_no_watchdog_of_ours_means_no_beats(manager, watchdog):
    receiver, address = manager
    await Notifier({"NOTIFY_SOCKET": address, **watchdog}).feed_watchdog()
    with pytest.raises(BlockingIOError):
        receiver.recv(256)
