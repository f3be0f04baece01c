"""A scene as plain values: the node's settings, the images, and steps that never look at a clock."""

from dataclasses import dataclass, field, fields

from tests.real.harness import OTHER_REGISTRY, PRIVATE_REGISTRY, THIRD_REGISTRY

#: "open" knows no accounts, "hub" serves callers with one or without, and "private" needs one.
HOSTS = {"open": THIRD_REGISTRY, "hub": OTHER_REGISTRY, "private": PRIVATE_REGISTRY}
PASSWORDS = {"alice": "alice's own", "bob": "bob's own", "carol": "carol's own"}
#: Each Secret is named after its account, and is for both registries that know accounts.
SECRETS = PASSWORDS | {"carol": "a wrong one"}
ANONYMOUS = "anonymous"


class _Brief:
    def __str__(self):
        shown = [
            f"{each.name}={value}" if position else str(value)
            for position, each in enumerate(fields(self))
            if (value := getattr(self, each.name)) != each.default
        ]
        return f"{type(self).__name__}({', '.join(shown)})".replace("'", "")


@dataclass(frozen=True)
class Registry(_Brief):
    name: str
    auth: str | None = None
    latency_seconds: float = 0
    ignore_range: bool = False


@dataclass(frozen=True)
class Image(_Brief):
    """A repository with one tag. Each move of the tag makes an edition, which differs in its last layer."""

    name: str
    registry: str
    layers_mib: tuple[float, ...]
    multi_arch: bool = False
    small_files: bool = False


@dataclass(frozen=True)
class Pod(_Brief):
    """As a step, it creates the pod, with a container for each image."""

    name: str
    images: tuple[str, ...] = ()  # with none, it runs an image that is on the node
    secrets: tuple[str, ...] = ()
    policy: str = "IfNotPresent"
    by_digest: bool = False
    #: "init": in an init container, until `Release`. "volume": for a ConfigMap that never comes.
    waits: str | None = None
    exits: bool = False
    writes_mib: int = 0  # into its writable layer
    critical: bool = False  # so the kubelet never evicts it

    def accounts(self, image):
        """Those that the kubelet would try for the image, in order."""
        if image.registry == "open" or not self.secrets:
            return [ANONYMOUS]
        good = [position for position, name in enumerate(self.secrets) if SECRETS[name] == PASSWORDS[name]]
        return list(self.secrets[: good[0] + 1] if good else self.secrets)


@dataclass(frozen=True)
class Release(_Brief):
    """Ends the pod's init container."""

    pod: str


@dataclass(frozen=True)
class Delete(_Brief):
    pod: str


@dataclass(frozen=True)
class Expire(_Brief):
    """The pod's `activeDeadlineSeconds` passes. The kubelet doesn't look while it waits for a volume."""

    pod: str


@dataclass(frozen=True)
class MoveTag(_Brief):
    image: str


@dataclass(frozen=True)
class Quota(_Brief):
    """The account may get this many more manifests from the hub. None lifts the quota."""

    account: str
    manifests: int | None


@dataclass(frozen=True)
class Rate(_Brief):
    mib_per_second: float


@dataclass(frozen=True)
class Freeze(_Brief):
    """No layer of the image gets past this share until `Thaw`."""

    image: str
    share: float


@dataclass(frozen=True)
class Thaw(_Brief):
    image: str


@dataclass(frozen=True)
class Reach(_Brief):
    """Waits until this share of one of the image's layers has been sent, or nobody is going to fetch it."""

    image: str
    share: float


@dataclass(frozen=True)
class Settle(_Brief):
    """Waits until each pod has come as far as it can, and the link is quiet. Pods that failed are deleted."""


@dataclass(frozen=True)
class Settings(_Brief):
    containerd: str
    discard_unpacked_layers: bool = False
    max_concurrent_unpacks: int | None = None
    has_pause_image: bool = True
    verifies_credentials: bool = False  # KEP-2535
    max_pulls: int | None = None  # 1 is the kubelet's serial puller
    disk_mib: int | None = None
    disk_inodes: int | None = None
    collects_new_images: bool = False


@dataclass
class Scene:
    seed: int
    settings: Settings
    registries: dict[str, Registry]
    acts: list[str] = field(default_factory=list)
    images: dict[str, Image] = field(default_factory=dict)
    steps: list = field(default_factory=list)

    @property
    def pods(self):
        return {step.name: step for step in self.steps if isinstance(step, Pod)}

    def __str__(self):
        parts = [self.settings, *self.registries.values(), *self.images.values()]
        steps = [f"{number:3} {step}" for number, step in enumerate(self.steps)]
        return "\n".join([*(f"    {part}" for part in parts), *steps])
