"""Marks kept images as pinned in the runtime's lists, which is what makes the kubelet spare them.

Nothing is written to the runtime. So it works with any, and no pin can outlast its policy or criproxy.
"""

from collections.abc import Callable, Collection

from criproxy.cri.client import decode
from criproxy.cri.images import is_short, normalise, repository_of
from criproxy.cri.v1 import cri_pb2 as cri

LISTS = ("ListImages", "StreamImages")

ImageTest = Callable[[cri.Image], bool]


def is_among(references: Collection[str], *, any_registry: bool = False) -> ImageTest:
    """With `any_registry`, a short name is that of an image from wherever the runtime found it."""
    names = set(map(_name, references))
    short = (each for each in references if any_registry and is_short(each))
    ends = tuple("/" + _name(f"localhost/{each}").partition("/")[2] for each in short)
    return lambda image: any(
        name in names or name.endswith(ends) for name in map(_name, [*image.repo_tags, *image.repo_digests])
    )


def _name(reference: str) -> str:
    """Beside a digest, a tag means nothing."""
    _, at, digest = reference.partition("@")
    return f"{repository_of(reference)}@{digest}" if at else normalise(reference)


async def pin(is_kept: ImageTest, message: bytes) -> bytes:
    """A stream's messages have the shape of the list."""
    listing = decode(cri.ListImagesResponse, message) or cri.ListImagesResponse()
    kept = [image for image in listing.images if is_kept(image)]
    for image in kept:
        image.pinned = True
    return listing.SerializeToString() if kept else message
