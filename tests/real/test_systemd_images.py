"""The second socket, which a kubelet with a separate image service dials."""

from criproxy.service.bypass import IMAGES_SOCKET
from criproxy.testing import FakeKubelet, SimulatedRuntime
from tests.real.test_systemd import KUBELET, answers, booted, install  # noqa: F401
from tests.waiting import wait_for


def test_it_answers_in_every_mode_and_after_its_own_restart(booted):  # noqa: F811
    def serves():
        with FakeKubelet(booted.listen.with_name(IMAGES_SOCKET.name)) as kubelet:
            return answers(kubelet)

    with SimulatedRuntime(booted.dir / "images.sock") as images:
        booted.write(
            KUBELET, f"[Service]\nExecStart=/bin/kubelet --image-service-endpoint={images.endpoint}\n"
        )
        for mode in ("--fail-open", "--fail-closed", "--fail-open"):
            install(booted, mode)
            wait_for(serves, mode)
        pid = booted.main_pid()
        booted.systemctl("restart", "criproxy-images.socket")
        booted.wait_for_proxy(after_pid=pid)
        wait_for(serves)

        booted.installation.lose_packages()
        booted.crash()
        wait_for(booted.is_bypassed)
        wait_for(serves, "the bypass")
        # A rollback to 0.2.0 starts a socket of this name, which systemd refuses while the service runs.
        assert booted.show("ActiveState", "criproxy-bypass-images.service") == "inactive"
