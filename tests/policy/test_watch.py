import pytest

from criproxy.policy.watch import (
    STILL_LOOKS,
    STILL_LOOKS_AFTER_LOSS,
    STILL_LOOKS_WHILE_OPEN,
    Watch,
    is_being_written,
)


def looks_until_due(watch):
    """Not counting the look that finds the change. None if nothing falls due."""
    return next((count for count in range(STILL_LOOKS_WHILE_OPEN + 5) if watch.look()), None)


@pytest.fixture
def file(tmp_path):
    (tmp_path / "a.yaml").write_text("one")
    return tmp_path / "a.yaml"


@pytest.fixture
def watch(file):
    watch = Watch(file.parent)
    assert looks_until_due(watch) == STILL_LOOKS
    watch.take()
    return watch


def test_nothing_is_due_while_only_other_files_change(watch, file):
    file.with_name(".a.yaml.swp").write_text("x")
    assert looks_until_due(watch) is None


def test_a_change_is_due_once_it_stands_still_and_until_it_is_taken(watch, file):
    for size in range(10, 20):
        file.write_text("x" * size)
        assert not watch.look()
    assert watch.look()
    assert watch.look()
    watch.take()
    assert not watch.look()


def test_a_change_during_the_read_is_noticed(watch, file):
    assert watch.stood_still()
    file.write_text("longer")
    assert not watch.stood_still()


@pytest.mark.parametrize("lose", [lambda file: file.write_text(""), lambda file: file.unlink()])
def test_an_emptied_or_removed_file_gets_longer_to_come_back(watch, file, lose):
    lose(file)
    assert looks_until_due(watch) == STILL_LOOKS_AFTER_LOSS


def test_a_writer_that_pauses_is_waited_for_but_not_for_ever(watch, file):
    with file.open("w") as stream:
        stream.write("the first half")
        stream.flush()
        assert is_being_written(file.parent)
        assert looks_until_due(watch) == STILL_LOOKS_WHILE_OPEN
        stream.write(" and the second")
    assert looks_until_due(watch) == STILL_LOOKS
