"""One call of the kubelet's, from its headers to its answer.

A unary call that no interceptor wants has no task. It is sent on, and answered, as its bytes arrive.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable

from criproxy.relay import wire
from criproxy.relay.call import TOO_LATE, Call, CallError, Code, Metadata, Method, Reply, Shape
from criproxy.relay.chain import Chain, code_of_leaving
from criproxy.relay.http2 import Stream
from criproxy.relay.memory import Trimmer
from criproxy.relay.upstream import reply_in

_OK = [(b":status", b"200")]
_BUG = Code.INTERNAL, "a bug in criproxy ended this call"


class Caller:
    """It is the call's `Sink`. Only the first answer counts."""

    _is_over = _has_started = False
    _timer: asyncio.TimerHandle | None = None
    #: What has the call: the chain's task, or else the runtime's stream.
    _task: asyncio.Task[None] | None = None
    _onward: Stream | None = None

    def __init__(
        self,
        stream: Stream,
        method: Method,
        chain: Chain,
        trimmer: Trimmer,
        on_done: Callable[["Caller"], None],
    ) -> None:
        """`on_done` is called once the call is over, and its task too."""
        assert stream.headers is not None
        self.method = method
        self._headers = stream.headers
        self._call = Call(method, b"", stream.headers.metadata)
        self._stream = stream
        self._chain = chain
        self._trimmer = trimmer
        self._on_done = on_done
        stream.on_close = self._on_close

    def advance(self) -> None:
        """Call this first. Either stream then calls it when it has news."""
        if self._is_over:
            return
        try:
            try:
                if self._onward is None:
                    self._take_request()
                elif reply := reply_in(self._onward, self._call):
                    self._reply(reply)
            except CallError as error:
                self.finish(error.code, error.message, error.headers, error.trailers)
        except Exception:
            self.finish(*_BUG)
            raise

    async def start(self, headers: Metadata) -> None:
        if not self._is_over:
            self._start(headers)
            self._stream.connection.flush_soon()

    async def send(self, message: bytes) -> None:
        await self._stream.room()
        if self._is_over:  # a feature may write from a task of its own, which nobody has cancelled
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
        if self._is_over:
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
        self._end(code)

    def interrupt(self, code: Code, text: str) -> None:
        if self._task is not None and not self._is_over:
            self._task.cancel()
        self.finish(code, text)

    def _take_request(self) -> None:
        stream, call, headers = self._stream, self._call, self._headers
        if not headers.is_grpc or headers.values.get(":method") != "POST":
            stream.send_headers([(b":status", b"405" if headers.is_grpc else b"415")], end=True)
            return self._end(Code.UNKNOWN)
        if call.deadline is None and (seconds := headers.timeout_seconds) is not None:
            call.deadline = time.monotonic() + seconds
            self._timer = stream.connection.loop.call_later(seconds, self.interrupt, *TOO_LATE)
        if self.method.shape is Shape.UNKNOWN:
            call.requests = _requests(stream)
        elif (request := stream.take()) is not None:
            call.request = request
            stream.ignore_rest()
        elif stream.has_ended:
            raise CallError(Code.INTERNAL, "criproxy: the call has no request")
        else:
            stream.on_news = self.advance
            return
        stream.on_news = None
        self._onward = self._chain.pass_by(call, self.advance)
        if self._onward is None:
            self._task = stream.connection.loop.create_task(self._serve())
            self._task.add_done_callback(self._on_served)

    async def _serve(self) -> None:
        method, call = self.method, self._call
        try:
            if method.shape is Shape.UNARY:
                self._reply(await self._chain.unary(method)(call))
            else:
                self.finish(Code.OK, "", (), await self._chain.stream(method)(call, self))
        except CallError as error:
            self.finish(error.code, error.message, error.headers, error.trailers)

    def _on_served(self, _: object) -> None:
        self._task = None
        if self._is_over:
            self._on_done(self)
        else:
            self.finish(*_BUG)

    def _reply(self, reply: Reply) -> None:
        self.finish(Code.OK, "", reply.headers, reply.trailers, reply.body)

    def _start(self, headers: Metadata) -> None:
        if not self._has_started:
            fields, self._stream.encoding = wire.opening(_OK, headers)
            self._stream.send_headers(fields)
            self._has_started = True

    def _end(self, code: Code) -> None:
        self._is_over = True
        try:
            self._stream.connection.flush()
            self._stream.ignore_rest()
        finally:
            self._let_go(code)

    def _let_go(self, code: Code) -> None:
        self._stream.on_news = None
        if self._timer is not None:
            self._timer.cancel()
        if self._onward is not None:
            self._onward.on_news = None
            self._onward.cancel()
            self._chain.on_end(self._call, code)
        if self._task is None:
            self._on_done(self)

    def _on_close(self) -> None:
        if not self._is_over:
            self._is_over = True
            if self._task is not None:
                self._task.cancel()
            self._let_go(code_of_leaving(self._call))
        self._trimmer.saw(self._stream.size_bytes)


async def _requests(stream: Stream) -> AsyncIterator[bytes]:
    while (request := await stream.read()) is not None:
        yield request
