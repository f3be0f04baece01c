"""The Pulls service."""

from collections.abc import AsyncIterator
from contextlib import aclosing

from criproxy.admin.service import FeatureService, Refusal
from criproxy.admin.v1 import pulls_pb2 as pb
from criproxy.core.errors import UserError
from criproxy.features.pulls.feature import PullFeature
from criproxy.features.pulls.messages import list_message, pull_message
from criproxy.relay.call import Code


class PullsService(FeatureService[PullFeature]):
    descriptor = pb.DESCRIPTOR.services_by_name["Pulls"]

    async def ListPulls(self, request: pb.ListPullsRequest) -> pb.PullList:
        return list_message(self._feature.pulls(recent=request.recent))

    def WatchPulls(self, request: pb.WatchPullsRequest) -> AsyncIterator[bytes]:
        return self._feature.watchers.watch()

    async def CancelPull(self, request: pb.CancelPullRequest) -> pb.Pull:
        try:
            return pull_message(await self._feature.cancel(request.id))
        except UserError as error:
            raise Refusal(Code.NOT_FOUND, str(error)) from None

    async def PullImages(self, request: pb.PullImagesRequest) -> AsyncIterator[pb.PullList]:
        frames = self._feature.pull_ahead(
            request.images, serial=request.serial, if_not_present=request.if_not_present
        )
        async with aclosing(frames):
            async for frame in frames:
                yield list_message(frame)
