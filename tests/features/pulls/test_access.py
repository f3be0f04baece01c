import json

import pytest

from criproxy.core.errors import UserError
from criproxy.features.pulls.ahead.access import Access
from criproxy.node import running
from criproxy.node.root import Root
from tests.features.pulls.ahead import AheadNode, docker_config, provider_answer


async def ask(node, *secrets):
    return await Access(node).credentials("r.example/app:1", [("default", name) for name in secrets])


@pytest.mark.parametrize(
    ("secret", "has_secret", "is_complete"),
    [
        (docker_config(), True, True),
        (docker_config("other.example"), False, True),
        (b"{", False, False),
        (None, False, True),
        (UserError("503"), False, False),
    ],
)
async def test_what_a_secret_means_for_the_credentials(folder, secret, has_secret, is_complete):
    async def pull_secret(namespace, name):
        if isinstance(secret, Exception):
            raise secret
        return secret

    async with AheadNode(folder) as node:
        node.cluster.pull_secret = pull_secret
        (folder / "config.json").write_bytes(docker_config(account=("node", "x")))
        credentials = await ask(node, "one")
    assert (credentials.has_secret, credentials.is_complete) == (has_secret, is_complete)
    assert len(credentials.found) == 1 + has_secret


@pytest.mark.parametrize(
    ("script", "settings", "is_complete"),
    [
        (provider_answer(), {}, True),
        (provider_answer(auth=None, cacheKeyType="Global", cacheDuration="1h30m"), {}, True),
        *((provider_answer(**{key: None}), {}, False) for key in ("apiVersion", "kind", "cacheKeyType")),
        *((provider_answer(**{key: "v2"}), {}, False) for key in ("apiVersion", "kind", "cacheKeyType")),
        (provider_answer(expires="soon"), {}, False),
        (provider_answer(auth={"r.example": {"username": "ann", "email": ""}}), {}, False),
        ("exit 1", {}, False),
        ("exit 1", {"matchImages": ["other.example"]}, True),
        ("exit 1", {"tokenAttributes": {"requireServiceAccount": False}}, False),
        (provider_answer(), {"tokenAttributes": {"requireServiceAccount": True}}, False),
    ],
)
async def test_a_provider_that_gives_no_answer_is_named(folder, script, settings, is_complete):
    async with AheadNode(folder) as node:
        node.add_provider(script, settings)
        credentials = await ask(node)
    assert credentials.is_complete == is_complete == ("provider cloud" not in str(credentials.problems))
    assert is_complete or credentials.found == []


async def test_files_are_searched_in_the_kubelets_order_and_the_first_valid_one_counts(folder, monkeypatch):
    monkeypatch.setattr(running, "ROOT", Root(folder / "top"))
    names = ["config.json", "cwd/config.json", "home/.docker/config.json", "top/.docker/config.json"]
    names += [".dockercfg", "cwd/.dockercfg", "home/.dockercfg", "top/.dockercfg"]
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        entries = {"r.example": {"username": name}}
        (folder / name).write_text(json.dumps({"auths": entries} if name.endswith("json") else entries))
    async with AheadNode(folder) as node:
        (folder / "proc/7/environ").write_text(f"HOME={folder}/home\0")
        (folder / "proc/7/cwd").symlink_to(folder / "cwd")
        for spoilt, name in enumerate(names):
            credentials = await ask(node)
            assert [each.username for each in credentials.found] == [name]
            assert (len(credentials.problems), credentials.is_complete) == (spoilt, True)
            (folder / name).write_text("{}")
            assert (await ask(node)).found == []
            (folder / name).write_text("{")


async def test_finding_no_kubelet_leaves_nothing_missing(folder):
    async with AheadNode(folder) as node:
        node.run_kubelet(uid=1000)
        credentials = await ask(node)
    assert (credentials.is_complete, credentials.problems) == (True, [])
