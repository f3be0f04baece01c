"""Manifests come from registries, which anyone can run."""

import json

from criproxy.pulls import manifest
from criproxy.pulls.progress import Progress
from tests.security.garbage import Garbage

INDEX, MANIFEST, CONFIG, LOWER, UPPER = (f"sha256:{digit * 64}" for digit in "12345")
DOCUMENTS = {
    INDEX: {"manifests": [{"digest": MANIFEST, "platform": {"architecture": "amd64", "os": "linux"}}]},
    MANIFEST: {
        "config": {"digest": CONFIG, "size": 10},
        "layers": [{"digest": LOWER, "size": 100}, {"digest": UPPER, "size": 200}],
    },
    CONFIG: {"rootfs": {"diff_ids": [LOWER, UPPER]}},
}


def test_damaged_documents_give_a_plausible_manifest_or_none():
    garbage, totals = Garbage(1), set()
    for _ in range(3000):
        blobs = {digest: json.dumps(document).encode() for digest, document in DOCUMENTS.items()}
        for digest in garbage.sample(list(blobs), garbage.randint(1, 3)):
            blobs[digest] = garbage.json(blobs[digest])
        documents = {digest: manifest.parse(data) for digest, data in blobs.items()}
        if (found := manifest.find_manifest(documents, "amd64")) is None:
            totals.add(None)
            continue
        assert all(digest.startswith("sha256:") and size >= 0 for digest, size in found.layers), blobs
        assert len(manifest.chain_ids(documents[CONFIG], found)) in (0, len(found.layers)), blobs
        totals.add(Progress(found.layers).bytes_total)
    assert {None, 100, 200, 300} <= totals
