"""Runs an expression on the event loop if its input makes it quick, and else in a process that can be killed.

The library holds the interpreter's lock while it works, so a thread wouldn't do.
"""

import asyncio
import hashlib
import json
import sys
import time
from asyncio.subprocess import DEVNULL, PIPE
from typing import TYPE_CHECKING, Any, TypeVar, cast

from criproxy.core.recent import Recent
from criproxy.core.text import format_seconds
from criproxy.features.resize.cel.errors import EvaluationError
from criproxy.features.resize.cel.variables import DRIFTING

if TYPE_CHECKING:
    from criproxy.features.resize.cel.program import Bindings, Program

T = TypeVar("T", bool, str)

MAX_WORKERS = 4
#: A policy's timeout may have been chosen for look-ups alone, so a rule gets this long at least.
MIN_SECONDS = 1.0
#: For a worker's turn and its imports, which don't count against the rule.
START_SECONDS = 20.0
#: The kubelet retries every second, which would otherwise keep a core busy.
REMEMBER_SECONDS = 60.0


def _digest(value: object) -> bytes:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).digest()


class Evaluator:
    def __init__(self) -> None:
        self._workers = asyncio.Semaphore(MAX_WORKERS)
        #: By the request's digest, with the time at which each is forgotten.
        self._replies = Recent[bytes, tuple[float, dict[str, Any]]](256)

    async def evaluate(self, program: "Program[T]", bindings: "Bindings", seconds: float) -> T:
        """Raises EvaluationError."""
        if program.is_quick(bindings):
            return program.evaluate(bindings)
        seconds = max(seconds, MIN_SECONDS)
        values = {name: value for name, value in bindings.values.items() if name in program.reads}
        fields = {"source": program.source, "is_text": program.result is str, "seconds": seconds}
        # A rule that had to be stopped would be again on that pod, though usage and the like have moved on.
        steady = {name: values[name] for name in values.keys() - DRIFTING}
        steady_key = _digest([fields, bindings.values.get("pod.uid"), steady])
        key = steady_key + _digest({name: values[name] for name in values.keys() & DRIFTING})
        if not (reply := self._recall(key) or self._recall(steady_key)):
            reply = await self._ask_worker(json.dumps(fields | {"values": values}).encode(), seconds)
            until = time.monotonic() + REMEMBER_SECONDS
            self._replies[steady_key if "stopped" in reply else key] = until, reply
        if "error" in reply:
            raise EvaluationError(reply["error"], reply.get("unbound"))
        return cast(T, reply["value"])

    def _recall(self, key: bytes) -> dict[str, Any]:
        until, reply = self._replies.get(key, (0.0, {}))
        return reply if time.monotonic() < until else {}

    async def _ask_worker(self, request: bytes, seconds: float) -> dict[str, Any]:
        command = sys.executable, "-P", "-m", "criproxy.features.resize.cel.worker"
        process, began = None, False
        try:
            async with asyncio.timeout(START_SECONDS) as limit, self._workers:
                # What a crash prints may quote an annotation.
                process = await asyncio.create_subprocess_exec(
                    *command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL
                )
                assert process.stdin is not None
                assert process.stdout is not None
                process.stdin.write(request)
                process.stdin.close()
                began = bool(await process.stdout.readline())
                limit.reschedule(asyncio.get_running_loop().time() + seconds)
                reply: dict[str, Any] = json.loads(await process.stdout.read())
                await process.wait()
                return reply
        except (OSError, ValueError) as error:
            if not began:
                raise EvaluationError("no process could be started to evaluate it") from None
            if isinstance(error, TimeoutError):
                return {
                    "error": f"it was stopped after {format_seconds(seconds)} on this pod",
                    "stopped": True,
                }
            return {"error": "it ran out of memory on this pod, or crashed", "stopped": True}
        finally:
            if process is not None:
                # Unlike kill(), this closes the pipes too, even if a shutdown cancels the wait.
                process._transport.close()  # type: ignore[attr-defined]
                await process.wait()
