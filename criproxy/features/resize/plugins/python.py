"""A Python plugin, run in a child process.

In a thread of ours it could hold the interpreter's lock, leak or crash, and could never be stopped. After a
time-out its process is retired: later calls get a new one, and the old is killed when its other calls end.
"""

import asyncio
import itertools
import json
import os
import signal
import sys
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from criproxy import plugin as api
from criproxy.core.text import format_seconds
from criproxy.features.resize.plugins.fields import fields_of
from criproxy.features.resize.verdicts import Broken

LOAD_SECONDS = 60.0
MAX_CALLS = 64

OnBug = Callable[[BaseException], None]


def watched(work: Coroutine[None, None, None], on_bug: OnBug) -> asyncio.Task[None]:
    """A task whose bug is reported, although nobody awaits it."""

    def ended(task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            on_bug(error)

    task = asyncio.create_task(work)
    task.add_done_callback(ended)
    return task


class _Host:
    """One process of `criproxy.features.resize.plugins.host`, from its start to its end."""

    def __init__(self, name: str, on_bug: OnBug) -> None:
        self.loaded = asyncio.Event()
        self.load_error = ""
        self.retired = False
        self._input: asyncio.StreamWriter | None = None
        self._ending = "was stopped"
        self._calls: dict[int, asyncio.Future[dict[str, Any]]] = {}
        self._callers = 0
        self._numbers = itertools.count()
        self._stopping = False
        self.life = watched(self._live(name), on_bug)

    async def ask(self, request: dict[str, Any]) -> dict[str, Any]:
        if self._callers >= MAX_CALLS:
            raise Broken(f"is busy with {MAX_CALLS} calls")
        number = next(self._numbers)
        self._callers += 1
        try:
            await self.loaded.wait()
            if self._input is None:
                raise Broken(self.load_error or self._ending)
            self._calls[number] = asyncio.get_running_loop().create_future()
            self._input.write(json.dumps({"id": number, **request}).encode() + b"\n")
            return await self._calls[number]
        except asyncio.CancelledError:
            self.retired |= number in self._calls  # one that is still loading isn't hung
            raise
        finally:
            self._callers -= 1
            self._calls.pop(number, None)
            if self.retired:
                self.retire()

    def retire(self) -> None:
        self.retired = True
        if not self._callers:
            self.stop()

    def stop(self) -> None:
        if not self._stopping:
            self._stopping = self.retired = True
            self.life.cancel()

    async def _live(self, name: str) -> None:
        process = None
        try:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "criproxy.features.resize.plugins.host", name),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                start_new_session=True,
            )
            await self._converse(process)
        except TimeoutError:
            self.load_error = f"didn't load within {format_seconds(LOAD_SECONDS)}"
        except (OSError, ValueError) as error:
            self.load_error = f"can't be run: {error}"
        finally:
            self._stopping = self.retired = True
            self._input = None
            self.loaded.set()
            for answer in self._calls.values():
                if not answer.done():
                    answer.set_result({"error": self._ending})
            if process is not None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # with any command that it hung on
                await process.wait()

    async def _converse(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdout is not None
        async with asyncio.timeout(LOAD_SECONDS):
            greeting = await process.stdout.readline()
        self.load_error = json.loads(greeting).get("error", "") if greeting else "crashed while loading"
        if self.load_error:
            return
        self._input = process.stdin
        self.loaded.set()
        while (line := await process.stdout.readline()).endswith(b"\n"):
            reply = json.loads(line)
            if (answer := self._calls.get(reply["id"])) and not answer.done():
                answer.set_result(reply)
        self._ending = "crashed: its process ended"


class PythonPlugin:
    def __init__(self, name: str, on_bug: OnBug) -> None:
        self._name = name
        self._on_bug = on_bug
        self._host: _Host | None = None
        self._living: set[_Host] = set()

    @property
    def load_error(self) -> str:
        return self._host.load_error if self._host else ""

    def start(self) -> _Host:
        """Unless a process is there already."""
        if self._host is None or self._host.retired:
            self._host = host = _Host(self._name, self._on_bug)
            self._living.add(host)
            host.life.add_done_callback(lambda _: self._living.discard(host))
        return self._host

    async def started(self) -> None:
        if self._host is not None:
            await self._host.loaded.wait()

    async def judge(self, resize: api.Resize, config: dict[str, Any], seconds: float) -> str | None:
        reply = await self._ask({"resize": fields_of(resize), "config": config})
        if "error" in reply:
            raise Broken(reply["error"])
        reason: str | None = reply["decline"]
        return reason

    async def learn(
        self, resize: api.Resize, config: dict[str, Any], outcome: api.Outcome, seconds: float
    ) -> None:
        await self._ask({"resize": fields_of(resize), "config": config, "outcome": fields_of(outcome)})

    async def finish(self) -> None:
        """Close, once the calls under way have their answers."""
        try:
            for host in self._living:
                host.retire()
            await self._ended()
        finally:
            await self.close()

    async def close(self) -> None:
        self._host = None
        for host in self._living:
            host.stop()
        await self._ended()

    async def _ended(self) -> None:
        if self._living:
            await asyncio.wait([host.life for host in self._living])

    async def _ask(self, request: dict[str, Any]) -> dict[str, Any]:
        host = self.start()
        try:
            return await host.ask(request)
        except asyncio.CancelledError:
            if self._host is host:
                self.start()  # so that it has loaded when the kubelet retries
            raise
