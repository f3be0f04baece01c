"""The kubelet's side: listens, gives each stream to a `Caller`, and drains them at the end."""

import asyncio
import socket
import time
from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from weakref import WeakSet

from criproxy.core.backoff import wait_at_most
from criproxy.relay import sockets
from criproxy.relay.call import Code, Method, Shape
from criproxy.relay.caller import Caller
from criproxy.relay.chain import Chain
from criproxy.relay.http2 import Connection, Stream
from criproxy.relay.memory import Trimmer

#: At shutdown, how long new calls wait before the GOAWAY, and again after it.
HOLD_SECONDS = 0.05
#: Then, how long the last calls get. A kubelet's dial waits for 5 s.
LAST_CALLS_SECONDS = 1.0
#: Then, how long callers get to read their last answers and hang up.
HANG_UP_SECONDS = 0.3
#: That time is counted in steps, so that one stall of this process can't use it up.
HANG_UP_LOOKS = 30
#: After a failure to accept, such as for want of file descriptors.
ACCEPT_PAUSE_SECONDS = 0.1

_SHUTTING_DOWN = Code.UNAVAILABLE, "criproxy is shutting down"


class Relay:
    def __init__(self, chain: Chain, methods: Iterable[Method], open_ended: Collection[str] = ()) -> None:
        """`open_ended` names the methods that, like unknown ones, aren't waited for at shutdown."""
        self._chain = chain
        self._methods = {method.path: method for method in methods}
        self._open_ended = open_ended
        self._trimmer = Trimmer()
        self._name: sockets.BoundSocket | None = None
        self._listening = ExitStack()
        self._connections = WeakSet[Connection]()
        self._callers: set[Caller] = set()
        self._has_fewer_callers = asyncio.Event()
        self._tasks: set[asyncio.Task[object]] = set()
        self._stopping = False
        self._held: list[Caller] | None = None

    async def start(self, path: Path | None, held: Sequence[socket.socket] = ()) -> None:
        """Listen at `path`, and on the sockets that another process holds for us."""
        listeners = [self._listening.enter_context(listener) for listener in held]
        if path is not None:
            listeners.append(own := self._listening.enter_context(socket.socket(socket.AF_UNIX)))
            self._name = sockets.bind_socket(own, path)
        for listener in listeners:
            listener.setblocking(False)
            listener.listen(socket.SOMAXCONN)  # on a held one too: callers then see this process as its owner
            self._listening.callback(asyncio.get_running_loop().remove_reader, listener.fileno())
            self._watch(listener)
        if self._name is not None:
            self._name.publish()

    async def stop(self, grace_seconds: float) -> None:
        """End the open-ended calls now, and give the others `grace_seconds` in all to finish.

        A kubelet waits only a few seconds for a new connection. So it is served here for as long as a slow
        call keeps us, and only then sent on to our successor.
        """
        self._stopping = True
        if self._name is not None:
            self._name.remove()
        for caller in list(self._callers):
            if self._is_open_ended(caller.method):
                caller.interrupt(*_SHUTTING_DOWN)
        await self._wait_for(self._callers, time.monotonic() + grace_seconds)
        self._listening.close()
        if not self._is_alone():
            await self._send_callers_on(min(grace_seconds, HOLD_SECONDS))
        deadline = time.monotonic() + min(grace_seconds, LAST_CALLS_SECONDS)
        for _ in range(HANG_UP_LOOKS):
            await self._finish_calls(deadline)
            if self._is_alone():
                break
            await asyncio.sleep(HANG_UP_SECONDS / HANG_UP_LOOKS)
        await self._finish_calls(deadline)
        for connection in list(self._connections):
            connection.close()

    def _is_alone(self) -> bool:
        return all(connection.is_closed for connection in self._connections)

    async def _send_callers_on(self, hold_seconds: float) -> None:
        """gRPC's C core fails a call that it starts as a GOAWAY arrives. So let busy callers be in one."""
        held = self._held = []
        await asyncio.sleep(hold_seconds)
        for connection in list(self._connections):
            connection.ask_to_leave()
        await asyncio.sleep(hold_seconds)
        self._held = None
        for caller in held:
            asyncio.get_running_loop().call_soon(caller.advance)

    async def _finish_calls(self, deadline: float) -> None:
        await self._wait_for(callers := set(self._callers), deadline)
        for caller in callers:
            caller.interrupt(*_SHUTTING_DOWN)

    async def _wait_for(self, callers: set[Caller], deadline: float) -> None:
        while not callers.isdisjoint(self._callers) and (seconds := deadline - time.monotonic()) > 0:
            self._has_fewer_callers.clear()
            await wait_at_most(self._has_fewer_callers, seconds)

    def _watch(self, listener: socket.socket) -> None:
        """Not asyncio's own server, which in some versions unlinks the socket's path when it closes."""
        if listener.fileno() >= 0:
            asyncio.get_running_loop().add_reader(listener.fileno(), self._accept, listener)

    def _accept(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        try:
            accepted, _ = listener.accept()
        except BlockingIOError:  # the bypass was quicker
            return
        except OSError:
            loop.remove_reader(listener.fileno())
            loop.call_later(ACCEPT_PAUSE_SECONDS, self._watch, listener)
            return
        self._connections.add(connection := Connection(self._begin))
        self._tasks.add(task := loop.create_task(loop.connect_accepted_socket(lambda: connection, accepted)))
        task.add_done_callback(self._tasks.discard)

    def _is_open_ended(self, method: Method) -> bool:
        return method.shape is Shape.UNKNOWN or method.name in self._open_ended

    def _begin(self, stream: Stream) -> None:
        assert stream.headers is not None
        path = stream.headers.values[":path"]
        method = self._methods.get(path) or Method(path, _printable(path), Shape.UNKNOWN)
        caller = Caller(stream, method, self._chain, self._trimmer, self._forget)
        self._callers.add(caller)
        if self._stopping and self._is_open_ended(method):
            caller.interrupt(*_SHUTTING_DOWN)
        elif self._held is not None:
            self._held.append(caller)
        else:
            caller.advance()

    def _forget(self, caller: Caller) -> None:
        self._callers.remove(caller)
        if self._stopping:
            self._has_fewer_callers.set()


def _printable(path: str) -> str:
    """A method's name reaches logs and the admin API, which take only Unicode."""
    return path.encode("utf-8", "surrogateescape").decode(errors="replace")
