import errno
import os
import stat
import threading
from types import SimpleNamespace

import pytest

from criproxy.core.errors import UserError
from criproxy.core.state import StateFolder
from tests.waiting import wait_for


@pytest.fixture
def problems():
    return []


@pytest.fixture
def state(tmp_path, problems):
    state = StateFolder(tmp_path / "new/state", problems.append)
    state.lock()
    yield state
    state.close()


def test_the_newest_write_wins_and_is_private(state, problems):
    assert state.load("things", 1, list) is None
    for written in [state.save("things", 1, [number]) for number in range(100)]:
        written.result()
    assert state.load("things", 1, list) == [99]
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in (state.path, *state.path.iterdir())}
    assert (modes, problems) == ({"state": 0o700, "things.json": 0o600}, [])


def test_one_daemon_owns_a_folder_until_it_closes(state):
    with pytest.raises(UserError, match="another criproxy owns"):
        StateFolder(state.path, print).lock()
    state.close()
    state.lock()


@pytest.mark.parametrize(
    "content",
    [b"", b"\xff{", b"[]", b'{"version": 1, "data": 5}', b'{"version": 2, "data": []}', b"[" * 10**5],
)
def test_what_cannot_be_understood_is_reported_and_kept(state, problems, content):
    (state.path / "things.json").write_bytes(content)
    assert state.load("things", 1, list) is None
    state.save("things", 1, []).result()
    assert (state.path / "things.unreadable").read_bytes() == content
    assert len(problems) == 1


def test_an_unusable_folder_is_reported_once_and_used_when_repaired(tmp_path, problems):
    (tmp_path / "state").touch()
    state = StateFolder(tmp_path / "state", problems.append)
    state.lock()
    assert state.load("things", 1, list) is None
    for _ in range(3):
        state.save("things", 1, []).result()
    assert len(problems) == 2
    (tmp_path / "state").unlink()
    state.save("things", 1, [1]).result()
    assert (state.load("things", 1, list), state.problems) == ([1], [])
    with pytest.raises(UserError, match="another criproxy owns"):
        StateFolder(state.path, print).lock()
    state.close()


def test_saves_that_wait_together_are_encoded_once(state, monkeypatch):
    encoded, all_saved = [], threading.Event()

    def dumps(envelope):
        all_saved.wait()
        encoded.append(envelope["data"])
        return "{}"

    monkeypatch.setattr("criproxy.core.state.json", SimpleNamespace(dumps=dumps))
    writes = [state.save("things", 1, number) for number in range(100)]
    all_saved.set()
    writes[-1].result()
    assert (len(encoded) <= 2, encoded[-1]) == (True, 99)


def test_what_cannot_be_encoded_is_reported(state, problems):
    state.save("things", 1, object()).result()
    assert problems == [f"can't write {state.path}/things.json: TypeError"]


@pytest.fixture
def disk(monkeypatch):
    disk, fsync = SimpleNamespace(full=True, refusals=0), os.fsync

    def refuse_when_full(fd):
        if disk.full:
            disk.refusals += 1
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(fd)

    monkeypatch.setattr(os, "fsync", refuse_when_full)
    return disk


def test_the_newest_of_each_document_is_saved_when_there_is_room(state, problems, disk, monkeypatch):
    monkeypatch.setattr("criproxy.core.state.RETRY_SECONDS", 0.005)
    for name, number in (("a", 1), ("b", 2), ("a", 3)):
        state.save(name, 1, [number]).result()
    wait_for(lambda: disk.refusals > 10)
    assert len(problems) == len(state.problems) == 2
    disk.full = False
    wait_for(lambda: not state.problems)
    assert (state.load("a", 1, list), state.load("b", 1, list)) == ([3], [2])


def test_closing_saves_what_is_left_and_nothing_older(state, disk, monkeypatch):
    monkeypatch.setattr("criproxy.core.state.RETRY_SECONDS", 3600)
    monkeypatch.setattr("criproxy.core.state.CLOSE_SECONDS", 60)
    for name in "ab":
        state.save(name, 1, ["old"]).result()
    disk.full = False
    state.save("b", 1, ["new"]).result()
    state.close()
    assert (state.load("a", 1, list), state.load("b", 1, list)) == (["old"], ["new"])
