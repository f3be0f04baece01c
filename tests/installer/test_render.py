from pathlib import Path

import pytest

from criproxy.core.errors import UserError
from criproxy.installer.setup import Choices
from criproxy.node.kubelet import DROP_IN
from criproxy.node.units import expand_command, in_force, read_service

PROXY = "unix:///run/criproxy/criproxy.sock"
OUR_FLAGS = [f"--container-runtime-endpoint={PROXY}", f"--image-service-endpoint={PROXY}"]
OWN_KUBELET = "/etc/systemd/system/kubelet.service.d/override.conf"


def command(machine, unit):
    lines = read_service(machine.root, f"{unit}.service", {})
    (start,) = in_force(lines, "ExecStart")
    return expand_command(machine.root, lines, start.value)


def flag(machine, name):
    words = command(machine, "criproxy")
    return words[words.index(name) + 1]


def test_our_flags_come_after_the_operators(machine):
    own = "--max-pods=7 --container-runtime-endpoint=unix:///run/own.sock"
    machine.write("/etc/default/kubelet", f'# ours\nKUBELET_EXTRA_ARGS="{own}"\n')
    machine.install()
    config = "--config=/var/lib/kubelet/config.yaml"
    assert command(machine, "kubelet") == ["/usr/bin/kubelet", config, *own.split(), *OUR_FLAGS]
    assert "$KUBELET_EXTRA_ARGS" in machine.read(DROP_IN)
    assert flag(machine, "--runtime-endpoint") == command(machine, "criproxy-bypass")[-1] == "/run/own.sock"


def test_installing_again_follows_a_new_kubelet_command(machine):
    machine.install()
    machine.write(OWN_KUBELET, "[Service]\nExecStart=\nExecStart=/opt/kubelet \\\n# why\n  --v=4\n")
    machine.install()
    assert command(machine, "kubelet") == ["/opt/kubelet", "--v=4", *OUR_FLAGS]


def test_a_drop_in_that_would_win_over_ours_is_refused(machine):
    machine.write(DROP_IN.with_name("zzz.conf"), "[Service]\nExecStart=\nExecStart=/opt/kubelet\n")
    with pytest.raises(UserError, match=r"zzz\.conf sets the kubelet's command"):
        machine.install()


def test_a_shells_command_is_left_alone_and_the_operator_is_told(machine):
    machine.write(OWN_KUBELET, "[Service]\nExecStart=\nExecStart=/bin/sh -ec 'exec kubelet'\n")
    machine.install()
    assert command(machine, "kubelet") == ["/bin/sh", "-ec", "exec kubelet"]
    assert machine.said[-1].endswith(" ".join(OUR_FLAGS))


def test_with_no_kubelet_and_no_runtime_it_assumes_the_usual_and_says_so(bare):
    bare.install()
    assert command(bare, "kubelet") == ["/usr/bin/kubelet", *OUR_FLAGS]
    assert "no kubelet.service" in bare.said[-2]
    assert bare.said[-1].startswith("/run/containerd/containerd.sock doesn't exist")


def test_cri_o_keeps_the_suffix_that_the_kubelet_knows_it_by(machine):
    machine.write("/var/lib/kubelet/config.yaml", "containerRuntimeEndpoint: unix:///var/run/crio/crio.sock")
    machine.install()
    listen = "/run/criproxy/run/crio/crio.sock"
    assert flag(machine, "--listen") == listen
    assert f"--container-runtime-endpoint=unix://{listen}" in command(machine, "kubelet")
    assert command(machine, "criproxy-failover")[-1] == listen
    assert command(machine, "criproxy-bypass")[-2:] == [listen, "/var/run/crio/crio.sock"]


def test_a_separate_image_service_stays_in_use(machine):
    machine.write("/var/lib/kubelet/config.yaml", "imageServiceEndpoint: unix:///run/lazy.sock")
    machine.install()
    assert command(machine, "kubelet")[2:] == OUR_FLAGS[:1]
    machine.install(images_only=True)
    assert command(machine, "kubelet")[2:] == OUR_FLAGS[1:]
    assert flag(machine, "--image-endpoint") == command(machine, "criproxy-bypass")[-1] == "/run/lazy.sock"
    assert flag(machine, "--runtime-endpoint") == "/run/containerd/containerd.sock"


def test_it_never_guesses_between_runtimes_nor_points_the_proxy_at_itself(machine):
    machine.write("/run/crio/crio.sock")
    with pytest.raises(UserError, match="several runtime sockets"):
        machine.install()
    with pytest.raises(UserError, match="the proxy's own"):
        machine.install(runtime_endpoint=Path("/run/criproxy/criproxy.sock"))


def test_spaces_and_percent_signs_are_quoted(machine):
    machine.installer("/opt/100% mine/python").install(Choices(Path("/run/a b.sock")))
    unit = machine.read("/etc/systemd/system/criproxy.service")
    assert 'ExecStart="/opt/100%% mine/python" -P -m criproxy serve ' in unit
    assert ' --runtime-endpoint "/run/a b.sock" ' in unit


@pytest.mark.parametrize("character", ["\n", '"', "'", "\\", "$", "\udcff"])
def test_a_path_that_a_unit_cant_hold_is_refused(machine, character):
    before = machine.snapshot()
    with pytest.raises(UserError, match="use another path"):
        machine.installer(f"/opt/a{character}b/python").install(Choices())
    assert machine.snapshot() == before
