"""The sweep finds every kind of function, and every kind of harm."""

import asyncio
import sys
from contextlib import suppress

import pytest

from tests.sweep import Planted, VirtualLoop, functions, sweep

SOURCE = """
import asyncio, functools

class Thing:
    @property
    def size(self):
        return (lambda: 1)()

    @functools.cache
    def unused(self):
        pass

    async def work(self):
        def nested():
            return self.size
        return nested() + sum(numbers()) + await asyncio.to_thread(threaded)

def numbers():
    yield 2

def threaded():
    return 3
"""


@pytest.fixture
def toy(tmp_path, monkeypatch):
    (tmp_path / "swept_toy.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    yield __import__("swept_toy")
    del sys.modules["swept_toy"]


def test_each_function_that_is_entered_fails_once_and_then_each_time(toy):
    runs = {}

    async def scenario(bug):
        with bug.planted():
            results = [(await asyncio.gather(toy.Thing().work(), return_exceptions=True))[0] for _ in "12"]
        runs[bug.function, bug.always] = [isinstance(result, Planted) for result in results]
        assert await toy.Thing().work() == 6

    code = toy.numbers.__code__
    swept = sweep(scenario, "swept_toy")
    names = ["Thing.work", "Thing.work.nested", "Thing.size", "Thing.size.<lambda 7>", "numbers", "threaded"]
    assert swept == {f"swept_toy:{name}" for name in names}
    assert functions("swept_toy") - swept == {"swept_toy:Thing.unused"}
    assert runs.pop((None, False)) == [False, False]
    assert runs == {(name, always): [True, always] for name in swept for always in (False, True)}
    assert toy.numbers.__code__ == code


async def raises(toy):
    toy.threaded()


async def hangs(toy):
    done = asyncio.Event()
    with suppress(Planted):
        toy.threaded()
        done.set()
    await done.wait()


async def leaks(toy):
    task = asyncio.create_task(asyncio.Event().wait())
    with suppress(Planted):
        toy.threaded()
        task.cancel()


async def fails_in_a_callback(toy):
    asyncio.get_running_loop().call_soon(toy.threaded)
    await asyncio.sleep(0)


async def fails_in_a_task(toy):
    await asyncio.wait([asyncio.create_task(raises(toy))])


@pytest.mark.parametrize(
    ("harm", "words"),
    [
        (raises, "Planted"),
        (hangs, "hangs at"),
        (leaks, "left tasks behind"),
        (fails_in_a_callback, "only the loop heard"),
        (fails_in_a_task, "only the loop heard"),
    ],
)
def test_harm_fails_the_sweep(toy, harm, words):
    async def scenario(bug):
        with bug.planted():
            await harm(toy)

    with pytest.raises(AssertionError, match=f"swept_toy:threaded, each time: .*{words}"):
        sweep(scenario, "swept_toy", loop_factory=VirtualLoop)
