import base64
import json

import pytest

from criproxy.core.errors import UserError
from criproxy.cri.images import repository_of
from criproxy.features.pulls.ahead.keyring import credentials_for, entries_in, matches


@pytest.mark.parametrize(
    ("pattern", "image", "expected"),
    [
        ("r.example", "r.example/a/b:1", True),
        ("https://r.example/", "r.example/a@sha256:00", True),
        ("https://r.example/v2/a", "r.example/a/b", True),
        ("https://index.docker.io/v1/", "nginx", True),
        ("docker.io/team", "team/app", True),
        ("*.dkr.ecr.*.example", "1.dkr.ecr.west.example/a", True),
        ("r.example:5000", "r.example:5000/a:1", True),
        ("[::1]:5000", "[::1]:5000/a", True),
        ("r.example", "r.example:5000/a", False),
        ("r.example", "r.example.evil.example/a", False),
        ("*.example", "a.b.example/a", False),
        ("r.example/a", "r.example/b/a", False),
        ("https://index.docker.io/v1/", "r.example/nginx", False),
        ("", "nginx", False),
        ("r.example:x", "r.example/a", False),
    ],
)
def test_which_entries_are_for_an_image(pattern, image, expected):
    assert matches(pattern, repository_of(image)) == expected


@pytest.mark.parametrize("wrap", [lambda entries: {"auths": entries, "credsStore": "x"}, dict])
def test_the_most_specific_entry_comes_first(wrap):
    both = base64.b64encode(b"team:pass:word").decode().rstrip("=")
    entries = {
        "r.example": {"username": "all", "password": "p"},
        "r.example/team": {"auth": both, "email": ""},
    }
    found = credentials_for("r.example/team/app", entries_in(json.dumps(wrap(entries)).encode()))
    assert [(each.username, each.password) for each in found] == [("team", "pass:word"), ("all", "p")]


@pytest.mark.parametrize(
    "config", [b"hunter2", b"[]", b'{"auths": "hunter2"}', b'{"r.example": {"auth": "hunter2"}}']
)
def test_an_error_quotes_nothing(config):
    with pytest.raises(UserError) as caught:
        credentials_for("r.example/app", entries_in(config))
    assert "hunter2" not in str(caught.value)
