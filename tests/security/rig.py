"""A daemon with every feature at work, and a runtime whose answers a test can tamper with."""

import contextlib
from functools import partial

import grpc
import yaml

from criproxy.relay.options import CHANNEL_OPTIONS
from criproxy.testing.simulator.loop import LoopThread
from tests.relay.scripted import ScriptedRuntime
from tests.soak.policies import document

EVERYONE = {
    "namespaces": ["*"],
    "images": ["*"],
    "selector": {"matchExpressions": [{"key": "spared", "operator": "DoesNotExist"}]},
}
#: Reads all that a rule can, so that everything is looked up. It declines more than 1 GiB.
INQUISITIVE = {
    "expression": "size(pod.annotations) + size(pod.labels) + size(container.image) >= 0"
    ' && usage.memory >= 0.0 && old.cpuLimit >= 0.0 && new.memoryLimit <= quantity("1Gi")',
    "messageExpression": '"too much for " + pod.name',
}


def all_features(mode="Enforce"):
    """Policies under which each feature looks into every call that it can. Needs --enable-faults."""
    return yaml.safe_dump_all(
        [
            document(
                "PullPolicy",
                "default",
                priorities=[{"match": EVERYONE, "priority": 5}],
                progress={"interval": "1s", "podCondition": True},
            ),
            document("ResizePolicy", "containers", mode=mode, validations=[INQUISITIVE]),
            document(
                "ResizePolicy",
                "pods",
                mode=mode,
                scope="Pod",
                validations=[{"expression": "new.memoryLimit >= old.memoryLimit"}],
            ),
            document("Fault", "everything", match={"namespaces": ["*"]}, delay="1ms"),
            document("Fault", "images", match=EVERYONE, when="After", delay="1ms"),
            document("Fault", "streams", match={"pods": ["*"]}, delay="1ms", stream={"action": "Delay"}),
        ]
    )


class _Runtime(ScriptedRuntime):
    def service(self, details):
        return grpc.unary_stream_rpc_method_handler(partial(self._handle, details.method))

    async def _handle(self, path, request, context):
        await self.script(path, request, context)


@contextlib.contextmanager
def scripted_runtime(path, script):
    """Answers with `await script(path, request, context)`, on a thread of its own."""
    runtime = _Runtime(path)
    runtime.script = script
    with contextlib.closing(LoopThread("scripted")) as thread:
        thread.run(runtime.start())
        try:
            yield runtime
        finally:
            thread.run(runtime.stop())


class Meddler:
    """A script that relays to another runtime, but for what `refuse` and `alter` make of it."""

    def __init__(self, endpoint):
        #: Takes the path and the request, and gives an error's text or None.
        self.refuse = lambda path, request: None
        self.alter = lambda path, reply: reply
        self._endpoint = endpoint
        self._channel = None

    async def __call__(self, path, request, context):
        if text := self.refuse(path, request):
            await context.abort(grpc.StatusCode.UNKNOWN, text)
        self._channel = self._channel or grpc.aio.insecure_channel(self._endpoint, CHANNEL_OPTIONS)
        call = self._channel.unary_stream(path)(request, metadata=tuple(context.invocation_metadata()))
        try:
            async for reply in call:
                await context.write(self.alter(path, reply))
        except grpc.RpcError as error:
            await context.abort(error.code(), error.details())
        finally:
            call.cancel()
