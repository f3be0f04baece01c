import os
from pathlib import Path

import pytest

from criproxy.policy import files
from criproxy.policy.files import is_cases_file, read_sources
from criproxy.policy.load import PolicyError
from tests.policy.samples import load


def names(sources):
    return [Path(source.name).name for source in sources]


def test_a_folder_yields_its_policy_files_in_name_order(tmp_path):
    wanted = ["a.yml", "b.yaml", "c.json", "d.YAML"]
    others = [".a.yaml.swp", ".#a.yaml", "#a.yaml#", "a.yaml~", "a.yaml.bak", "a.yaml.dpkg-old", "._a.yaml"]
    for name in [*reversed(wanted), *others, "README.md", "a.cases.yaml", "b.cases.yml"]:
        (tmp_path / name).touch()
    (tmp_path / "old.yaml").mkdir()
    (tmp_path / "old.yaml/e.yaml").touch()
    assert names(read_sources(tmp_path)) == wanted
    assert names(read_sources(tmp_path, is_cases_file)) == ["a.cases.yaml", "b.cases.yml"]


def test_a_named_file_is_read_whatever_its_name(tmp_path):
    (tmp_path / "rules.txt").write_bytes(b"text")
    assert [source.data for source in read_sources(tmp_path / "rules.txt")] == [b"text"]


def test_every_unreadable_file_is_named(tmp_path):
    (tmp_path / "dangling.yaml").symlink_to("nowhere")
    os.mkfifo(tmp_path / "pipe.yaml")
    with pytest.raises(PolicyError) as caught:
        read_sources(tmp_path)
    dangling, pipe = map(str, caught.value.problems)
    assert "dangling.yaml: can't be read: No such file or directory; repair or remove the link" in dangling
    assert "pipe.yaml: can't be read: Not a regular file" in pipe


def test_a_link_to_itself_is_named(tmp_path):
    (tmp_path / "loop.yaml").symlink_to("loop.yaml")
    with pytest.raises(PolicyError, match=r"loop\.yaml: can't be read"):
        read_sources(tmp_path)


def test_an_absent_path(tmp_path):
    with pytest.raises(PolicyError, match="absent: can't be read: No such file"):
        read_sources(tmp_path / "absent")


def sparse(path, size):
    path.touch()
    os.truncate(path, size)


def test_a_huge_file_is_refused_unread(tmp_path):
    sparse(tmp_path / "huge.yaml", 2**36)
    with pytest.raises(PolicyError, match=r"huge\.yaml: larger than 1 MiB"):
        load(tmp_path)


def test_the_limits_on_a_folder(tmp_path, monkeypatch):
    for number in range(9):
        sparse(tmp_path / f"{number}.yaml", 2**20)
    with pytest.raises(PolicyError, match="more than 8 MiB"):
        read_sources(tmp_path)
    monkeypatch.setattr(files, "MAX_FILES", 8)
    with pytest.raises(PolicyError, match="more than 8 files"):
        read_sources(tmp_path)
