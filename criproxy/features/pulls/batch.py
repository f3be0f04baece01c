"""`criproxy pull`: pulls that no pod has asked for yet. They pass through the chain like the kubelet's."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace

from criproxy.core.errors import UserError
from criproxy.core.text import safe
from criproxy.cri.v1 import cri_pb2 as cri
from criproxy.features.base import Context
from criproxy.features.pulls.ahead.access import Access
from criproxy.features.pulls.ahead.fetch import fetch
from criproxy.features.pulls.transfer import image_id
from criproxy.features.pulls.view import PRESENT, PullView, State

MAX_IMAGES = 1000
MAX_REFERENCE_LENGTH = 512


class Batch:
    def __init__(
        self, context: Context, access: Access, images: Sequence[str], find: Callable[[str], PullView | None]
    ) -> None:
        """`find` gives a live or recent pull by its ID."""
        _check(images)
        self._context = context
        self._find = find
        self._access = access
        #: The notes of each image's calls, which name its pull.
        self._notes: dict[str, dict[str, str]] = {image: {} for image in images}
        self._ended: dict[str, PullView] = {}

    async def run(self, *, serial: bool, if_not_present: bool) -> None:
        """One image's failure doesn't stop the others."""
        if serial:
            for image in self._notes:
                await self._pull(image, if_not_present)
        else:
            await asyncio.gather(*(self._pull(image, if_not_present) for image in self._notes))

    def views(self, live: Callable[[str], PullView | None]) -> list[PullView]:
        """One for each image, in the order given. `live` takes an ID, or the image of a held pull."""
        return [
            self._ended.get(image)
            or live(notes.get("pull", image))
            or PullView(id="", image=safe(image), state=State.QUEUED, waiting_for="its turn")
            for image, notes in self._notes.items()
        ]

    async def _pull(self, image: str, if_not_present: bool) -> None:
        view = PullView(id="", image=safe(image), state=State.DONE, result=PRESENT)
        if not (if_not_present and await image_id(self._context, image)):
            credentials, notes = await self._access.credentials(image), self._notes[image]
            credentials.found.append(cri.AuthConfig())  # the runtime may have some of its own
            request = cri.PullImageRequest(image=cri.ImageSpec(image=image))
            error = await fetch(request, credentials, self._context.dispatch, notes)
            view = self._find(notes.get("pull", "")) or replace(view, result="success")
            if error:  # it may be a fault's doing, or a refusal
                result = view.result if view.state is State.FAILED else "error"
                view = replace(view, state=State.FAILED, result=result, error=error.message)
        self._ended[image] = view


def _check(images: Sequence[str]) -> None:
    if not 0 < len(images) <= MAX_IMAGES:
        raise UserError(f"give from 1 to {MAX_IMAGES} images, not {len(images)}")
    for image in images:
        if not 0 < len(image) <= MAX_REFERENCE_LENGTH or " " in image or not image.isprintable():
            raise UserError(
                f'"{safe(image, 80)}" is no image reference; write one like registry.example/app:1, '
                f"of at most {MAX_REFERENCE_LENGTH} characters"
            )
