import os
import socket
import stat

import pytest

from criproxy.core.endpoints import MAX_PATH_BYTES, is_live
from criproxy.core.errors import UserError
from criproxy.relay.sockets import check_free, same_socket
from tests.relay.scripted import UNARY, relay_before


def listening(path):
    server = socket.socket(socket.AF_UNIX)
    server.bind(str(path))
    server.listen()
    return server


def test_a_live_socket_is_refused_also_through_a_symlink(folder):
    (folder / "link").symlink_to(folder / "live")
    with listening(folder / "live"):
        for name in ("live", "link"):
            with pytest.raises(UserError, match="in use by another program"):
                check_free(folder / name)


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (lambda p: p.write_text("data"), "a file"),
        (os.mkdir, "a folder"),
        (lambda p: p.symlink_to("x"), "a symlink"),
    ],
)
def test_what_is_no_socket_is_refused(folder, make, kind):
    make(folder / "path")
    with pytest.raises(UserError, match=f"it is {kind}, not a socket"):
        check_free(folder / "path")


def test_paths_are_compared_through_symlinks_before_the_socket_exists(folder):
    (folder / "run").mkdir()
    (folder / "var-run").symlink_to("run")
    assert same_socket(folder / "run/a.sock", folder / "var-run/a.sock")
    assert not same_socket(folder / "run/a.sock", folder / "var-run/b.sock")


async def test_a_stale_socket_is_replaced_by_a_private_one_which_goes_at_the_end(folder, scripted):
    path = folder / "proxy.sock"
    listening(path).close()
    async with relay_before(scripted.path, path) as proxy:
        assert await proxy.ask(UNARY) == [b"ping"]
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert os.listdir(folder) == ["runtime.sock"]


async def test_stopping_leaves_a_successors_socket_alone(folder, scripted):
    path = folder / "proxy.sock"
    async with relay_before(scripted.path, path):
        path.unlink()
        successor = listening(path)
    with successor:
        assert is_live(path)


@pytest.mark.parametrize(
    "name", ["100%41 ?#é.sock", "new/folder/p.sock", None], ids=["odd", "deep", "longest"]
)
async def test_any_legal_path_works(folder, scripted, name):
    path = folder / (name or "d" * (MAX_PATH_BYTES - len(str(folder)) - 3) + "/s")
    async with relay_before(scripted.path, path) as proxy:
        assert path.is_socket()
        assert await proxy.ask(UNARY) == [b"ping"]
