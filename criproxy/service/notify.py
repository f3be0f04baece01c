"""The sockets that systemd gives the daemon, and what it hears back: ready, alive, and stopping."""

import asyncio
import os
import socket
from collections.abc import MutableMapping
from contextlib import suppress

#: Several beats may be late or lost before the watchdog bites.
BEATS_PER_PERIOD = 5
_SEND_SECONDS = 1.0
_FIRST_DESCRIPTOR = 3


def held_sockets(environment: MutableMapping[str, str] = os.environ) -> list[socket.socket]:
    """Those that systemd listens on for us. No plugin's process inherits them."""
    is_ours = environment.pop("LISTEN_PID", "") == str(os.getpid())
    count = environment.pop("LISTEN_FDS", "")
    if not (is_ours and count.isdecimal()):
        return []
    held = [socket.socket(fileno=_FIRST_DESCRIPTOR + index) for index in range(int(count))]
    for each in held:
        each.set_inheritable(False)
    return held


class Notifier:
    """Does nothing outside systemd."""

    def __init__(self, environment: MutableMapping[str, str] = os.environ) -> None:
        # Taken out of the environment, so that no plugin's process speaks in our name.
        address = environment.pop("NOTIFY_SOCKET", "")
        period = environment.pop("WATCHDOG_USEC", "")
        is_ours = environment.pop("WATCHDOG_PID", "") in ("", str(os.getpid()))
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._period_seconds = int(period) / 1e6 if is_ours and period.isdecimal() else 0.0

    def ready(self, status: str) -> None:
        self._send(f"READY=1\nSTATUS={status}", _SEND_SECONDS)

    def stopping(self, within_seconds: float) -> None:
        self._send(f"STOPPING=1\nSTATUS=draining\nEXTEND_TIMEOUT_USEC={int(within_seconds * 1e6)}")

    async def feed_watchdog(self) -> None:
        """On the event loop, and not in a thread: a stuck loop forwards nothing, and must be noticed."""
        while self._period_seconds:
            self._send("WATCHDOG=1")
            await asyncio.sleep(self._period_seconds / BEATS_PER_PERIOD)

    def _send(self, message: str, timeout_seconds: float = 0.0) -> None:
        if self._address:
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.settimeout(timeout_seconds)
                sender.sendto(message.encode(), self._address)
