from pathlib import Path

from criproxy.node.units import expand_command, in_force, read_service
from tests.installer.conftest import bare

__all__ = ["bare"]


def values(machine, planned=None):
    return [line.value for line in in_force(read_service(machine.root, "a.service", planned or {}), "Key")]


def test_drop_ins_apply_by_name_and_etc_hides_the_packages_own(bare):
    bare.write("/lib/systemd/system/a.service", "[Unit]\nKey=elsewhere\n[Service]\nKey=unit")
    bare.write("/lib/systemd/system/a.service.d/20.conf", "[Service]\nKey=twenty")
    bare.write("/lib/systemd/system/a.service.d/30.conf", "[Service]\nKey=hidden")
    bare.write("/lib/systemd/system/a.service.d/40.conf", "[Service]\nKey=masked")
    bare.write("/etc/systemd/system/a.service.d/10.conf", "[Service]\n Key = ten ")
    bare.write("/etc/systemd/system/a.service.d/30.conf", "[Service]\nKey=thirty")
    bare.write("/etc/systemd/system/a.service.d/50.conf.old", "[Service]\nKey=ignored")
    bare.path("/etc/systemd/system/a.service.d/40.conf").symlink_to("/dev/null")
    assert values(bare) == ["unit", "ten", "twenty", "thirty"]

    folder = Path("/etc/systemd/system/a.service.d")
    planned = {folder / "15.conf": "[Service]\nKey=\nKey=new", folder / "30.conf": None}
    assert values(bare, planned) == ["new", "twenty", "hidden"]


def test_variables_come_from_files_first_and_split_unless_in_braces(bare):
    bare.write("/env", 'A="from file"\n')
    unit = '[Service]\nEnvironmentFile=/env\nEnvironmentFile=-/absent\nEnvironment=A=unit "B=x y"\n'
    bare.write("/etc/systemd/system/a.service", unit)
    lines = read_service(bare.root, "a.service", {})
    assert expand_command(bare.root, lines, "p $A $UNSET --b=${B}") == ["p", "from", "file", "--b=x y"]
