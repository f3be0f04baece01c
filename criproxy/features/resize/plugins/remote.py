"""A plugin behind a unix socket."""

import json
from pathlib import Path
from typing import Any, TypeVar

from google.protobuf.message import Message

from criproxy import plugin as api
from criproxy.cri.client import LookupFailed, RuntimeClient
from criproxy.features.resize.plugins.fields import fields_of
from criproxy.features.resize.verdicts import Broken
from criproxy.plugin.v1 import plugin_pb2 as pb
from criproxy.relay.call import Code
from criproxy.relay.upstream import Upstream

M = TypeVar("M", bound=Message)


def _message(resize: api.Resize) -> pb.Resize:
    message = pb.Resize(**fields_of(resize))
    message.node.labels_known = resize.node.labels is not None
    return message


class RemotePlugin:
    def __init__(self, path: Path) -> None:
        self._path = path

    async def judge(self, resize: api.Resize, config: dict[str, Any], seconds: float) -> str | None:
        request = pb.JudgeRequest(resize=_message(resize), config_json=json.dumps(config))
        reply = await self._call("Judge", request, pb.JudgeResponse, seconds)
        if reply.verdict not in (pb.JudgeResponse.ACCEPT, pb.JudgeResponse.DECLINE):
            raise Broken("answered neither ACCEPT nor DECLINE")
        return reply.reason if reply.verdict == pb.JudgeResponse.DECLINE else None

    async def learn(
        self, resize: api.Resize, config: dict[str, Any], outcome: api.Outcome, seconds: float
    ) -> None:
        request = pb.LearnRequest(
            resize=_message(resize),
            config_json=json.dumps(config),
            result=pb.LearnRequest.Result.Value(outcome.result.upper()),
            message=outcome.message,
        )
        await self._call("Learn", request, pb.LearnResponse, seconds)

    async def _call(
        self, method: str, request: pb.JudgeRequest | pb.LearnRequest, reply: type[M], seconds: float
    ) -> M:
        # A connection for each call: a plugin that is back is heard at once, and an absent one isn't polled.
        upstream = Upstream(self._path)
        try:
            path = f"/criproxy.plugin.v1.ResizePlugin/{method}"
            return await RuntimeClient(upstream, upstream).call(path, request, reply, timeout_seconds=seconds)
        except LookupFailed as error:
            if error.code is Code.DEADLINE_EXCEEDED:
                raise TimeoutError from None
            what = "is unavailable" if error.code is Code.UNAVAILABLE else "failed"
            # The text of a crash may quote whatever the plugin was given.
            detail = error.code.label if request.resize.pod.annotations else error
            raise Broken(f"{what} ({detail})") from None
        finally:
            await upstream.close()
