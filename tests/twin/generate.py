"""Makes a scene from a seed: settings, and one or two acts.

Without a proxy, a scene must have one outcome however slow the machine is. So pods that race for an image
are put in order with `Freeze`, and pods that are alive while the disk is full can't be evicted.
"""

import random
from dataclasses import replace

from tests.real.harness import CONTAINERD_VERSIONS
from tests.twin.scene import (
    ANONYMOUS,
    HOSTS,
    Delete,
    Expire,
    Freeze,
    Image,
    MoveTag,
    Pod,
    Quota,
    Rate,
    Reach,
    Registry,
    Release,
    Scene,
    Settings,
    Settle,
    Thaw,
)

GOOD_SECRETS = [("alice",), ("bob",), ("carol", "alice"), ("bob", "alice")]
DISK_MIB = 100
FAST = Rate(25)


class _Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick, self.between = self.random.choice, self.random.randint
        # Drawn alike whichever versions are installed, so that the rest of the scene stays the same.
        containerd = CONTAINERD_VERSIONS[int(self.random.random() * len(CONTAINERD_VERSIONS))]
        has_unpack_limit = tuple(map(int, containerd.split("."))) >= (2, 2)
        discards = self.chance(0.3)
        settings = Settings(
            containerd,
            discard_unpacked_layers=discards,
            max_concurrent_unpacks=3 if self.chance(0.8) and has_unpack_limit and not discards else None,
            has_pause_image=self.chance(0.7),
            verifies_credentials=self.chance(0.5),
            max_pulls=self.pick([None, None, None, 1, 2, 3]),
        )
        auth = {"open": None, "hub": "bearer", "private": self.pick(["basic", "bearer"])}
        registries = {
            name: Registry(name, auth[name], self.pick([0, 0, 0.03, 0.1]), self.chance(0.25))
            for name in HOSTS
        }
        self.scene = Scene(seed, settings, registries)

    def chance(self, share):
        return self.random.random() < share

    def set(self, **settings):
        self.scene.settings = replace(self.scene.settings, **settings)

    def add(self, *steps):
        self.scene.steps += steps

    def image(self, *layers_mib, registry=None, **options):
        name = f"image-{len(self.scene.images)}"
        options.setdefault("multi_arch", self.chance(0.25))
        self.scene.images[name] = Image(name, registry or self.pick(list(HOSTS)), layers_mib, **options)
        return name

    def pod(self, role, *images, **options):
        """Unless told otherwise, it has what it needs to get its images."""
        is_private = any(self.scene.images[image].registry == "private" for image in images)
        options.setdefault("secrets", self.pick(GOOD_SECRETS) if is_private or self.chance(0.4) else ())
        options.setdefault("policy", self.pick(["IfNotPresent", "IfNotPresent", "Always"]))
        self.add(pod := Pod(f"{role}-{len(self.scene.pods)}", images, **options))
        return pod


def wander(w):
    """Any pods do anything with a few images, one thing at a time."""
    images = [w.image(*w.pick([(1,), (2, 1)]), registry=name) for name in ("private", w.pick(list(HOSTS)))]
    waiting = []
    for _ in range(7):
        if waiting and w.chance(0.4):
            pod = waiting.pop(w.random.randrange(len(waiting)))
            ends = [Delete, Expire, *[Release] * 3] if pod.waits == "init" else [Delete, Delete]
            w.add(w.pick(ends)(pod.name))
        else:
            pod = w.pod(
                "any",
                *w.random.sample(images, w.pick([1, 1, 2])),
                secrets=w.pick([(), (), ("carol",), *GOOD_SECRETS]),
                policy=w.pick(["IfNotPresent"] * 4 + ["Always", "Always", "Never"]),
                by_digest=w.chance(0.15),
                waits=w.pick([None, None, "init", "init", "volume"]),
                exits=w.chance(0.2),
            )
            waiting += [pod] if pod.waits else []
        w.add(Settle())
        if w.chance(0.25):
            w.add(MoveTag(w.pick(images)))
    for pod in waiting:
        if pod.waits == "init":
            w.add(Release(pod.name), Settle())


