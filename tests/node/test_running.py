import json

import pytest

from criproxy.node import running

DEFAULT = {
    "memory.available": "100Mi",
    "nodefs.available": "10%",
    "nodefs.inodesFree": "5%",
    "imagefs.available": "15%",
    "imagefs.inodesFree": "5%",
}
OWN = {"nodefs.available": "1Gi"}
MERGE = {"mergeDefaultEvictionSettings": True}
HARD, SERIAL, MOST = "evictionHard", "serializeImagePulls", "maxParallelImagePulls"


@pytest.fixture
def start(folder, monkeypatch):
    monkeypatch.setattr(running, "PROC", folder / "proc")

    def start(*arguments, name="kubelet"):
        (process := folder / "proc/7").mkdir(parents=True, exist_ok=True)
        (folder / "proc/stat").write_text("cpu\nbtime 1000\n")
        (process / "stat").write_text(f"7 ({name}) " + "0 " * 30)
        (process / "status").write_text(f"Name: {name}\nUid: 0 0 0 0\nCapEff: 1ffffffffff\n")
        (process / "cmdline").write_text("\0".join([name, *arguments]))
        return running.running_kubelet()

    return start


@pytest.mark.parametrize(
    ("config", "drop_in", "flags", "name", "value"),
    [
        ({}, {}, [], HARD, DEFAULT),
        (None, {}, [], HARD, {}),
        ({HARD: {}}, {}, [], HARD, {}),
        ({HARD: OWN}, {}, [], HARD, OWN),
        ({HARD: OWN} | MERGE, {}, [], HARD, DEFAULT | OWN),
        ({HARD: OWN}, MERGE, [], HARD, OWN),
        ({}, {HARD: OWN}, [], HARD, DEFAULT | OWN),
        ({}, {HARD: None}, [], HARD, {}),
        ({HARD: OWN}, {HARD: {"nodefs.available": None}}, [], HARD, {}),
        (MERGE, {}, ["--eviction-hard=nodefs.available<1Gi"], HARD, OWN),
        ({}, {}, ["--eviction-hard="], HARD, {}),
        ({}, {}, ["--eviction-soft=a<1", "--eviction-soft", "b < 2"], "evictionSoft", {"a": "1", "b": "2"}),
        ({}, {}, [], "imageGCHighThresholdPercent", 85),
        ({}, {}, ["--image-gc-high-threshold=70"], "imageGCHighThresholdPercent", 70),
        ({}, {}, [], SERIAL, True),
        (None, {}, [], SERIAL, True),
        ({MOST: 1}, {}, [], SERIAL, True),
        ({MOST: 2}, {}, [], SERIAL, False),
        ({MOST: 2}, {MOST: None}, [], SERIAL, False),
        ({}, {MOST: 2, SERIAL: None}, [], SERIAL, False),
        ({}, {}, ["--serialize-image-pulls=false"], SERIAL, False),
        ({}, {}, [], MOST, None),
    ],
)
def test_a_setting_is_what_the_kubelet_uses(folder, start, config, drop_in, flags, name, value):
    (folder / "k.yaml").write_text(json.dumps(config))
    (folder / "k.d").mkdir()
    (folder / "k.d/1.conf").write_text(json.dumps(drop_in))
    files = [f"--config-dir={folder}/k.d"] + [f"--config={folder}/k.yaml"] * (config is not None)
    assert start(*files, *flags)[name].value == value


def test_another_program_is_no_kubelet(start):
    assert start(name="sleep") is None
