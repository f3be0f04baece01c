"""What came of a scene on one node: the facts to compare, and what explains them."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from tests.twin.scene import ANONYMOUS

#: Each kind of fact, and how to say it, the gravest first.
KINDS = {
    "stuck": "the scene is stuck",
    "crash": "a feature of criproxy crashed",
    "pod": "the end of {pod}",
    "container": "{image} in {pod}",
    "disk": "the disk",
    "downloads": "downloads",
    "stored": "{image}, edition {edition}, on the node at the end",
    "manifests": "manifests of {image}, edition {edition}, charged to {account}",
    "refused": "refusals of {account} for {image}",
    "lookups": "HEAD requests for {image} by {account}",
    "tokens": "tokens for {image} given to {account}",
    "downloader": "blobs of {image} sent to {account}",
    "bytes": "bytes of {image}, edition {edition}, {blob}",
}


class Fact(NamedTuple):
    kind: str
    pod: str = ""
    image: str = ""
    edition: int = 0
    account: str = ""
    blob: str = ""

    def __str__(self):
        return KINDS[self.kind].format(**self._asdict())


@dataclass
class Outcome:
    facts: dict = field(default_factory=dict)
    errors: list = field(default_factory=list)  # the kubelet's words
    # Of (pod, image, edition):
    named: set = field(default_factory=set)  # the node lacked it, and the pod had yet to ask for it
    pulled: set = field(default_factory=set)  # the kubelet pulled it for the pod, which ran it
    # Of (pod, image):
    abandoned: set = field(default_factory=set)  # the pod was deleted during the pull
    # Of images:
    retried: set = field(default_factory=set)  # a pull failed, so the kubelet may have tried again
    too_large: set = field(default_factory=set)
    refused_by_guard: set = field(default_factory=set)
    pauses: Counter = field(default_factory=Counter)
    # By a fact of the kind "bytes":
    sizes: dict = field(default_factory=dict)
    cuts: Counter = field(default_factory=Counter)  # downloads that ended before the blob did

    def note(self, kind, value, **about):
        self.facts[Fact(kind, **about)] = value

    def count(self, stage):
        """Add what the registries, the runtime and the proxy have to tell."""
        for (image, edition), names in stage.stored().items():
            self.note("stored", names, image=image, edition=edition)
        for image, editions in stage.editions.items():
            requests = [each for each in stage.node.link.requests if image in (each.repository, each.scope)]
            for fact, amount in self._tally(image, editions, requests).items():
                # How often the kubelet has tried again is a matter of time.
                is_repeated = image in self.retried and fact.kind in ("lookups", "tokens")
                self.facts[fact] = 1 if is_repeated or image in self.too_large else amount
        if stage.proxy:
            for line in stage.proxy.logs("feature.crashed"):
                self.note("crash", str(line))
            for pull in stage.proxy.client.pulls.list(recent=True):
                self.pauses[pull.image.partition("/")[2].partition(":")[0].partition("@")[0]] += pull.pauses

    def _tally(self, image, editions, requests):
        manifests, blobs, tally = {}, {}, Counter()
        for number, edition in enumerate(editions):
            manifests |= {each.digest: number for each in (edition.index, edition.manifest) if each}
            for position, blob in enumerate([edition.config, *edition.layers]):
                name = f"layer {position - 1}" if position else "config"
                fact = blobs.setdefault(blob.digest, Fact("bytes", image=image, edition=number, blob=name))
                self.sizes[fact] = blob.size
        for request in requests:
            about = {"image": image, "account": request.claimed or ANONYMOUS}
            if request.status == 429 or (request.status == 401 and request.claimed):
                self.note("refused", request.status, **about)
            elif request.status not in (200, 206):
                continue  # a challenge, or the caller left
            elif request.scope:
                tally[Fact("tokens", **about)] += 1
            elif request.method == "HEAD":
                tally[Fact("lookups", **about)] += 1
            elif request.kind == "manifests":
                tally[Fact("manifests", edition=manifests.get(request.reference, -1), **about)] += 1
            else:
                self.note("downloader", "some", **about)
                fact = blobs[request.reference]
                tally[fact] += request.bytes_sent
                self.cuts[fact] += request.offset + request.bytes_sent < self.sizes[fact]
        return +tally
