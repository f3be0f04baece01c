"""What a pause or a cancel may cost, on a virtual clock."""

import asyncio
import base64
import json
import time

import pytest

from criproxy.core.state import StateFolder
from criproxy.cri.v1 import cri_pb2 as cri
from criproxy.features.pulls import memory
from criproxy.features.pulls.credentials import stated_expiry
from criproxy.features.pulls.scheduling.registries import LOSSY_SECONDS, MAX_KNOWN, Registries
from tests.features.pulls.ahead import ACCOUNT, AheadNode, docker_config
from tests.features.pulls.node import virtual
from tests.features.pulls.support import MIB, jwt, prepull
from tests.waiting import until

TRUSTED_SECONDS = 30
ECR = base64.b64encode(b'{"payload": "??>>~~", "version": "2", "expiration": 1700000000}').decode()


@pytest.fixture(autouse=True)
def short_trust(monkeypatch):
    monkeypatch.setattr("criproxy.features.pulls.request.TRUSTED_SECONDS", TRUSTED_SECONDS)


@pytest.mark.parametrize(
    ("auth", "expiry"),
    [
        ({"password": jwt(5)}, 5),
        ({"identity_token": jwt(9), "registry_token": jwt(7.5)}, 7.5),
        ({"auth": base64.b64encode(f"ann:{jwt(5)}".encode()).decode()}, 5),
        ({"username": "AWS", "password": ECR}, 1700000000),
        *(
            ({"password": text}, None)
            for text in ("", "a.b.c", "é", "W10", jwt(None), jwt("x"), jwt(10**999))
        ),
        ({"password": jwt(float("nan"))}, None),
        ({"password": base64.b64encode(b"[" * 40000).decode()}, None),
    ],
    ids=lambda value: str(value)[:40],
)
def test_the_expiry_that_credentials_state(auth, expiry):
    assert stated_expiry(cri.AuthConfig(**auth)) == expiry


def pull_with(node, image, password):
    request = cri.PullImageRequest(image={"image": image}, auth={"password": password} if password else None)
    return node.start(node.call("PullImage", request))


@pytest.mark.parametrize(
    ("life", "limit", "back_by"),
    [
        (100, None, 50),
        (100, 1, 50),
        ("unknown", None, TRUSTED_SECONDS + 1),
        (10**5, None, 0),
        (None, None, 0),
    ],
)
@virtual
async def test_a_pull_is_resumed_for_good_before_its_credentials_lapse(folder, life, limit, back_by):
    async with AheadNode(folder, disk_mib=10**6) as node:
        node.simulator.set_link_rate(2 * MIB)
        node.configure(maxParallelLarge=limit)
        password = jwt(time.time() + life) if isinstance(life, int) else life
        pull_with(node, large := node.define("large", 2000), password)
        await asyncio.sleep(10)
        pull_with(node, node.define("medium", 500), None)
        await asyncio.sleep(15)
        assert node.view(large).state == "paused"
        await asyncio.sleep((back_by or TRUSTED_SECONDS + 1) - 25)
        pull_with(node, node.define("small", 200), None)
        await asyncio.sleep(15)
        assert node.view(large).state == ("downloading" if back_by else "paused")


@virtual
async def test_a_pull_whose_credentials_are_about_to_lapse_is_never_paused(folder):
    async with AheadNode(folder) as node:
        node.configure(maxParallelLarge=1)
        call = pull_with(node, large := node.define("large", 400), jwt(time.time() + 20))
        await asyncio.sleep(1)
        await asyncio.gather(call, pull_with(node, node.define("medium", 150), None))
        assert node.view(large).pauses == 0


@virtual
async def test_a_prepull_that_waits_too_long_is_tried_again_with_fresh_credentials(folder):
    async with AheadNode(folder, disk_mib=10**6) as node:
        node.simulator.set_link_rate(2 * MIB)
        node.configure(prepull(image := node.define("model", 60), pullSecrets=["default/registry"]))
        await asyncio.sleep(10)
        call = pull_with(node, node.define("now", 2 * TRUSTED_SECONDS - 4), None)
        node.cluster.secrets["default", "registry"] = docker_config(account=("ann", "renewed"))
        await call
        await asyncio.sleep(35)
        passwords = [request.auth.password for request in node.requests if request.image.image == image]
        assert (passwords[-2:], node.ended(image)[-1]) == ([ACCOUNT[1], "renewed"], ("prepull", "success"))
        assert node.simulator.bytes_fetched == (56 + 2 * TRUSTED_SECONDS) * MIB


