"""The Pulls service."""

from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from typing import Any

import grpc

from criproxy.admin.messages import subject_message, timestamp
from criproxy.admin.v1 import pulls_pb2 as pb
from criproxy.admin.v1 import pulls_pb2_grpc
from criproxy.core.errors import UserError
from criproxy.core.subject import Subject
from criproxy.pulls.feature import PullFeature
from criproxy.pulls.view import PullView

Context = grpc.aio.ServicerContext[Any, Any]


class PullsService(pulls_pb2_grpc.PullsServicer):
    full_name = "criproxy.admin.v1.Pulls"

    def __init__(self, feature: PullFeature) -> None:
        self._feature = feature

    def add_to(self, server: grpc.aio.Server) -> None:
        pulls_pb2_grpc.add_PullsServicer_to_server(self, server)

    async def ListPulls(self, request: pb.ListPullsRequest, context: Context) -> pb.PullList:
        return _list(self._feature.pulls(recent=request.recent))

    async def WatchPulls(self, request: pb.WatchPullsRequest, context: Context) -> None:  # type: ignore[override]
        await _send(self._feature.watch(), context)

    async def CancelPull(self, request: pb.CancelPullRequest, context: Context) -> pb.Pull:
        try:
            return _message(self._feature.cancel(request.id))
        except UserError as error:
            await context.abort(grpc.StatusCode.NOT_FOUND, str(error))

    async def PullImages(self, request: pb.PullImagesRequest, context: Context) -> None:  # type: ignore[override]
        frames = self._feature.pull_ahead(
            request.images, serial=request.serial, if_not_present=request.if_not_present
        )
        try:
            await _send(frames, context)
        except UserError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))


async def _send(frames: AsyncGenerator[list[PullView]], context: Context) -> None:
    # Written, not yielded: gRPC would leave a generator unclosed when the client goes.
    async with aclosing(frames):
        async for frame in frames:
            try:
                await context.write(_list(frame))
            except grpc.aio.BaseError:
                return  # a write can fail just before the client's cancellation arrives


def _list(views: Iterable[PullView]) -> pb.PullList:
    return pb.PullList(pulls=map(_message, views))


def _rounded(number: float | None) -> float | None:
    return None if number is None else round(number, 3)


def _message(view: PullView) -> pb.Pull:
    return pb.Pull(
        id=view.id,
        image=view.image,
        state=view.state,
        bytes_done=view.bytes_done,
        bytes_total=view.bytes_total,
        bytes_per_second=_rounded(view.bytes_per_second),
        seconds_left=_rounded(view.seconds_left),
        summary=view.describe(),
        position=view.position,
        waiting_for=view.waiting_for,
        registry=view.registry,
        pods=[subject_message(Subject(pod)) for pod in view.pods],
        callers=view.callers,
        priority=view.priority,
        large=view.large,
        pauses=view.pauses,
        created_at=timestamp(view.created_unix) if view.created_unix else None,
        queue_seconds=round(view.queue_seconds, 3),
        pull_seconds=round(view.pull_seconds, 3),
        result=view.result,
        error=view.error,
        layers=[
            pb.PullLayer(digest=layer.digest, bytes_done=layer.bytes_done, bytes_total=layer.bytes_total)
            for layer in view.layers
        ],
    )