def stranger(w):
    """A pod with a Secret names a private image, and then a pod that has no right to it."""
    image = w.image(2, registry="private")
    owner = w.pod("owner", image, waits=w.pick(["init", "init", "volume"]))
    w.add(Settle())
    expire, release = (Expire, Release) if owner.waits == "init" else (Delete, None)
    if end := w.pick([Delete, Delete, expire, None, release]):
        w.add(end(owner.name), Settle())
    policy = w.pick(["IfNotPresent", "IfNotPresent", "Never"])
    w.pod("stranger", image, secrets=w.pick([(), (), ("carol",)]), policy=policy)
    w.add(Settle())


def moving_tag(w):
    """A tag moves while a pod is in its init container, perhaps with the old layer half fetched."""
    image, midway = w.image(*w.pick([(4,), (2, 4)])), w.chance(0.3)
    w.add(*[Freeze(image, 0.5)] * midway)
    pod = w.pod("late", image, waits="init", policy=w.pick(["IfNotPresent"] * 3 + ["Always"]))
    w.add(Settle(), *[Thaw(image)] * midway, MoveTag(image), Release(pod.name), Settle())


def quota(w):
    """Each account can afford just what its pods name. Then one asks for more, and another goes on."""
    images = [w.image(1, registry="hub", multi_arch=False) for _ in range(w.between(2, 4) + 2)]
    *own, public, one_more = images
    w.add(Quota("alice", len(own)), Quota(ANONYMOUS, 1))
    payer = w.pod("payer", *own, secrets=w.pick([("alice",), ("carol", "alice")]), waits="init")
    w.add(Settle())
    w.pod("anonymous", public, secrets=())
    w.add(Settle(), Release(payer.name), Settle())
    if w.chance(0.5):
        w.pod("over", one_more, secrets=w.pick([(), ("alice",)]))
        w.add(Settle())
        w.pod("other", w.pick([public, one_more]), secrets=("bob",), policy="Always")
        w.add(Settle())
    w.add(Quota("alice", None), Quota(ANONYMOUS, None))


def replacement(w):
    """Pods are deleted in the middle of one download. Most have a successor."""
    image, deaths = w.image(18), w.between(1, 2)
    secrets = w.pick(GOOD_SECRETS)
    slow = w.scene.settings.max_concurrent_unpacks and w.image(2, 2)
    if slow:  # it takes every slot for unpacking, and leaves one for downloading
        w.set(max_concurrent_unpacks=2, max_pulls=None)
        w.add(Freeze(slow, 0.5))
        w.pod("slow", slow)
        w.add(Reach(slow, 0.5), Settle())
    for death in range(deaths):
        w.add(Freeze(image, share := (0.5, 0.8)[death]))
        pod = w.pod("replaced", image, secrets=secrets)
        w.add(Reach(image, share), Settle(), Delete(pod.name), Settle())
    if w.chance(0.8):
        w.pod("successor", image, secrets=secrets)
        w.add(Settle())
    w.add(*[Thaw(slow)] if slow else [], Thaw(image), Settle())


def overtaking(w):
    """Small images arrive while a large one has the link, and its tag may move meanwhile."""
    w.set(max_pulls=w.pick([None, None, 3]))
    large = w.image(*w.pick([(24,), (24,), (12, 12)]))
    w.add(Rate(4))
    pod = w.pod("large", large)
    w.add(Reach(large, 0.15), *[MoveTag(large)] * w.chance(0.5))
    for share in (0.3, 0.5)[: w.between(1, 2)]:
        w.pod("small", w.image(w.between(2, 4)))
        w.add(Reach(large, share))
    w.add(Settle(), FAST)
    if w.chance(0.3):
        w.pod("again", large, secrets=pod.secrets)
        w.add(Settle())


def interruptions(w):
    """Small pods come one after another, while a pod with a large image is in its init container."""
    large = w.image(16)
    name = w.scene.images[large].registry
    w.scene.registries[name] = replace(w.scene.registries[name], ignore_range=w.chance(0.6))
    w.add(Rate(8))
    pod = w.pod("large", large, waits="init")
    for share in (0.4, 0.6, 0.8):
        w.add(Freeze(large, share), Reach(large, share))
        w.pod("small", small := w.image(2), exits=w.chance(0.5))
        w.add(Reach(small, 1))
    w.add(Thaw(large), Release(pod.name), Settle(), FAST)


