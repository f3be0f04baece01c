import hashlib

import pytest

from criproxy.runtimes.containerd.manifest import chain_ids, find_manifests, parse


def digest(text):
    return "sha256:" + hashlib.sha256(text.encode()).hexdigest()


def manifest(*sizes):
    return {
        "config": {"digest": digest("c")},
        "layers": [{"digest": digest(str(n)), "size": n} for n in sizes],
    }


@pytest.mark.parametrize(("machine", "size"), [("amd64", 3), ("386", 2), ("riscv64", 2)])
def test_of_several_manifests_the_machines_own_is_taken_and_never_an_attestation(machine, size):
    names = {"unknown": 1, "386": 2, "amd64": 3}
    documents = {name: manifest(n) for name, n in names.items()}
    documents["index"] = {
        "manifests": [{"digest": name, "platform": {"architecture": name}} for name in names]
    }
    assert find_manifests(documents, machine)[0].layers == ((digest(str(size)), size),)


@pytest.mark.parametrize(
    "document",
    [
        {},
        {"fsLayers": [{"blobSum": digest("schema 1")}]},
        {"manifests": [None], "layers": 5},
        {"manifests": [{"digest": [], "platform": 1}]},
        manifest(-1),
        manifest(1.5),
        manifest(True),
        manifest(2**70),
        manifest(*range(2000)),
        manifest(1) | {"config": {"digest": "\x1b[2J"}},
    ],
)
def test_what_is_not_understood_gives_no_size(document):
    assert find_manifests({"a": document}) == []


@pytest.mark.parametrize("data", [b"", b"\x1f\x8b\x08", b"[1]", b"[" * 100_000, b'{"a": "\xff"}'])
def test_other_blobs_are_no_documents(data):
    assert parse(data) == {}


def test_a_snapshot_is_named_by_its_layer_and_all_below():
    [found] = find_manifests({"a": manifest(1, 2)})
    config = {"rootfs": {"diff_ids": [digest("x"), digest("y")]}}
    assert chain_ids(config, found) == (digest("x"), digest(f"{digest('x')} {digest('y')}"))
    assert chain_ids({"rootfs": {"diff_ids": [digest("x")]}}, found) == chain_ids({"rootfs": 1}, found) == ()
