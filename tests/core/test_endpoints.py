import socket
from pathlib import Path

import pytest

from criproxy.core.endpoints import find_runtime, socket_path
from criproxy.core.errors import UserError


@pytest.mark.parametrize("text", ["unix:///run/a.sock", "unix:/run/a.sock", "/run/a.sock"])
def test_spellings(text):
    assert socket_path(text) == Path("/run/a.sock")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("tcp://localhost:1", "not a unix socket"),
        ("unix://", "not a unix socket"),
        ("/" + "é" * 54, "109 bytes"),
    ],
)
def test_bad_endpoints(text, cause):
    with pytest.raises(UserError, match=cause):
        socket_path(text)


def test_the_runtime_is_found_only_if_there_is_exactly_one(folder):
    a, b, listen = folder / "a", folder / "b", folder / "proxy"
    with pytest.raises(UserError, match="no runtime socket was found"):
        find_runtime(listen, [a, b])
    with socket.socket(socket.AF_UNIX) as first, socket.socket(socket.AF_UNIX) as second:
        first.bind(str(b))
        assert find_runtime(listen, [a, b]) == b
        second.bind(str(a))
    with pytest.raises(UserError, match=r"several runtime sockets .* --runtime-endpoint"):
        find_runtime(listen, [a, b])
