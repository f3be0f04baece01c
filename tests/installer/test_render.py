from pathlib import Path

import pytest

from criproxy.core.errors import UserError
from criproxy.installer.setup import Choices
from tests.installer.conftest import DROP_IN, ENDPOINTS, OUR_FLAGS

OWN_KUBELET = "/etc/systemd/system/kubelet.service.d/override.conf"


def test_our_flags_come_after_the_operators(machine):
    own = "--max-pods=7 --container-runtime-endpoint=unix:///run/own.sock"
    machine.write("/etc/default/kubelet", f'# ours\nKUBELET_EXTRA_ARGS="{own}"\n')
    machine.install()
    config = "--config=/var/lib/kubelet/config.yaml"
    assert machine.command("kubelet") == ["/usr/bin/kubelet", config, *own.split(), *OUR_FLAGS]
    assert "$KUBELET_EXTRA_ARGS" in machine.read(DROP_IN)
    assert machine.setting("runtime-endpoint") == machine.command("criproxy-bypass")[-1] == "/run/own.sock"


@pytest.mark.parametrize(
    ("command", "is_understood"),
    [
        ("/opt/kubelet \\\n# why\n  --v=4", True),
        ("-/opt/bin/kubelet-1.34.3 --v=4", True),
        ("@/opt/kubelet its-name --v=4", True),
        ("/usr/bin/env GOGC=50 nice -n -5 kubelet --v=4", True),
        ("/bin/sh -ec 'exec kubelet'", False),
        ("/usr/bin/docker logs -f kubelet", False),
        ("/usr/bin/podman run --rm kubelet:1 /usr/local/bin/kubelet", False),
        ("/usr/bin/env docker attach kubelet", False),
        ("/opt/bin/start-kubelet.sh", False),
        ("/opt/kubelet ; /bin/true", False),
    ],
)
def test_a_command_that_changes_later_is_never_overridden(machine, command, is_understood):
    machine.install()
    machine.write(OWN_KUBELET, f"[Service]\nExecStart=\nExecStart={command}\n")
    started = machine.start_kubelet()
    machine.path(DROP_IN).unlink()
    assert started == machine.command("kubelet") + (OUR_FLAGS if is_understood else [])


@pytest.mark.parametrize(
    ("path", "command", "cause"),
    [
        (DROP_IN.with_name("zzz.conf"), "/opt/kubelet", r"zzz\.conf sets the kubelet's command"),
        (OWN_KUBELET, "/bin/sh -ec 'exec kubelet'", "runs sh, not the kubelet itself"),
    ],
)
def test_a_node_that_isnt_understood_is_left_alone_and_the_operator_is_told(machine, path, command, cause):
    machine.write(path, f"[Service]\nExecStart=\nExecStart={command}\n")
    before = machine.snapshot()
    with pytest.raises(UserError, match=f"{cause}.*--leave-kubelet.*{' '.join(OUR_FLAGS)}"):
        machine.install()
    assert machine.snapshot() == before
    machine.install(points_kubelet=False)
    assert not machine.path(DROP_IN).exists()
    assert f"Give the kubelet these flags yourself: {' '.join(OUR_FLAGS)}" in machine.said


def test_with_no_kubelet_and_no_runtime_it_invents_no_command_and_says_so(bare):
    bare.install()
    assert "ExecStart=" not in bare.read(DROP_IN)
    assert "no kubelet.service" in bare.said[-2]
    assert bare.said[-1].startswith("/run/containerd/containerd.sock doesn't exist")


def test_the_link_and_parallel_pulls_can_be_turned_off_and_stay_so(machine):
    machine.write("/etc/default/kubelet", "KUBELET_EXTRA_ARGS=--kubeconfig /k.conf --hostname-override=Web-1")
    machine.install()
    assert (machine.setting("kubeconfig"), machine.setting("node-name")) == ("/k.conf", "Web-1")
    machine.install(use_kubeconfig=False, parallel_pulls=False)
    machine.install()
    assert (machine.setting("kubeconfig"), machine.start_kubelet()[-2:]) == (None, ENDPOINTS)


def test_a_start_of_the_kubelet_renews_only_what_is_outdated(machine):
    machine.install()
    machine.write("/etc/criproxy/failover.sh", "edited")
    before = machine.snapshot()
    machine.start_kubelet()
    assert machine.snapshot() == before


@pytest.mark.parametrize("named", [None, Path("/run/own.sock")])
def test_the_runtime_follows_the_kubelets_unless_the_operator_named_one(machine, named):
    machine.install(runtime_endpoint=named)
    machine.write("/var/lib/kubelet/config.yaml", "containerRuntimeEndpoint: unix:///run/other.sock")
    machine.start_kubelet()
    assert machine.setting("runtime-endpoint") == str(named or "/run/other.sock")


def test_cri_o_keeps_the_suffix_that_the_kubelet_knows_it_by(machine):
    machine.write("/var/lib/kubelet/config.yaml", "containerRuntimeEndpoint: unix:///var/run/crio/crio.sock")
    machine.install()
    listen = "/run/criproxy/run/crio/crio.sock"
    assert machine.setting("listen") == listen
    assert f"--container-runtime-endpoint=unix://{listen}" in machine.command("kubelet")
    assert f"ListenStream={listen}\n" in machine.read("/etc/systemd/system/criproxy.socket")
    assert machine.command("criproxy-failover")[-1] == listen
    assert machine.command("criproxy-bypass")[-2:] == [listen, "/var/run/crio/crio.sock"]


def test_a_separate_image_service_stays_in_use(machine):
    machine.write("/var/lib/kubelet/config.yaml", "imageServiceEndpoint: unix:///run/lazy.sock")
    machine.install()
    assert "--image-service-endpoint=unix:///run/criproxy/images.sock" in machine.command("kubelet")
    assert (
        machine.setting("image-endpoint")
        == machine.command("criproxy-bypass-for-images")[-1]
        == "/run/lazy.sock"
    )
    assert machine.command("criproxy-bypass")[-1] == "/run/containerd/containerd.sock"
    machine.install(images_only=True)
    assert machine.command("kubelet")[2:] == OUR_FLAGS[1:]
    assert machine.path("/etc/systemd/system/criproxy-images.socket").exists(), "for the running kubelet"
    assert machine.setting("image-endpoint") == machine.command("criproxy-bypass")[-1] == "/run/lazy.sock"
    assert machine.setting("runtime-endpoint") == "/run/containerd/containerd.sock"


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
