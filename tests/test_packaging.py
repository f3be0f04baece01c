"""What users install works away from the checkout: from a wheel, and from a git URL."""

import os
import shutil
import subprocess
import sys
import venv
import zipfile
from contextlib import contextmanager
from importlib import metadata
from importlib.util import cache_from_source
from pathlib import Path

import grpc
import pytest
from packaging.requirements import Requirement

from criproxy.core.endpoints import is_live
from criproxy.installer.checks import compile_modules
from tests.waiting import wait_for

CHECKOUT = Path(__file__).parents[1]
ENVIRONMENT = {
    key: value for key, value in os.environ.items() if not key.startswith(("PYTHON", "CRIPROXY_", "GIT_"))
}
PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check")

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
def wheel(repository, tmp_path_factory):
    """Made from the sdist, which checks that too."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, repository, cwd=folder)
    return next(folder.glob("*.whl"))


def needed_by(distribution, extras=()):
    for requirement in map(Requirement, distribution.requires or ()):
        if not requirement.marker or any(requirement.marker.evaluate({"extra": e}) for e in ("", *extras)):
            yield (needed := metadata.distribution(requirement.name))
            yield from needed_by(needed, requirement.extras)


@pytest.fixture(scope="module")
def criproxy(wheel, tmp_path_factory):
    """Installed beside only its declared dependencies, so an import of anything else fails."""
    folder = tmp_path_factory.mktemp("venv")
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (declared,) = metadata.distributions(path=[str(wheel)])
    links = {file.parts[0]: each for each in needed_by(declared) for file in each.files}
    for name in links.keys() - {"..", "__pycache__"}:
        (packages / name).symlink_to(links[name].locate_file(name))
    run(*PIP, "--python", folder / "bin/python", "install", "--no-index", "--no-compile", wheel, cwd=folder)
    return folder / "bin/criproxy"


def test_a_git_url_gives_the_same_files(repository, wheel, tmp_path):
    def contents(path):
        with zipfile.ZipFile(path) as archive:
            return {name: archive.read(name) for name in archive.namelist()}

    source = f"git+{repository.as_uri()}"
    run(*PIP, "wheel", "--no-index", "--no-deps", "--no-build-isolation", source, cwd=tmp_path)
    assert contents(tmp_path / wheel.name) == contents(wheel)


def test_install_leaves_bytecode_for_the_modules_that_load_late_too(criproxy):
    (package,) = criproxy.parents[1].glob("lib/*/site-packages/criproxy")
    compile_modules(criproxy.with_name("python"))
    missing = {path.name for path in package.rglob("*.py") if not os.path.exists(cache_from_source(path))}
    assert missing <= {"__main__.py", "pytest_plugin.py"}


def test_a_scene_of_the_demo_runs_to_its_end(criproxy, tmp_path):
    assert "Done in" in run(criproxy, "demo", "resize", cwd=tmp_path)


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
