"""The credentials that the kubelet would try for an image: pull secrets, and then the node's own."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from criproxy.core.errors import UserError
from criproxy.core.text import safe
from criproxy.cri.images import repository_of
from criproxy.cri.v1 import cri_pb2 as cri
from criproxy.features.base import Context
from criproxy.features.pulls.notices import CredentialsSkipped

if TYPE_CHECKING:
    from criproxy.features.pulls.ahead.keyring import Entries

MAX_SECRETS = 16
MAX_CREDENTIALS = 8


@dataclass
class Credentials:
    #: In the order in which the kubelet would try them.
    found: list[cri.AuthConfig] = field(default_factory=list)
    #: Why there aren't more. Each is safe to show.
    problems: list[str] = field(default_factory=list)
    #: Whether a pull secret gave one.
    has_secret: bool = False
    #: False if the kubelet may have one that we couldn't get, or will make no pull with these.
    is_complete: bool = True

    def skip(self, problem: str, *, kubelet_too: bool = False) -> None:
        self.problems.append(safe(problem))
        self.is_complete &= kubelet_too


class Access:
    """Its libraries are loaded with the first image that is fetched ahead."""

    def __init__(self, context: Context) -> None:
        self._context = context
        # A provider may hang, and the loop's own threads serve calls.
        self._threads = ThreadPoolExecutor(4, "credentials")

    async def credentials(self, image: str, secrets: Sequence[tuple[str, str]] = ()) -> Credentials:
        """Each secret is a namespace and a name."""
        from criproxy.features.pulls.ahead.keyring import credentials_for

        result, repository = Credentials(), repository_of(image)
        configs = [await self._read_secret(result, *secret) for secret in secrets[:MAX_SECRETS]]
        if len(secrets) > MAX_SECRETS:
            result.skip(f"only the first {MAX_SECRETS} pull secrets were read")
        in_thread = partial(asyncio.get_running_loop().run_in_executor, self._threads)
        result.found = await in_thread(credentials_for, repository, configs)
        result.has_secret = bool(result.found)
        await in_thread(_add_node_wide, result, repository)
        result.found = list({(each.username, each.password): each for each in result.found}.values())
        if len(result.found) > MAX_CREDENTIALS:
            del result.found[MAX_CREDENTIALS:]
            result.skip(f"only the first {MAX_CREDENTIALS} credentials are tried")
        for problem in result.problems:
            self._context.notices.publish(CredentialsSkipped(problem=problem))
        return result

    async def _read_secret(self, result: Credentials, namespace: str, name: str) -> "Entries":
        from criproxy.features.pulls.ahead.keyring import entries_in

        is_missing = False  # the kubelet goes on without such a Secret, but a malformed one fails its pull
        try:
            if not (config := await self._context.cluster.pull_secret(namespace, name)):
                is_missing = True
                raise UserError("it wasn't found, or its type isn't kubernetes.io/dockerconfigjson")
            return entries_in(config)
        except UserError as error:
            result.skip(f"can't use the Secret {namespace}/{name}: {error}", kubelet_too=is_missing)
            return {}


def _add_node_wide(result: Credentials, repository: str) -> None:
    from criproxy.features.pulls.ahead.keyring import credentials_for
    from criproxy.features.pulls.ahead.providers import docker_config, provided
    from criproxy.node.running import running_kubelet

    if (kubelet := running_kubelet()) and kubelet.process:
        result.found += credentials_for(repository, [docker_config(kubelet.process, result)])
        result.found += credentials_for(repository, provided(kubelet.process, repository, result))