@pytest.mark.parametrize("first_after", [0.1, 2, 9])
@pytest.mark.parametrize("is_prepull", [True, False])
@virtual
async def test_background_work_and_the_kubelet_fetch_a_layer_at_most_twice(folder, is_prepull, first_after):
    async with AheadNode(folder) as node:
        image = node.define("later", 200, resumable=False)
        if is_prepull:
            node.configure(prepull(image))
        else:
            node.pods.bind("later", image)
        await until(lambda: node.simulator.pulls_in_flight)
        await asyncio.sleep(first_after)
        for n in range(8):
            await node.pull(node.define(f"now-{n}", 10), "now")
            await asyncio.sleep(0.5)
        if is_prepull:
            await asyncio.sleep(30)
        else:
            await node.pull(image, "later")
        assert node.has(image)
        assert node.simulator.bytes_fetched <= (80 + 2 * 200) * MIB
        pauses = sum(view.pauses for view in node.feature.pulls(recent=True) if view.image == image)
        assert pauses <= (2 if first_after > 1 else 5)  # a probe or a few trifles, and one yield


@pytest.mark.parametrize("resumable", [True, False])
@virtual
async def test_on_a_new_daemon_a_prefetch_always_yields_and_goes_on_only_where_that_loses_nothing(
    folder, resumable
):
    async with AheadNode(folder) as node:
        node.run_kubelet(serializeImagePulls=True)
        node.pods.bind("later", image := node.define("later", 400, resumable=resumable))
        await asyncio.sleep(12)
        for n in range(4):
            await node.pull(node.define(f"now-{n}", 10), "now")
            await asyncio.sleep(0.5)
        await asyncio.sleep(15)
        assert (node.has_layers(image), node.simulator.peak_pulls) == (resumable, 1)


@pytest.mark.parametrize("resumable", [True, False])
@virtual
async def test_a_deleted_pods_pull_goes_on_only_where_ending_it_would_lose_its_bytes(folder, resumable):
    async with AheadNode(folder) as node:
        call = node.pull(image := node.define("app", 400, resumable=resumable), "web")
        await asyncio.sleep(14)
        node.pods.delete("web")
        assert ("was deleted" in await call, node.has(image)) == (resumable, not resumable)


@virtual
async def test_a_deleted_pods_pull_ends_once_it_stands_still(folder):
    async with AheadNode(folder) as node:
        call = node.pull(node.define("app", 400, resumable=False), "web")
        await asyncio.sleep(5)
        node.pods.delete("web")
        node.simulator.set_link_rate(0)
        assert "was deleted" in await asyncio.wait_for(call, 70)


def remembered(folder, change=lambda registries: None):
    state, registries = StateFolder(folder, print), Registries()
    memory.remember(registries, state)
    change(registries)
    state.close()
    return registries, state.problems


def test_the_first_format_of_the_stored_registries_opens(folder):
    (folder / "registries.json").write_text(
        '{"version": 1, "data": {"resume": ["a.example"], "lossyUntil": {"b:5000": 99999999999, "old": 1}}}'
    )
    registries, problems = remembered(folder)
    assert (registries["a.example"].resumes, registries.lossy(time.monotonic()), problems) == (
        True,
        ["b:5000"],
        [],
    )
    assert registries.lossy(time.monotonic() + LOSSY_SECONDS + 1) == []


def test_what_is_learnt_outlasts_a_restart_and_is_bounded(folder):
    def learn(registries):
        for n in range(MAX_KNOWN + 10):
            registries.learn(str(n), time.monotonic(), resumes=bool(n % 2))

    before, after = remembered(folder, learn)[0], remembered(folder)[0]
    assert sum(map(len, json.loads((folder / "registries.json").read_text())["data"].values())) == MAX_KNOWN
    assert after.lossy(time.monotonic()) == before.lossy(time.monotonic())
    assert (after["11"].resumes, after["12"].resumes) == (True, False)


@pytest.mark.parametrize("data", ["[]", '{"resume": 1}', '{"resume": [], "lossyUntil": {"a": "x"}}'])
def test_a_damaged_document_is_set_aside(folder, data):
    (folder / "registries.json").write_text(f'{{"version": 1, "data": {data}}}')
    registries, [problem] = remembered(folder)
    assert not registries.records
    assert "set aside" in problem
