"""Pulls on a runtime with CRI-O's manner."""

import asyncio
import math

import pytest

from criproxy.cri.images import is_image_id
from criproxy.cri.v1 import cri_pb2 as cri
from criproxy.features.pulls.ahead import pins
from criproxy.features.pulls.notices import PullPaused, RegistryCoolingDown
from criproxy.relay.call import Reply
from criproxy.runtimes.crio import downloads
from tests.features.pulls.support import MIB, SECONDS
from tests.waiting import until


@pytest.fixture
async def rig(make_rig, folder, monkeypatch):
    monkeypatch.setattr(downloads, "DEFAULT_PARENT", folder)
    for name in ("SHOW_SECONDS", "TURN_SECONDS"):
        monkeypatch.setattr(downloads, name, SECONDS)
    return make_rig(crio=True, download_dir=folder)


async def test_each_pull_shows_its_own_bytes_and_a_rate_but_no_total(rig):
    sizes = {"r.example/a": 3 * MIB, "r.example/b": 5 * MIB, "r.example/c": 400 * MIB}
    for image, size in sizes.items():
        rig.runtime.define_image(image, [size], unpack_seconds=SECONDS)
    rig.runtime.set_link_rate(20 * MIB)
    for image in sizes:
        rig.pull(image)
    view = await rig.state_of("r.example/c", "downloading", lambda view: view.bytes_per_second)
    assert (view.bytes_total, view.seconds_left, "MiB so far, " in view.describe()) == (None, None, True)
    await until(lambda: [rig.view(image).bytes_done for image in sizes][:2] == [3 * MIB, 5 * MIB])


async def test_no_bytes_are_shown_while_a_strangers_folder_may_be_taken_for_ours(rig, folder):
    stranger = folder / f"{downloads.PREFIX}stranger"
    pulls = downloads.Downloads(rig.feature._context.runtime)
    observer = downloads.FolderObserver(pulls)
    await observer.prepare("app")
    for each, size in ((stranger, 7), (folder / f"{downloads.PREFIX}ours", 5)):
        each.mkdir()
        (each / "1").write_bytes(bytes(size))
    assert (await observer.sample()).offsets == {}
    stranger.rename(folder / "gone")
    assert list((await observer.sample()).offsets.values()) == [5]


async def test_a_small_image_waits_for_no_large_one_and_nothing_is_paused_or_stalls(rig):
    rig.configure(maxParallelLarge=1, largeAbove="1Mi", stallTimeout="100ms")
    rig.runtime.set_link_rate(8 * MIB)
    large = []
    for image in ("r.example/large-1", "r.example/large-2"):
        rig.runtime.define_image(image, [400 * MIB])
        large.append(rig.pull(image))
        await rig.state_of(image, "downloading", lambda view: view.large)
    assert isinstance(await rig.pull("r.example/small"), Reply)
    rig.runtime.set_link_rate(0)
    await rig.state_of("r.example/large-1", "pulling")
    rig.runtime.set_link_rate(math.inf)
    assert all(isinstance(answer, Reply) for answer in await asyncio.gather(*large))
    assert (len(rig.sent()), rig.heard(PullPaused)) == (3, [])


async def test_a_short_name_is_not_docker_hubs(rig):
    rules = [
        {"match": {"images": [pattern]}, "priority": n} for n, pattern in enumerate(["docker.io/*", "app"], 1)
    ]
    rig.configure(priorities=rules)
    rig.runtime.define_image("limited", error="too many requests to registry")
    for image in ("limited", "app", "docker.io/app"):
        await rig.pull(image)
    seen = [(view.registry, view.priority) for view in map(rig.view, ("app", "docker.io/app"))]
    assert (seen, rig.heard(RegistryCoolingDown)) == ([("(unknown)", 2), ("docker.io", 1)], [])


@pytest.mark.parametrize(
    ("listed", "is_kept"),
    [("quay.io/team/app:1", True), ("quay.io/team/app:2", False), ("q.io/myteam/app:1", False)],
)
def test_a_kept_short_name_is_pinned_wherever_it_came_from(listed, is_kept):
    assert pins.is_among(["team/app:1"], any_registry=True)(cri.Image(repo_tags=[listed])) == is_kept
    assert not pins.is_among(["team/app:1"])(cri.Image(repo_tags=[listed]))


def test_bare_hex_is_an_id():
    assert [is_image_id(each) for each in ("a" * 64, "sha256:" + "a" * 64, "a" * 63)] == [True, True, False]
