"""Marks kept images as pinned in the runtime's lists, which is what makes the kubelet spare them.

Nothing is written to the runtime. So it works with any, and no pin can outlast its policy or criproxy.
"""

from collections.abc import Callable, Collection

from criproxy.cri.client import decode
from criproxy.cri.images import is_short, stored_name
from criproxy.cri.v1 import cri_pb2 as cri

ImageTest = Callable[[cri.Image], bool]


def is_among(references: Collection[str], *, any_registry: bool = False) -> ImageTest:
    """With `any_registry`, a short name is that of an image from wherever the runtime found it."""
    names = set(map(stored_name, references))
    short = (each for each in references if any_registry and is_short(each))
    ends = tuple("/" + stored_name(f"localhost/{each}").partition("/")[2] for each in short)
    return lambda image: any(
        name in names or name.endswith(ends)
        for name in map(stored_name, [*image.repo_tags, *image.repo_digests])
    )


def pin(is_kept: ImageTest, message: bytes) -> bytes:
    """A stream's messages have the shape of the list."""
    listing = decode(cri.ListImagesResponse, message) or cri.ListImagesResponse()
    kept = [image for image in listing.images if is_kept(image)]
    for image in kept:
        image.pinned = True
    return listing.SerializeToString() if kept else message
