import pytest

from criproxy.core.errors import UserError
from criproxy.features.pulls.ahead.access import Access
from tests.features.pulls.ahead import AheadNode, docker_config


async def ask(node, *secrets):
    return await Access(node).credentials("r.example/app:1", [("default", name) for name in secrets])


@pytest.mark.parametrize(
    ("secret", "has_secret", "is_complete"),
    [
        (docker_config(), True, True),
        (docker_config("other.example"), False, True),
        (b"{", False, True),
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
        (folder / "config.json").write_bytes(docker_config())
        credentials = await ask(node, "one")
    assert (credentials.has_secret, credentials.is_complete) == (has_secret, is_complete)
    assert len(credentials.found) == 1 + has_secret


@pytest.mark.parametrize(
    ("script", "settings", "is_complete"),
    [
        ("echo {}", {}, True),
        ("exit 1", {}, False),
        ("exit 1", {"matchImages": ["other.example"]}, True),
        ("echo {}", {"tokenAttributes": {"requireServiceAccount": True}}, False),
    ],
)
async def test_a_provider_that_gives_no_answer_is_named(folder, script, settings, is_complete):
    async with AheadNode(folder) as node:
        node.add_provider(script, settings)
        credentials = await ask(node)
    assert credentials.is_complete == is_complete == ("provider cloud" not in str(credentials.problems))
