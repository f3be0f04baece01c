"""Good documents, damaged at random. Quantities, durations and references are fuzzed in tests/policy."""

import json

from criproxy.core.subject import Pod, Subject
from criproxy.features.faults.policy import Fault
from criproxy.policy.files import Source
from criproxy.policy.load import PolicyError
from criproxy.runtimes.containerd import manifest
from criproxy.runtimes.progress import Progress
from tests.policy.samples import parse
from tests.security.garbage import Garbage
from tests.soak.policies import document

INDEX, MANIFEST, CONFIG, LOWER, UPPER = (f"sha256:{digit * 64}" for digit in "12345")
DOCUMENTS = {
    INDEX: {"manifests": [{"digest": MANIFEST, "platform": {"architecture": "amd64", "os": "linux"}}]},
    MANIFEST: {
        "config": {"digest": CONFIG, "size": 10},
        "layers": [{"digest": LOWER, "size": 100}, {"digest": UPPER, "size": 200}],
    },
    CONFIG: {"rootfs": {"diff_ids": [LOWER, UPPER]}},
}

MATCH = {
    "images": ["registry.example/*"],
    "selector": {
        "matchLabels": {"app": "web"},
        "matchExpressions": [
            {"key": "tier", "operator": "In", "values": ["a", "b"]},
            {"key": "example.org/spared", "operator": "DoesNotExist"},
        ],
    },
}


def test_a_damaged_selector_is_refused_or_gives_an_answer():
    garbage, outcomes = Garbage(1), set()
    subject = Subject(Pod("prod", "web", "1", {"app": "web", "tier": "a"}), images=("registry.example/a:1",))
    policy = json.dumps(document("Fault", "f", delay="1s", match="MATCH")).encode()
    for _ in range(400):
        data = policy.replace(b'"MATCH"', garbage.json(json.dumps(MATCH).encode()))
        try:
            (fault,) = parse([Source("fault.yaml", data)]).of(Fault)
        except PolicyError as error:
            outcomes.add("refused" if "fault.yaml" in str(error) else str(error))
        else:
            outcomes.add(fault.spec.match.matches(subject))
    assert outcomes == {"refused", True, False}


def test_damaged_documents_give_a_plausible_manifest_or_none():
    garbage, totals = Garbage(1), set()
    for _ in range(3000):
        blobs = {digest: json.dumps(value).encode() for digest, value in DOCUMENTS.items()}
        for digest in garbage.sample(list(blobs), garbage.randint(1, 3)):
            blobs[digest] = garbage.json(blobs[digest])
        documents = {digest: manifest.parse(data) for digest, data in blobs.items()}
        if (found := next(iter(manifest.find_manifests(documents, "amd64")), None)) is None:
            totals.add(None)
            continue
        assert all(digest.startswith("sha256:") and size >= 0 for digest, size in found.layers), blobs
        assert len(manifest.chain_ids(documents[CONFIG], found)) in (0, len(found.layers)), blobs
        totals.add(Progress(found.layers).bytes_total)
    assert {None, 100, 200, 300} <= totals
