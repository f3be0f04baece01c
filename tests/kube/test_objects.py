import base64
import json
from types import SimpleNamespace

import pytest

from criproxy.core.errors import UserError
from criproxy.kube.api import ApiError
from criproxy.kube.objects import Objects


def holding(kind, *keys):
    """Each key of the Secret holds its own name."""

    async def get(path):
        data = {key: base64.b64encode(key.encode()).decode() for key in keys}
        return json.dumps({"type": kind, "data": data}).encode()

    return Objects(SimpleNamespace(get=get))


@pytest.mark.parametrize(
    ("key", "config"), [("dockerconfigjson", b".dockerconfigjson"), ("dockercfg", b'{"auths":.dockercfg}')]
)
async def test_a_secrets_type_picks_its_key(key, config):
    objects = holding(f"kubernetes.io/{key}", ".dockerconfigjson", ".dockercfg")
    assert await objects.pull_secret("default", "registry") == config


async def test_a_secret_that_the_kubelet_would_ignore_is_not_used():
    assert await holding("Opaque", ".dockerconfigjson").pull_secret("default", "registry") is None


async def test_a_missing_secret_is_told_from_one_that_cannot_be_read():
    async def get(path):
        raise ApiError(int(path[-3:]), "refused")

    objects = Objects(SimpleNamespace(get=get))
    assert await objects.pull_secret("default", "404") is None
    with pytest.raises(UserError, match="refused"):
        await objects.pull_secret("default", "403")