def storm(w):
    """Five pods at once, each with images of its own."""
    w.add(Rate(6))
    waiting = []
    for mib in (12, *w.random.sample([1, 2, 3, 4, 6], 4)):
        layers = w.pick([(mib,), (mib / 2, mib / 2)])
        images = [w.image(*layers, small_files=mib < 6 and w.chance(0.5))]
        images += [w.image(2)] if w.chance(0.3) else []
        pod = w.pod("storm", *images, waits=w.pick([None, None, "init"]))
        waiting += [Release(pod.name)] if pod.waits else []
    w.add(Settle(), *waiting, Settle(), FAST)


def replicas(w):
    """Pods with all kinds of Secrets ask for an image that is on its way."""
    w.set(max_pulls=None)
    image = w.image(4, registry=w.pick(["hub", "private"]))
    w.add(Freeze(image, 0.5))
    first = w.pod("first", image, secrets=("alice",))
    w.add(Reach(image, 0.5))
    for secrets in w.random.sample([first.secrets, first.secrets, ("bob",), ("carol",), ()], 3):
        w.pod("replica", image, secrets=secrets)
    w.add(Settle(), Thaw(image), Settle())


def frozen_registry(w):
    """A pod that can't start names an image that never arrives. Another pod must not wait for that."""
    if w.chance(0.7):  # where the whole node has three download slots, and a sandbox needs one
        w.set(containerd=CONTAINERD_VERSIONS[-1], has_pause_image=False)
    image = w.image(3, 3, 3, 3)
    w.add(Freeze(image, 0.5))
    w.pod("stuck", image, waits="volume")
    w.add(Settle())
    w.pod("small", w.image(1))
    w.add(Settle(), Thaw(image), Settle())


def hoarder(w):
    """A pod that can't start names more than the disk holds, in bytes or in files. Others need the room."""
    by_files = w.chance(0.3)
    w.set(disk_mib=DISK_MIB, disk_inodes=3000 if by_files else None)
    w.pod("bystander")
    images = [w.image(4 if by_files else 6, small_files=by_files) for _ in range(w.between(6, 8))]
    w.pod("hoarder", *images, waits=w.pick(["init", "volume"]))
    w.add(Settle(), Rate(8))
    writes = w.pick([0, 0, 14])
    w.pod("ordinary", w.image(4 if by_files or writes else 10, small_files=by_files), writes_mib=writes)
    w.add(Settle())


def full_disk(w):
    """The disk is full of what the kubelet frees under pressure, or an image can never fit."""
    filler = w.pick(["job", "job", "image", None])
    w.set(disk_mib=DISK_MIB, collects_new_images=filler == "image")
    w.pod("bystander", critical=True)
    if filler == "job":
        w.pod("job", exits=True, writes_mib=70, critical=True)
    elif filler == "image":
        w.set(discard_unpacked_layers=False)
        pod = w.pod("former", w.image(35), critical=True)
        w.add(Settle(), Delete(pod.name))
    w.add(Settle())
    image = w.image(30 if filler else 60)
    w.add(*[Freeze(image, 0.5)] if filler else [])
    w.pod("next", image, critical=True)
    w.add(*[Reach(image, 0.5), Settle(), Thaw(image)] if filler else [], Settle())


SHORT = (stranger, moving_tag, quota, replicas)
#: Seeds take turns at these.
FIRST = (overtaking, wander, replacement, hoarder, interruptions, storm, wander, frozen_registry, full_disk)
ALONE = (wander, hoarder, full_disk)


def generate(seed):
    writer = _Writer(seed)
    first = FIRST[seed % len(FIRST)]
    writer.add(FAST)
    for act in [first] if first in ALONE else [first, SHORT[seed % len(SHORT)]]:
        writer.scene.acts.append(act.__name__)
        act(writer)
    return writer.scene
