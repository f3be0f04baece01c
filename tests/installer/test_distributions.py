"""`install --root`, a first boot, `doctor` and `uninstall` on each distribution's files."""

import pytest
import yaml

from criproxy.core.errors import UserError
from tests.installer.conftest import DROP_IN, OUR_FLAGS, Machine
from tests.installer.distributions import ETC, RANCHER, UNSUPPORTED, WITH_A_UNIT
from tests.node.conftest import FolderNode

PULL_CHECKS = ("serialize-image-pulls", "registry-pull-qps", "max-parallel-image-pulls")


def lay(machine, files):
    for path, text in files.items():
        machine.write(path, text)


def files_of(machine):
    return {
        path.relative_to(machine.folder): it for path, it in machine.snapshot().items() if it[0] is not True
    }


def severities(machine):
    return {finding["check"]: finding["severity"] for finding in FolderNode(machine.folder).doctor()}


@pytest.fixture(params=[*WITH_A_UNIT, *RANCHER])
def booted(request, tmp_path):
    """A machine with criproxy, the same one without, and what is expected of it."""
    distribution = (WITH_A_UNIT | RANCHER)[request.param]
    ours, plain = Machine(tmp_path / "ours"), Machine(tmp_path / "plain")
    lay(ours, distribution.image)
    ours.install()
    lay(ours, distribution.boot)
    ours.installer().follow_kubelet()
    lay(plain, distribution.image | distribution.boot)
    return ours, plain, distribution


def test_the_daemon_gets_the_kubelets_own_settings(booted):
    ours, _, expected = booted
    names = ("runtime-endpoint", "kubeconfig", "node-name", "image-endpoint")
    assert tuple(map(ours.setting, names)) == expected[2:]


def test_the_doctor_finds_the_kubelet_pointed_and_parallel(booted):
    ours, plain, _ = booted
    found = severities(ours)
    if ours.setting("image-endpoint"):  # the link is made when the units start
        ours.path("/run/criproxy").mkdir(parents=True)
        ours.path("/run/criproxy/images.sock").symlink_to("criproxy.sock")
        found = severities(ours)
    assert (found["kubelet-endpoint"], found["kubelet-pulls"]) == ("ok", "ok")
    assert severities(plain)["kubelet-endpoint"] == "error"


def test_uninstall_leaves_the_files_as_they_would_have_been(booted):
    ours, plain, _ = booted
    ours.installer().uninstall()
    assert files_of(ours) == files_of(plain)


@pytest.mark.parametrize("booted", WITH_A_UNIT, indirect=True)
def test_the_kubelet_keeps_its_own_program_and_flags(booted):
    ours, plain, _ = booted
    command = ours.command("kubelet")
    assert (command[:-4], command[-2:]) == (plain.command("kubelet"), OUR_FLAGS[2:])
    assert all("=unix:///run/criproxy/" in flag for flag in command[-4:-2])


@pytest.mark.parametrize(("booted", "unit"), [("k3s", "k3s"), ("RKE2", "rke2-agent")], indirect=["booted"])
def test_k3s_and_rke2_are_told_in_their_own_settings(booted, unit):
    ours, plain, _ = booted
    settings = yaml.safe_load(
        ours.read(f"/etc/rancher/{unit.partition('-')[0]}/config.yaml.d/zz-criproxy.yaml")
    )
    assert settings == {"kubelet-arg+": [flag[2:] for flag in OUR_FLAGS]}
    assert ours.command(unit) == plain.command(unit)
    assert "After=criproxy.service" in ours.read(f"{ETC}/{unit}.service.d/zz-criproxy.conf")
    assert not ours.path(DROP_IN.parent).exists()


def test_what_k3s_keeps_in_no_file_is_unknown(bare):
    lay(bare, RANCHER["k3s"].image)
    found = severities(bare)
    assert [found[check] for check in PULL_CHECKS] == ["skipped"] * 3


@pytest.mark.parametrize(("files", "words"), UNSUPPORTED.values(), ids=UNSUPPORTED)
def test_any_other_node_is_left_alone_and_its_settings_are_unknown(bare, files, words):
    lay(bare, files)
    before = bare.snapshot()
    with pytest.raises(UserError, match=words):
        bare.install()
    assert bare.snapshot() == before
    about_it = [
        f for f in FolderNode(bare.folder).doctor() if f["check"] in (*PULL_CHECKS, "kubelet-endpoint")
    ]
    assert [(f["severity"], "unknown" in f["message"]) for f in about_it] == [("skipped", True)] * 4
