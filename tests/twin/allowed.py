"""The ways in which a node with criproxy may differ from one without. Anything else is a fault.

The page on pulls names each of them. No entry excuses a pod that fares otherwise.
"""

from dataclasses import dataclass

from tests.twin.outcome import Fact, Outcome
from tests.twin.scene import Scene

#: What a download that is cut may lose: containerd's buffer, and those of the sockets.
IN_FLIGHT_BYTES = 2 * 2**20
#: What one pull costs. containerd may get one token to resolve a tag, and another to fetch.
REQUESTS = {"lookups": 1, "tokens": 2}
COUNTED = ("manifests", "bytes", *REQUESTS)


@dataclass(frozen=True)
class Difference:
    fact: Fact
    scene: Scene
    direct: Outcome
    proxied: Outcome

    @property
    def values(self):
        absent = 0 if self.fact.kind in COUNTED else None
        return self.direct.facts.get(self.fact, absent), self.proxied.facts.get(self.fact, absent)

    @property
    def image(self):
        return self.scene.images[self.fact.image]

    def is_by(self, pod):
        """Whether the kubelet would use the fact's account, if it has one, for this pod."""
        return self.fact.account in ("", *self.scene.pods[pod].accounts(self.image))

    def namers(self):
        """Each pod and edition for which the fact's image could be fetched ahead, on the fact's account."""
        named = self.direct.named
        return {
            (pod, edition) for pod, image, edition in named if image == self.fact.image and self.is_by(pod)
        }

    def has_downloaded(self, pod, edition):
        """Without a proxy. A pull that found the image there, at another's expense, is no download."""
        name, direct = self.fact.image, self.direct
        paid = Fact("manifests", "", name, edition, self.scene.pods[pod].accounts(self.image)[-1])
        return paid in direct.facts and (
            (pod, name, edition) in direct.pulled or (pod, name) in direct.abandoned
        )


@dataclass(frozen=True)
class Leeway:
    """How far a count may rise or fall. For another fact, 1 lets it appear or vanish."""

    more: float = 0
    fewer: float = 0


def fetched_in_vain(d):
    """An image that a bound pod names, but never comes to download, may be fetched once for that pod, on the
    account that the kubelet would have used. A pod that pulls it later is then spared that download."""
    fact = d.fact
    if fact.kind not in ("manifests", "bytes", "downloader", "refused"):
        return None
    is_shared = fact.kind == "bytes" and fact.blob not in ("config", f"layer {len(d.image.layers_mib)}")
    any_edition = is_shared or fact.kind in ("downloader", "refused")

    def in_vain(namers):
        return sum(
            not d.has_downloaded(pod, edition)
            for pod, edition in namers
            if any_edition or edition == fact.edition
        )

    each = {"manifests": 1 + d.image.multi_arch, "bytes": d.proxied.sizes.get(fact)}.get(fact.kind, 1)
    is_spared = fact.kind in ("manifests", "downloader") and any(
        other.account != fact.account
        and other._replace(account=fact.account) == fact
        and in_vain(Difference(other, d.scene, d.direct, d.proxied).namers())
        for other in d.proxied.facts
    )
    return Leeway(more=each * in_vain(d.namers()), fewer=each * is_spared)


def asked_again(d):
    """A prefetch and each resume cost one more HEAD request, with its tokens, on the same account."""
    if d.fact.kind in REQUESTS and (namers := d.namers()):
        cuts = max((n for fact, n in d.proxied.cuts.items() if fact.image == d.fact.image), default=0)
        pulls = len({pod for pod, _ in namers}) + max(cuts, d.proxied.pauses[d.fact.image])
        return Leeway(more=pulls * REQUESTS[d.fact.kind])


def shared_pull(d):
    """Pods that ask for one image with the same credentials at the same time share those requests."""
    if d.fact.kind in REQUESTS and d.values[1]:
        pods = {pod for pod, edition in d.namers() if (pod, d.fact.image, edition) in d.direct.pulled}
        return Leeway(fewer=max(0, len(pods) - 1) * REQUESTS[d.fact.kind])


def sent_again(d):
    """A download that is interrupted loses the bytes in flight. A registry that ignores Range sends the layer
    at most twice."""
    if d.fact.kind == "bytes" and (cuts := d.proxied.cuts[d.fact]):
        size = d.proxied.sizes[d.fact]
        ignores_range = d.scene.registries[d.image.registry].ignore_range
        return Leeway(more=size if ignores_range else min(size, cuts * IN_FLIGHT_BYTES))


def deleted_pod(d):
    """A deleted pod's pull ends early, so its image isn't left on the node unless another pod pulls it."""
    pods = [pod for pod, image in d.direct.abandoned if image == d.fact.image and d.is_by(pod)]
    if pods and d.fact.kind in REQUESTS:
        return Leeway(fewer=len(pods) * REQUESTS[d.fact.kind])
    if pods and not any(image == d.fact.image for _, image, _ in d.direct.pulled):
        return {"stored": Leeway(fewer=1), "bytes": Leeway(fewer=d.direct.sizes.get(d.fact))}.get(d.fact.kind)


def no_room(d):
    """A pull that fails for lack of room anyway is refused before it fills the disk."""
    refused = d.proxied.refused_by_guard & d.direct.too_large
    if refused and (d.fact.kind == "disk" or (d.fact.kind == "bytes" and d.fact.image in refused)):
        return Leeway(fewer=1)


ALLOWED = (fetched_in_vain, asked_again, shared_pull, sent_again, deleted_pod, no_room)


def excuses(difference):
    """The names of the entries that together allow the difference. With none, it is a fault."""
    direct, proxied = difference.values
    if difference.fact.kind in COUNTED:
        change = proxied - direct
    elif None in (direct, proxied):
        change = 1 if direct is None else -1
    else:
        return []
    leeways = {entry.__name__: entry(difference) or Leeway() for entry in ALLOWED}
    amounts = {name: leeway.more if change > 0 else leeway.fewer for name, leeway in leeways.items()}
    return (
        [name for name, amount in amounts.items() if amount] if abs(change) <= sum(amounts.values()) else []
    )
