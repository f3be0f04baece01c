"""What is far away: the images that can be pulled, and the link that their layers cross."""

import asyncio
import hashlib
import json
import math
import platform
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import accumulate

from criproxy.relay.call import CallError

DEFAULT_LAYER_BYTES = 2**20

_OCI = "application/vnd.oci.image"
_ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())
_TICK_SECONDS = 0.02


def digest_of(data: bytes) -> str:
    return "sha256:" + hashlib.sha256(data).hexdigest()


@dataclass(frozen=True, slots=True)
class Blob:
    media_type: str
    digest: str
    size: int
    #: None for a layer, which has a size but no bytes.
    data: bytes | None = field(default=None, repr=False)

    @classmethod
    def layer(cls, name: str, size: int) -> "Blob":
        return cls(f"{_OCI}.layer.v1.tar+gzip", digest_of(f"{name} {size}".encode()), size)

    @classmethod
    def document(cls, kind: str, **content: object) -> "Blob":
        media_type = f"{_OCI}.{kind}.v1+json"
        if kind != "config":
            content = {"schemaVersion": 2, "mediaType": media_type, **content}
        data = json.dumps(content).encode()
        return cls(media_type, digest_of(data), len(data), data)

    def descriptor(self) -> dict[str, object]:
        return {"mediaType": self.media_type, "digest": self.digest, "size": self.size}


@dataclass(frozen=True, slots=True)
class Image:
    #: In the order of a pull: the index if there is one, the manifest, the config.
    documents: tuple[Blob, ...]
    layers: tuple[Blob, ...]
    #: The names of the snapshots that the layers unpack to.
    chain_ids: tuple[str, ...]

    @classmethod
    def build(cls, reference: str, layers: Sequence[Blob], multi_arch: bool = False) -> "Image":
        diff_ids = [digest_of(layer.digest.encode()) for layer in layers]
        here = {"architecture": _ARCHITECTURE, "os": "linux"}
        rootfs = {"type": "layers", "diff_ids": diff_ids}
        config = Blob.document("config", **here, config={"Labels": {"name": reference}}, rootfs=rootfs)
        descriptors = [layer.descriptor() for layer in layers]
        manifest = Blob.document("manifest", config=config.descriptor(), layers=descriptors)
        documents = [manifest, config]
        if multi_arch:
            foreign = Blob.document("manifest", config=config.descriptor(), layers=[])
            manifests = [
                foreign.descriptor() | {"platform": {"architecture": "mips64le", "os": "linux"}},
                manifest.descriptor() | {"platform": here},
            ]
            documents.insert(0, Blob.document("index", manifests=manifests))
        chain_ids = accumulate(diff_ids, lambda parent, diff_id: digest_of(f"{parent} {diff_id}".encode()))
        return cls(tuple(documents), tuple(layers), tuple(chain_ids))

    @property
    def id(self) -> str:
        return self.documents[-1].digest

    @property
    def blobs(self) -> tuple[Blob, ...]:
        return self.documents + self.layers


@dataclass(frozen=True, slots=True)
class Offer:
    """An image, and how its registry treats those who ask for it."""

    image: Image
    credentials: tuple[str, str] | None = None
    error: CallError | None = None
    resumable: bool = True
    resolve_seconds: float = 0.0
    unpack_seconds: float = 0.0


class Link:
    """Downloads share its rate evenly."""

    def __init__(self) -> None:
        self.bytes_per_second = math.inf
        self.bytes_carried = 0
        self._downloads = 0

    @contextmanager
    def download(self) -> Iterator[None]:
        self._downloads += 1
        try:
            yield
        finally:
            self._downloads -= 1

    async def carry(self, wanted_bytes: int) -> int:
        """Wait a moment inside `download`, and return how many of the wanted bytes came."""
        share = self.bytes_per_second / self._downloads
        started = time.monotonic()
        # A slow link waits for a whole byte, unless its rate changes.
        while True:
            await asyncio.sleep(min(_TICK_SECONDS, wanted_bytes / share) if share else _TICK_SECONDS)
            if (current := self.bytes_per_second / self._downloads) == 0 or share == 0:
                share, started = current, time.monotonic()
            elif (count := int(min(wanted_bytes, current * (time.monotonic() - started)))) > 0:
                self.bytes_carried += count
                return count
