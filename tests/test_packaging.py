"""What users install works away from the checkout: from a wheel, and from a git URL."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import grpc
import pytest

from criproxy.core.endpoints import is_live
from tests.waiting import wait_for

CHECKOUT = Path(__file__).parents[1]
ENVIRONMENT = {
    key: value for key, value in os.environ.items() if not key.startswith(("PYTHON", "CRIPROXY_", "GIT_"))
}

pytestmark = pytest.mark.timeout(900)


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, f"{command} failed:\n{done.stdout}{done.stderr}"
    return done.stdout


@contextmanager
def serving(socket_path, *command):
    with subprocess.Popen(command, cwd=socket_path.parent, env=ENVIRONMENT) as process:
        try:
            wait_for(lambda: process.poll() is not None or is_live(socket_path), socket_path.name)
            assert process.poll() is None
            yield process
        finally:
            process.kill()


def version_reply(socket_path):
    with grpc.insecure_channel(f"unix://{socket_path}") as channel:
        return channel.unary_unary("/runtime.v1.RuntimeService/Version")(b"", timeout=60)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as one commit, so that uncommitted changes are tested too."""
    if not shutil.which("git"):
        pytest.skip("needs git")
    folder = tmp_path_factory.mktemp("repository")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    run(*git, "init", cwd=folder)
    run(*git, "--work-tree", CHECKOUT, "add", "--all", cwd=folder)
    run(*git, "commit", "--message", "Snapshot", cwd=folder)
    run(*git, "reset", "--hard", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    """Holds only the declared dependencies, so an import of anything else fails. Both installs share it."""
    folder = tmp_path_factory.mktemp("venv")
    run(sys.executable, "-m", "venv", folder, cwd=folder)
    return folder


@pytest.fixture(scope="module", params=["wheel", "git"])
def criproxy(request, repository, venv):
    if request.param == "wheel":
        # This makes the wheel from the sdist, and so checks that too.
        run(sys.executable, "-m", "build", "--outdir", venv / "dist", repository, cwd=venv)
        (source,) = venv.glob("dist/*.whl")
    else:
        source = f"git+{repository.as_uri()}"
    run(venv / "bin/pip", "install", "--no-compile", source, cwd=venv)
    yield venv / "bin/criproxy"
    run(venv / "bin/pip", "uninstall", "--yes", "criproxy", cwd=venv)


def test_the_demo_runs_to_its_end(criproxy, tmp_path):
    assert "Done in" in run(criproxy, "demo", cwd=tmp_path)


def test_serve_relays_to_a_runtime(criproxy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("serve")  # short enough for sockets
    runtime, listen = folder / "runtime.sock", folder / "proxy.sock"
    flags = [
        f"--listen={listen}",
        f"--runtime-endpoint={runtime}",
        f"--admin-socket={folder}/admin.sock",
        f"--state-dir={folder}/state",
        f"--policies={folder}/policies.d",
        "--metrics-address=127.0.0.1:0",
    ]
    with (
        serving(runtime, criproxy, "simulate", "--listen", runtime),
        serving(listen, criproxy, "serve", *flags) as proxy,
    ):
        assert version_reply(listen) == version_reply(runtime) != b""
        proxy.terminate()
        assert proxy.wait(60) == 0
