"""Where CRI-O differs from containerd in ways that criproxy has to know of."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from criproxy.cri.images import is_image_id, is_short, normalise
from criproxy.cri.v1 import cri_pb2 as pb
from criproxy.runtimes.crio.downloads import PREFIX
from criproxy.testing.simulator.content import ContentStore
from criproxy.testing.simulator.images import Images
from criproxy.testing.simulator.registry import Blob, Link

#: Its registries.conf has this for short names.
SEARCHED_REGISTRY = "registry.example"

_folder = ContextVar[Path | None]("folder", default=None)


class CrioImages(Images):
    def __init__(self, store: ContentStore, link: Link, download_dir: Path | None) -> None:
        super().__init__(store, link, leases=False, max_downloads=None)
        self._download_dir = download_dir

    def complete(self, name: str) -> str:
        if is_image_id(name):
            return "sha256:" + name.removeprefix("sha256:")
        return normalise(f"{SEARCHED_REGISTRY}/{name}" if name and is_short(name) else name)

    def _id(self, digest: str) -> str:
        return digest.removeprefix("sha256:")

    async def _pull(self, request: pb.PullImageRequest) -> pb.PullImageResponse:
        with self._own_folder():
            await super()._pull(request)
        image = self.find(request.image.image)
        return pb.PullImageResponse(image_ref=image.repo_digests[0] if image else "")

    def _arrived(self, blob: Blob, offset: int) -> None:
        if folder := _folder.get():
            with (folder / self._id(blob.digest)).open("ab") as file:
                file.truncate(offset)  # it takes no room

    @contextmanager
    def _own_folder(self) -> Iterator[None]:
        folder = self._download_dir and Path(tempfile.mkdtemp(prefix=PREFIX, dir=self._download_dir))
        _folder.set(folder)
        try:
            yield
        finally:
            if folder:
                shutil.rmtree(folder)
