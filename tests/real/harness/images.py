"""Runnable test images, written straight into the registry's storage: an upload would hash them all again."""

import functools
import hashlib
import io
import json
import platform
import random
import subprocess
import tarfile
import tempfile
import zlib
from dataclasses import dataclass
from pathlib import Path

from tests.real.harness.programs import find_program

MIB = 2**20
OCI = "application/vnd.oci.image"
ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())
FOREIGN_ARCHITECTURE = "s390x"
IDLE = ["sh", "-c", "trap 'exit 0' TERM; sleep 2147483 & wait"]


@dataclass(frozen=True)
class Blob:
    media_type: str
    digest: str
    size: int
    diff_id: str = ""  # of a layer: the digest of its uncompressed bytes

    def descriptor(self):
        return {"mediaType": self.media_type, "digest": self.digest, "size": self.size}


@dataclass(frozen=True)
class Image:
    """`manifest`, `config` and `layers` are those of this machine's architecture."""

    reference: str
    repository: str
    manifest: Blob
    config: Blob
    layers: tuple[Blob, ...]
    index: Blob | None

    @property
    def layer_bytes(self):
        return sum(layer.size for layer in self.layers)

    def __str__(self):
        return self.reference


@functools.cache
def _busybox_archive():
    program = find_program("busybox")
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w", dereference=True) as tar:
        tar.add(program, "bin/busybox")
        for applet in subprocess.check_output([program, "--list"], text=True).split():
            if applet != "busybox":
                link = tarfile.TarInfo(f"bin/{applet}")
                link.type, link.linkname = tarfile.SYMTYPE, "busybox"
                tar.addfile(link)
        scratch = tarfile.TarInfo("tmp")
        scratch.type, scratch.mode = tarfile.DIRTYPE, 0o1777
        tar.addfile(scratch)
    return archive.getvalue()


def _filler_archive(name, size):
    """A tar file in pieces, so that no layer is ever whole in memory."""
    entry = tarfile.TarInfo(f"data/{hashlib.sha256(name.encode()).hexdigest()[:12]}")
    entry.size = size
    yield entry.tobuf()
    block = random.Random(name).randbytes(min(size, MIB))
    for offset in range(0, size, MIB):
        yield block[: size - offset]
    yield bytes(-size % tarfile.BLOCKSIZE + 2 * tarfile.BLOCKSIZE)


class ImageStore:
    def __init__(self, root):
        self._root = root / "docker/registry/v2"
        self._root.mkdir(parents=True)
        self._layers = {}

    def add(self, host, name, layers, multi_arch, busybox):
        repository, _, tag = name.partition(":")
        tag = tag or "1"
        name = f"{repository}:{tag}"
        blobs = [self._layer("busybox", [_busybox_archive()])] if busybox else []
        for position, layer in enumerate(layers):
            label, mib = layer if isinstance(layer, tuple) else (f"{name}#{position}", layer)
            blobs.append(self._layer((label, mib), _filler_archive(label, int(mib * MIB))))
        manifest, config = self._manifest(repository, name, ARCHITECTURE, blobs)
        index = self._index(repository, name, manifest) if multi_arch else None
        self._link(repository, f"_manifests/tags/{tag}/current", index or manifest)
        return Image(f"{host}/{name}", repository, manifest, config, tuple(blobs), index)

    def _index(self, repository, name, native):
        """The foreign image comes first and has another size, so a reader that takes the wrong one shows."""
        layer = self._layer("foreign", _filler_archive("foreign", 12345))
        foreign, _ = self._manifest(repository, name, FOREIGN_ARCHITECTURE, [layer])
        manifests = [
            manifest.descriptor() | {"platform": {"os": "linux", "architecture": architecture}}
            for manifest, architecture in ((foreign, FOREIGN_ARCHITECTURE), (native, ARCHITECTURE))
        ]
        return self._revision(repository, f"{OCI}.index.v1+json", manifests=manifests)

    def _manifest(self, repository, name, architecture, layers):
        settings = {
            "os": "linux",
            "architecture": architecture,
            "config": {"Cmd": IDLE, "Env": ["PATH=/bin"], "Labels": {"image": name}},  # an ID of its own
            "rootfs": {"type": "layers", "diff_ids": [layer.diff_id for layer in layers]},
        }
        config = self._document(f"{OCI}.config.v1+json", settings)
        for blob in (config, *layers):
            self._link(repository, f"_layers/{blob.digest.replace(':', '/')}", blob)
        parts = {"config": config.descriptor(), "layers": [layer.descriptor() for layer in layers]}
        return self._revision(repository, f"{OCI}.manifest.v1+json", **parts), config

    def _revision(self, repository, media_type, **fields):
        blob = self._document(media_type, {"schemaVersion": 2, "mediaType": media_type, **fields})
        self._link(repository, f"_manifests/revisions/{blob.digest.replace(':', '/')}", blob)
        return blob

    def _document(self, media_type, value):
        return Blob(media_type, *self._store([json.dumps(value).encode()]))

    def _layer(self, key, archive):
        plain = hashlib.sha256()

        def gzipped():
            packer = zlib.compressobj(level=0, wbits=31)  # stored, so the size is the one asked for
            for piece in archive:
                plain.update(piece)
                yield packer.compress(piece)
            yield packer.flush()

        if key not in self._layers:
            digest, size = self._store(gzipped())
            self._layers[key] = Blob(f"{OCI}.layer.v1.tar+gzip", digest, size, f"sha256:{plain.hexdigest()}")
        return self._layers[key]

    def _store(self, pieces):
        digest, size = hashlib.sha256(), 0
        with tempfile.NamedTemporaryFile(dir=self._root, delete=False) as file:
            for piece in pieces:
                digest.update(piece)
                size += file.write(piece)
        folder = self._root / "blobs/sha256" / digest.hexdigest()[:2] / digest.hexdigest()
        folder.mkdir(parents=True, exist_ok=True)
        Path(file.name).replace(folder / "data")
        return f"sha256:{digest.hexdigest()}", size

    def _link(self, repository, place, blob):
        folder = self._root / "repositories" / repository / place
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "link").write_text(blob.digest)
