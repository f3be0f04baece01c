"""The kubelet's side: turns streams into `Call`s for the chain, and the outcomes back."""

import asyncio
import socket
import time
from collections.abc import AsyncIterator, Collection, Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from weakref import WeakSet

from criproxy.relay import sockets, wire
from criproxy.relay.call import Call, CallError, Code, Metadata, Method, Shape
from criproxy.relay.chain import Chain
from criproxy.relay.http2 import Connection, Stream
from criproxy.relay.memory import Trimmer

#: At shutdown, how long calls get once we have stopped listening. A kubelet's dial waits for 5 s.
LAST_CALLS_SECONDS = 1.0
#: Then, how long callers get to read their last answers and hang up.
HANG_UP_SECONDS = 0.3
#: That time is counted in steps, so that one stall of this process can't use it up.
HANG_UP_LOOKS = 30
#: After a failure to accept, such as for want of file descriptors.
ACCEPT_PAUSE_SECONDS = 0.1

_OK = [(b":status", b"200")]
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
        self._callers: dict[asyncio.Task[None], _Caller] = {}
        self._tasks: set[asyncio.Task[object]] = set()
        self._stopping = False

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
        for caller in list(self._callers.values()):
            if self._is_open_ended(caller.method):
                caller.interrupt(*_SHUTTING_DOWN)
        deadline = time.monotonic() + grace_seconds
        while self._callers and (seconds_left := deadline - time.monotonic()) > 0:
            await asyncio.wait(list(self._callers), timeout=seconds_left)
        self._listening.close()
        for connection in list(self._connections):
            connection.ask_to_leave()
        deadline = time.monotonic() + min(grace_seconds, LAST_CALLS_SECONDS)
        for _ in range(HANG_UP_LOOKS):
            await self._finish_calls(deadline - time.monotonic())
            if all(connection.is_closed for connection in self._connections):
                break
            await asyncio.sleep(HANG_UP_SECONDS / HANG_UP_LOOKS)
        await self._finish_calls(deadline - time.monotonic())
        for connection in list(self._connections):
            connection.close()

    async def _finish_calls(self, seconds: float) -> None:
        if callers := dict(self._callers):
            _, unfinished = await asyncio.wait(callers, timeout=max(seconds, 0))
            for task in unfinished:
                callers[task].interrupt(*_SHUTTING_DOWN)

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
        caller = _Caller(stream, method, self._trimmer)
        caller.task = task = stream.connection.loop.create_task(self._serve(caller, stream, stream.headers))
        self._callers[task] = caller
        task.add_done_callback(self._callers.pop)

    async def _serve(self, caller: "_Caller", stream: Stream, headers: wire.Block) -> None:
        method, timer = caller.method, None
        try:
            if not headers.is_grpc or headers.values.get(":method") != "POST":
                return caller.refuse(b"405" if headers.is_grpc else b"415")
            if self._stopping and self._is_open_ended(method):
                raise CallError(*_SHUTTING_DOWN)
            call = Call(method, b"", headers.metadata)
            if (timeout := headers.values.get("grpc-timeout")) is not None:
                call.deadline = time.monotonic() + (seconds := wire.read_timeout(timeout))
                timer = stream.connection.loop.call_later(
                    seconds, caller.interrupt, Code.DEADLINE_EXCEEDED, "context deadline exceeded"
                )
            if method.shape is Shape.UNKNOWN:
                call.requests = _requests(stream)
            elif (request := await stream.read()) is not None:
                call.request = request
                stream.ignore_rest()
            else:
                raise CallError(Code.INTERNAL, "criproxy: the call has no request")
            if method.shape is Shape.UNARY:
                reply = await self._chain.unary(method)(call)
                caller.finish(Code.OK, "", reply.headers, reply.trailers, reply.body)
            else:
                caller.finish(Code.OK, "", (), await self._chain.stream(method)(call, caller))
        except CallError as error:
            caller.finish(error.code, error.message, error.headers, error.trailers)
        finally:
            if timer is not None:
                timer.cancel()
            if caller.task is not None:
                caller.finish(Code.INTERNAL, "a bug in criproxy ended this call")


class _Caller:
    """A call's way back, and its `Sink`. Only the first answer counts."""

    def __init__(self, stream: Stream, method: Method, trimmer: Trimmer) -> None:
        self.method = method
        #: Until the call has its answer.
        self.task: asyncio.Task[None] | None = None
        self._has_started = False
        self._stream = stream
        self._trimmer = trimmer
        stream.on_close = self._on_close

    async def start(self, headers: Metadata) -> None:
        if self.task is not None:
            self._start(headers)
            self._stream.connection.flush_soon()

    async def send(self, message: bytes) -> None:
        await self._stream.room()
        if self.task is None:  # a feature may write from a task of its own, which nobody has cancelled
            raise CallError(Code.CANCELLED, "the caller has left")
        self._start(())
        self._stream.send(message)
        self._stream.connection.flush_soon()
        self._trimmer.saw(len(message))

    def finish(
        self,
        code: Code,
        text: str,
        headers: Metadata = (),
        trailers: Metadata = (),
        body: bytes | None = None,
    ) -> None:
        """This never waits: what a slow caller hasn't read stays queued, and the status behind it."""
        if self.task is None:
            return
        stream, status = self._stream, wire.status_fields(code, text, trailers)
        if headers or body is not None:
            self._start(headers)
        if body is not None:
            stream.send(body)
        if self._has_started:
            stream.send_trailers(status)
        else:
            stream.send_headers(wire.opening(_OK, ())[0] + status, end=True)
        self._end()

    def refuse(self, http_status: bytes) -> None:
        self._stream.send_headers([(b":status", http_status)], end=True)
        self._end()

    def interrupt(self, code: Code, text: str) -> None:
        if self.task is not None:
            self.task.cancel()
            self.finish(code, text)

    def _start(self, headers: Metadata) -> None:
        if not self._has_started:
            fields, self._stream.encoding = wire.opening(_OK, headers)
            self._stream.send_headers(fields)
            self._has_started = True

    def _end(self) -> None:
        self.task = None
        self._stream.connection.flush()
        self._stream.ignore_rest()

    def _on_close(self) -> None:
        if self.task is not None:
            self.task.cancel()
            self.task = None
        self._trimmer.saw(self._stream.size_bytes)


async def _requests(stream: Stream) -> AsyncIterator[bytes]:
    while (request := await stream.read()) is not None:
        yield request


def _printable(path: str) -> str:
    """A method's name reaches logs and the admin API, which take only Unicode."""
    return path.encode("utf-8", "surrogateescape").decode(errors="replace")
