"""Pulls whose bytes containerd doesn't show, on a virtual clock."""

import asyncio

from tests.features.pulls.node import PullNode, policies, virtual
from tests.features.pulls.support import MIB


def download_by_itself(node, seconds):
    """containerd fetches the manifest and the config, and then waits for its snapshotter."""
    images = node.simulator._images
    fetch = images._fetch

    async def only_documents(blob, *arguments, **options):
        await (fetch(blob, *arguments, **options) if blob.data else asyncio.sleep(seconds))

    images._fetch = only_documents


@virtual
async def test_a_snapshotters_pull_is_neither_ended_nor_paused_and_shows_no_false_share():
    async with PullNode() as node:
        node.feature.configure(policies(stallTimeout="10s", maxParallelLarge=1, largeAbove="1Mi"))
        download_by_itself(node, 100)
        calls = [node.pull(name, layers=[size * MIB]) for name, size in (("large", 900), ("less", 90))]
        await asyncio.sleep(30)
        view = node.view("large")
        assert (view.describe(), view.bytes_done) == ("pulling for 30s", None)
        assert all(answer.startswith("sha256:") for answer in await asyncio.gather(*calls))
        assert [node.view(name).pauses for name in ("large", "less")] == [0, 0]
