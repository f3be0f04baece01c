"""The Pulls service."""

from collections.abc import AsyncIterator, Iterable
from contextlib import aclosing

from criproxy.admin.messages import subject_message, timestamp
from criproxy.admin.service import Refusal, Service
from criproxy.admin.v1 import pulls_pb2 as pb
from criproxy.core.errors import UserError
from criproxy.core.subject import Subject
from criproxy.features.pulls.feature import PullFeature
from criproxy.features.pulls.view import PullView
from criproxy.relay.call import Code


class PullsService(Service):
    descriptor = pb.DESCRIPTOR.services_by_name["Pulls"]

    def __init__(self, feature: PullFeature) -> None:
        self._feature = feature

    async def ListPulls(self, request: pb.ListPullsRequest) -> pb.PullList:
        return _list(self._feature.pulls(recent=request.recent))

    async def WatchPulls(self, request: pb.WatchPullsRequest) -> AsyncIterator[pb.PullList]:
        async with aclosing(self._feature.watch()) as frames:
            async for frame in frames:
                yield _list(frame)

    async def CancelPull(self, request: pb.CancelPullRequest) -> pb.Pull:
        try:
            return _message(self._feature.cancel(request.id))
        except UserError as error:
            raise Refusal(Code.NOT_FOUND, str(error)) from None

    async def PullImages(self, request: pb.PullImagesRequest) -> AsyncIterator[pb.PullList]:
        frames = self._feature.pull_ahead(
            request.images, serial=request.serial, if_not_present=request.if_not_present
        )
        async with aclosing(frames):
            async for frame in frames:
                yield _list(frame)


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
