"""The plugin as another project meets it: through its entry point, in a pytest of its own."""

import os
import subprocess
import sys
import textwrap

import pytest

from criproxy.core.endpoints import is_live
from criproxy.testing import FakeKubelet
from tests.waiting import wait_for


@pytest.fixture
def run(pytester):
    def run(code, *options):
        pytester.makepyfile(test_theirs=textwrap.dedent(code))
        return pytester.runpytest_subprocess("-rA", *options, timeout=240)

    return run


def test_a_project_that_does_not_ask_gets_nothing_imported_or_used(run):
    result = run(
        """
        import sys

        def test_undisturbed(request):
            ours = {name for name in sys.modules if name.startswith("criproxy")}
            assert ours == {"criproxy", "criproxy.testing", "criproxy.testing.pytest_plugin"}
            assert not {"grpc", "google.protobuf", "pydantic", "yaml"} & sys.modules.keys()
            assert not [name for name in request.fixturenames if "criproxy" in name]
            plugins = request.config.pluginmanager
            hooks = plugins.get_hookcallers(plugins.get_plugin("criproxy"))
            assert [hook.name for hook in hooks] == ["pytest_addoption"]
        """,
        *("-p", "no:asyncio", "-Werror"),
    )
    result.assert_outcomes(passed=1, warnings=0)


def test_a_fault_that_did_nothing_fails_its_test_and_every_fault_is_disarmed(run, runtime, start_daemon):
    daemon = start_daemon(runtime.endpoint, "--enable-faults")
    daemon.client.faults.apply(
        "{apiVersion: criproxy/v1, kind: Fault, metadata: {name: ours}, spec: {delay: 1ms}}"
    )
    result = run(
        """
        import pytest

        def test_never_fired(criproxy):
            with criproxy.fault("PullImage", error="NotFound", name="idle"):
                pass

        def test_never_entered(criproxy):
            criproxy.fault("PullImage", error="NotFound", name="forgotten")

        def test_caught_for_another_reason(criproxy):
            with pytest.raises(ValueError), criproxy.fault("PullImage", error="NotFound", name="masked"):
                raise ValueError

        def test_own_failure_stays_in_front(criproxy):
            with criproxy.fault("PullImage", error="NotFound"):
                raise KeyError("mine")

        def test_waived(criproxy):
            with criproxy.fault("PullImage", hold=True, required=False):
                pass
            with criproxy.fault("Exec", hold=True) as f:
                f.waive()

        def test_never_left(criproxy):
            criproxy.fault("PullImage", hold=True).__enter__()

        def test_skipped(criproxy):
            with criproxy.fault("PullImage", hold=True):
                pytest.skip()
        """,
        f"--criproxy-admin-socket={daemon.admin_socket}",
    )
    result.assert_outcomes(failed=4, passed=2, skipped=1)
    result.stdout.fnmatch_lines(
        [
            "E * fault idle never fired: 0 calls of PullImage matched it*",
            "E * fault forgotten was never armed*",
            "E * fault masked never fired*",
            "E * KeyError: 'mine'",
        ]
    )
    assert [fault.name for fault in daemon.client.faults.list()] == ["ours"]


def test_a_fault_is_named_after_its_test_and_ends_when_pytest_is_killed(pytester, runtime, start_daemon):
    daemon = start_daemon(runtime.endpoint, "--enable-faults")
    pytester.makepyfile(
        """
        import time, pytest

        @pytest.mark.parametrize("case", ["é a/b"])
        def test_stuck(criproxy, case):
            with criproxy.fault("ListImages", hold=True):
                time.sleep(200)
        """
    )
    command = [sys.executable, "-m", "pytest", f"--criproxy-admin-socket={daemon.admin_socket}"]
    with FakeKubelet(daemon.endpoint) as kubelet, subprocess.Popen(command) as theirs:
        try:
            (fault,) = wait_for(daemon.client.faults.list)
            call = kubelet.start_call("ListImages")
            daemon.client.faults.wait(fault.name)
        finally:
            theirs.kill()
        call.result(60)
    assert fault.name.startswith("test-0001-test_stuck.")
    assert daemon.client.faults.list() == []


def test_a_daemon_that_the_fixture_started_stops_when_pytest_is_killed(pytester, runtime, folder):
    pytester.makepyfile(
        """
        import os

        def test_killed(criproxy):
            os.kill(os.getpid(), 9)
        """
    )
    command = [sys.executable, "-m", "pytest", f"--criproxy-runtime-endpoint={runtime.endpoint}"]
    assert subprocess.run(command, env=os.environ | {"TMPDIR": str(folder)}, check=False).returncode == -9
    (theirs,) = folder.glob("criproxy*/criproxy.log")
    wait_for(lambda: not is_live(theirs.with_name("admin.sock")))


def test_it_starts_before_a_given_runtime_serves_async_tests_and_shows_its_log(run, runtime):
    result = run(
        """
        import time

        import grpc
        import pytest

        import criproxy.testing

        @pytest.mark.asyncio
        async def test_async(criproxy):
            async with grpc.aio.insecure_channel(criproxy.endpoint) as channel:
                async with criproxy.fault("ListImages", hold=True) as fault:
                    call = channel.unary_unary("/runtime.v1.ImageService/ListImages")(b"")
                    await fault.wait_async()
                    fault.release()
                    await call

        def test_the_fixture_is_not_the_package(criproxy):
            while not criproxy.daemon.logs():
                time.sleep(0.01)
            criproxy.testing
        """,
        f"--criproxy-runtime-endpoint={runtime.endpoint}",
    )
    result.assert_outcomes(passed=1, failed=1)
    assert len(runtime.calls("ListImages")) == 1
    result.stdout.fnmatch_lines(
        [
            "E *the fixture here, not the package*",
            "*criproxy's log*",
            '*"event": *',
        ]
    )


def test_a_set_up_that_cannot_work_is_explained(run, runtime, start_daemon, folder):
    daemon = start_daemon(runtime.endpoint)
    result = run(
        f"""
        import pytest

        @pytest.mark.parametrize("criproxy_options", [
            dict(admin_socket="{daemon.admin_socket}"),
            dict(admin_socket="{folder}/absent.sock"),
            dict(admin_socket="{daemon.admin_socket}", policies=""),
            dict(runtime="x"),
        ])
        def test_it(criproxy): ...
        """
    )
    result.assert_outcomes(errors=4)
    result.stdout.fnmatch_lines(
        [
            "*start criproxy with --enable-faults, or set the chart's env.CRIPROXY_ENABLE_FAULTS=true",
            "*no criproxy is listening*",
            "*leave out policies",
            "*has no runtime; use*",
        ]
    )
