import json

import pytest

from criproxy.node import running
from criproxy.node.kubelet import parse_flags
from criproxy.node.root import Root
from tests.installer.conftest import Machine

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


@pytest.fixture
def machine(folder, monkeypatch):
    monkeypatch.setattr(running, "ROOT", Root(folder))
    return Machine(folder)


@pytest.mark.parametrize("words", [["sleep"], ["k3s", "kubectl", "logs", "server"], ["k3s", "init"]])
def test_another_program_is_no_kubelet(machine, start, words):
    assert start(*words[1:], name=words[0]) is None


def test_where_the_process_is_closed_to_us_its_unit_tells_of_it(machine, start):
    unit = "[Service]\nUser=root\nWorkingDirectory=/srv\nEnvironment=ZONE=2\nExecStart=/bin/start.sh"
    machine.write("/etc/systemd/system/kubelet.service", unit)
    machine.write("/srv/k.yaml", "imageGCHighThresholdPercent: 50")
    kubelet = start("--config=k.yaml")
    assert kubelet["imageGCHighThresholdPercent"].value == 50
    assert kubelet.process.variables.items() >= {("HOME", "/root"), ("ZONE", "2")}


@pytest.mark.parametrize(("product", "name"), [("k3s", "k3s-agent"), ("rke2", "rke2")])
@pytest.mark.parametrize("has_unit", [False, True])
def test_the_kubelet_is_found_inside_k3s_and_rke2(machine, start, product, name, has_unit):
    flag = "--kubelet-arg=root-dir=/data"
    if has_unit:
        machine.write(
            f"/etc/systemd/system/{product}-agent.service", f"[Service]\nExecStart={product} agent {flag}"
        )
    machine.write(
        f"/var/lib/rancher/{product}/agent/etc/kubelet.conf.d/00.conf", json.dumps({HARD: OWN, SERIAL: False})
    )
    machine.write("/var/lib/rancher/credentialprovider/bin/cloud")
    machine.write(config := "/var/lib/rancher/credentialprovider/config.yaml")
    kubelet = start("agent", *[flag] * (not has_unit), name=name)
    assert (kubelet[HARD].value, kubelet[SERIAL].value) == (OWN, False)
    flags = parse_flags(kubelet.process.arguments)
    assert (flags["root-dir"], flags["image-credential-provider-config"]) == ("/data", config)
