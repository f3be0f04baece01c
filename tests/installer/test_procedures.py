import json
import os
from pathlib import Path

import pytest

from criproxy.core.errors import UserError
from criproxy.installer import files, manifest
from criproxy.installer.setup import Choices, Setup
from tests.installer.conftest import DROP_IN

SERVICE = "/etc/systemd/system/criproxy.service"
BYPASS = "/etc/systemd/system/criproxy-bypass.service"


def test_uninstall_restores_exactly_what_was_there_whatever_came_between(machine):
    machine.write(SERVICE, "an older unit of the operator's own").chmod(0o640)
    machine.path(BYPASS).symlink_to("/dev/null")
    before = machine.snapshot()
    machine.install()
    assert machine.read(BYPASS).startswith("# Written by")
    machine.install(fail_closed=True, images_only=True)
    assert machine.path(BYPASS).is_symlink()
    machine.installer("/opt/next/bin/python").install(Choices(fail_closed=False))
    machine.installer().uninstall()
    assert machine.snapshot() == before


def test_installing_again_changes_nothing_and_keeps_the_choices(machine):
    machine.install(images_only=True, fail_closed=True)
    installed = machine.snapshot()
    machine.install()
    assert machine.snapshot() == installed
    assert "The files are up to date." in machine.said
    assert not machine.path(BYPASS).exists()


def test_a_dry_run_shows_the_files_and_changes_nothing(machine):
    before = machine.snapshot()
    machine.installer(dry_run=True).install(Choices())
    assert "    Type=notify" in "\n".join(machine.said)
    assert machine.snapshot() == before
    machine.install()
    installed = machine.snapshot()
    machine.installer(dry_run=True).uninstall()
    assert f"Would remove {machine.path(SERVICE)}" in machine.said
    assert machine.snapshot() == installed


def test_the_operators_files_and_edits_are_never_lost(machine):
    machine.install()
    machine.write("/etc/criproxy/criproxy.env", "mine")
    machine.write(SERVICE, "first edit")
    machine.install()
    machine.write(SERVICE, "second edit")
    machine.installer().uninstall()
    kept = [f"{SERVICE}.edited-1", f"{SERVICE}.edited-2", "/etc/criproxy/criproxy.env"]
    assert list(map(machine.read, kept)) == ["first edit", "second edit", "mine"]


def test_a_write_that_fails_leaves_things_as_they_were(machine, monkeypatch):
    write = files.write_atomically

    def full_disk(path, *rest):
        if path.name == DROP_IN.name:
            raise OSError(28, "No space left on device")
        write(path, *rest)

    before = machine.snapshot()
    monkeypatch.setattr(files, "write_atomically", full_disk)
    with pytest.raises(UserError, match=r"zz-criproxy\.conf: No space left"):
        machine.install()
    assert machine.snapshot() == before


@pytest.mark.parametrize("text", ["{", json.dumps({"version": 2, "data": {}})])
def test_a_manifest_that_we_cant_read_stops_us(machine, text):
    machine.install()
    machine.write(manifest.PATH, text)
    before = machine.snapshot()
    for procedure in (machine.install, machine.installer().uninstall):
        with pytest.raises(UserError, match=r"install\.json"):
            procedure()
    assert machine.snapshot() == before


def test_a_manifest_of_version_1_stays_readable(bare, monkeypatch):
    owners = []
    monkeypatch.setattr(os, "chown", lambda path, *owner: owners.append(owner))
    bare.write(manifest.PATH, Path(__file__).with_name("install-v1.json").read_text())
    assert manifest.load(bare.root).setup == Setup(Path("/run/crio/crio.sock"), images_only=True)
    bare.write(DROP_IN)
    bare.installer().uninstall()
    assert bare.snapshot()[bare.path(SERVICE)] == (b"old", 0o640)
    assert (0, 0) in owners
    assert os.readlink(bare.path(BYPASS).with_suffix(".socket")) == "/dev/null"
    assert not bare.path(DROP_IN).exists()
    assert not bare.path("/etc/criproxy").exists()


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("/var/lib/kubelet/config.yaml", "imageServiceEndpoint: unix:///run/criproxy/criproxy.sock"),
        (
            "/etc/default/kubelet",
            "KUBELET_EXTRA_ARGS=--container-runtime-endpoint /run/criproxy/criproxy.sock",
        ),
    ],
)
def test_uninstall_refuses_while_the_kubelets_own_settings_name_the_proxy(machine, path, text):
    machine.install()
    machine.write(path, text)
    with pytest.raises(UserError, match=r"point them at /run/containerd/containerd\.sock"):
        machine.installer().uninstall()
    assert machine.path(SERVICE).exists()


def test_an_absolute_link_in_the_root_stays_in_the_root(bare, tmp_path_factory):
    outside = tmp_path_factory.mktemp("outside")
    bare.path(outside).mkdir(parents=True)
    bare.path("/etc").symlink_to(outside)
    bare.install()
    assert list(outside.iterdir()) == []
    assert bare.path(outside / "criproxy/failover.sh").exists()


def test_the_commands(machine, cli):
    before = machine.snapshot()
    cli("install", "--root", machine.folder, "--images-only", "--runtime-endpoint", "unix:///run/own.sock")
    assert "--runtime-endpoint /run/own.sock " in machine.read(SERVICE)
    assert "--container-runtime-endpoint" not in machine.read(DROP_IN)
    cli("uninstall", "--root", machine.folder)
    assert machine.snapshot() == before
    assert "Nothing is installed" in cli("uninstall", "--root", machine.folder).stdout
