import pytest

from criproxy.core.errors import UserError
from criproxy.installer.setup import Choices
from criproxy.node.proxies import PROXY_FILE, proxy_variables

DROP_IN = "/etc/systemd/system/kubelet.service.d/proxy.conf"
URL = "http://me:CANARY%40$@proxy.invalid:1"
ESCAPED = URL.replace("%", "%%")


def in_force(machine):
    return proxy_variables(machine.root, is_daemon=False)


@pytest.mark.parametrize(
    ("path", "text"),
    [
        (DROP_IN, f'[Service]\nEnvironment="https_proxy={ESCAPED}" NO_PROXY=a,b TOKEN=x'),
        ("/etc/default/kubelet", f"https_proxy='{URL}'\nNO_PROXY=a,b"),
        (
            "/etc/systemd/system.conf.d/p.conf",
            f"[Manager]\nDefaultEnvironment=https_proxy={ESCAPED} NO_PROXY=a,b",
        ),
    ],
)
def test_the_kubelets_proxy_is_taken_and_only_root_sees_its_password(machine, path, text):
    machine.write(path, text)
    before = machine.snapshot()
    machine.installer(dry_run=True).install(Choices())
    assert str(PROXY_FILE) in str(machine.said)
    assert "CANARY" not in str(machine.said)
    machine.install()
    assert in_force(machine) == {"https_proxy": URL, "NO_PROXY": "a,b"}
    written = [
        mode
        for name, (data, mode) in machine.snapshot().items()
        if name not in before and "CANARY" in str(data)
    ]
    assert written == [0o600]
    machine.installer().uninstall()
    assert machine.snapshot() == before


def test_it_follows_at_each_start_of_the_kubelet(machine, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "the-shells")
    machine.install()
    for line, expected in [
        ("Environment=HTTPS_PROXY=one", {"HTTPS_PROXY": "one"}),
        ("ExecStart=\nExecStart=/usr/bin/env HTTPS_PROXY=two kubelet", {"HTTPS_PROXY": "two"}),
        ("Environment=HTTPS_PROXY=one\nUnsetEnvironment=HTTPS_PROXY", {}),
    ]:
        machine.write(DROP_IN, f"[Service]\n{line}")
        machine.start_kubelet()
        assert in_force(machine) == expected
    assert not machine.path(PROXY_FILE).exists()


def test_the_operators_own_variables_win(machine):
    machine.write("/etc/default/kubelet", "HTTPS_PROXY=one\nNO_PROXY=a\nHTTP_PROXY=one")
    machine.write("/etc/criproxy/criproxy.env", "no_proxy=")
    machine.install(variables=("https_proxy=two",))
    assert in_force(machine) == {"https_proxy": "two", "no_proxy": "", "HTTP_PROXY": "one"}


def test_k3s_has_its_variables_in_a_file_beside_its_unit(bare):
    unit = "/etc/systemd/system/k3s.service"
    bare.write(unit, f"[Service]\nEnvironmentFile=-{unit}.env\nExecStart=/usr/local/bin/k3s server")
    bare.write(f"{unit}.env", "HTTPS_PROXY='one'")
    bare.install()
    assert in_force(bare) == {"HTTPS_PROXY": "one"}


def test_a_damaged_copy_is_named_and_not_quoted(machine):
    machine.write(PROXY_FILE, '{"CANARY')
    with pytest.raises(UserError, match=str(PROXY_FILE)) as caught:
        in_force(machine)
    assert "CANARY" not in str(caught.value)
