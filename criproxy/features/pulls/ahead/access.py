"""The credentials with which an image may be fetched ahead, without opening it to pods that lack them.

A kubelet may let every pod use an image that it has no record of pulling. The node's own credentials serve
every pod anyway. A Secret doesn't, so one is used only where the kubelet's settings are known to be safe.
"""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from criproxy.core.errors import UserError
from criproxy.core.text import safe
from criproxy.cri.images import repository_of
from criproxy.cri.v1 import cri_pb2 as cri
from criproxy.features.base import Context
from criproxy.features.pulls.notices import CredentialsSkipped

if TYPE_CHECKING:
    from criproxy.node.kubelet import Kubelet

PROC = Path("/proc")
MAX_SECRETS = 16
MAX_CREDENTIALS = 8


class Credentials(NamedTuple):
    #: In the order in which the kubelet would try them.
    found: list[cri.AuthConfig]
    #: Why there aren't more. Each is safe to show.
    problems: list[str]


class Access:
    """Its libraries are loaded with the first image that is fetched ahead."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._kubelet: Kubelet | None = None
        # A provider may hang, and the loop's own threads serve calls.
        self._threads = ThreadPoolExecutor(4, "credentials")

    def reserves(self) -> list[str]:
        """The kubelet's thresholds for the disk, as last read."""
        from criproxy.node.images import reserves

        return reserves(self._kubelet)

    async def credentials(self, image: str, secrets: Sequence[tuple[str, str]] = ()) -> Credentials:
        """Each secret is a namespace and a name."""
        result, repository = Credentials([], []), repository_of(image)
        in_thread = partial(asyncio.get_running_loop().run_in_executor, self._threads)
        self._kubelet = kubelet = await in_thread(_read_kubelet)
        if secrets:
            await self._add_secrets(result, kubelet, repository, secrets[:MAX_SECRETS])
        if kubelet and kubelet.process:
            await in_thread(_add_node_wide, result, kubelet.process.arguments, repository)
        problems = [safe(problem) for problem in result.problems]
        for problem in problems:
            self._context.notices.publish(CredentialsSkipped(problem=problem))
        return Credentials(result.found[:MAX_CREDENTIALS], problems)

    async def _add_secrets(
        self,
        result: Credentials,
        kubelet: "Kubelet | None",
        repository: str,
        secrets: Sequence[tuple[str, str]],
    ) -> None:
        from criproxy.features.pulls.ahead.keyring import credentials_for, entries_in
        from criproxy.node.images import Reported, why_secrets_are_unsafe

        cluster, reported = self._context.cluster, Reported()
        if kubelet and why_secrets_are_unsafe(kubelet, reported, repository):
            with suppress(UserError):
                reported = Reported(*await cluster.kubelet_version())
        if why := why_secrets_are_unsafe(kubelet, reported, repository):
            return result.problems.append(
                f"no pull secret was used, because {why}; `criproxy doctor` has the cure"
            )
        for namespace, name in secrets:
            try:
                result.found.extend(
                    credentials_for(repository, entries_in(await cluster.pull_secret(namespace, name)))
                )
            except UserError as error:
                result.problems.append(f"can't use the Secret {namespace}/{name}: {error}")


def _read_kubelet() -> "Kubelet | None":
    """Afresh each time, since it may have been restarted with other settings."""
    from criproxy.node.kubelet import read_kubelet
    from criproxy.node.processes import find_kubelet
    from criproxy.node.root import Root

    with suppress(UserError):
        if process := find_kubelet(PROC, to_obey=True):
            return read_kubelet(Root(process.root), process)
    return None


def _add_node_wide(result: Credentials, arguments: Sequence[str], repository: str) -> None:
    from criproxy.features.pulls.ahead.keyring import credentials_for
    from criproxy.features.pulls.ahead.providers import sources
    from criproxy.node.kubelet import parse_flags

    try:
        for name, ask in sources(parse_flags(arguments), repository):
            try:
                result.found.extend(credentials_for(repository, ask()))
            except UserError as error:
                result.problems.append(f"can't use {name}: {error}")
    except UserError as error:
        result.problems.append(str(error))
