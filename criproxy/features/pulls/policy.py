"""PullPolicy: how image pulls are scheduled. Prepull: images to keep on the node."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, field_validator

from criproxy.cri.images import DOCKER_HUB, is_image_id
from criproxy.policy import names
from criproxy.policy.load import PolicySet
from criproxy.policy.match import Match, Spec
from criproxy.policy.model import Document, Invalid, Model
from criproxy.policy.units import Bytes, Duration, PositiveDuration


def _check_host(host: str) -> str:
    """As it is spelt in a normalised image reference."""
    if not re.fullmatch(r"(?:[A-Za-z0-9.-]+|\[[0-9A-Fa-f:]+\])(?::[0-9]+)?", host):
        raise Invalid(
            "not a registry's host", "write it like docker.io or registry.example:5000, with no path or *"
        )
    return DOCKER_HUB if host.lower() in ("index.docker.io", "registry-1.docker.io") else host.lower()


class RegistryLimit(Model):
    host: Annotated[str, AfterValidator(_check_host)] = Field(
        min_length=1, description="The registry, such as `docker.io` or `registry.example:5000`."
    )
    max_parallel: int = Field(ge=1, description="The most pulls from it at once.")


class PriorityRule(Model):
    match: Match = Field(default=Match(), description="The pulls that get this priority.")
    priority: int = Field(
        ge=-(2**31), lt=2**31, description="Higher goes first. It is on the scale of pods' own priorities."
    )

    @field_validator("match")
    @classmethod
    def _names_no_container(cls, match: Match) -> Match:
        if match.containers:
            cure = "match its images or pods instead"
            raise Invalid("would never match, because a pull names no container", cure, at=("containers",))
        return match


class Progress(Model):
    interval: PositiveDuration = Field(
        default="10s",
        validate_default=True,
        description="How often a pull's Event and pod condition are updated.",
    )
    pod_condition: bool = Field(
        default=False, description="Keep the condition `criproxy/ImagesPulled` on pods."
    )


class PullSpec(Spec):
    max_parallel: int | None = Field(
        default=None,
        ge=1,
        description="The most pulls at the runtime at once; 1 is serial. Left out, criproxy adapts.",
    )
    max_parallel_large: int | None = Field(
        default=None,
        ge=1,
        description="The most large pulls that may be downloading at once. Left out, criproxy adapts.",
    )
    large_above: Bytes | None = Field(
        default=None,
        description="A pull is large if it lacked more than this when it was sized, and only large ones are "
        "paused. Beside `maxParallelLarge` it defaults to `100Mi`.",
    )
    preempt: bool = Field(
        default=True,
        description="If false, only background work is paused: a pull found to be large "
        "runs on, within `maxParallel`.",
    )
    queue_timeout: Duration = Field(
        default="1h",
        validate_default=True,
        description="How long a limit may keep a pull waiting at a stretch; `0s` is off.",
    )
    stall_timeout: Duration = Field(
        default="5m",
        validate_default=True,
        description="How long a pull may get no new byte where some are due; `0s` is off.",
    )
    pull_timeout: Duration = Field(
        default="0s", validate_default=True, description="How long a pull may be at the runtime; `0s` is off."
    )
    max_io_pressure: float | None = Field(
        default=None,
        alias="maxIOPressure",
        ge=0,
        le=100,
        description="Above this disk pressure, in percent, pulls run one at a time.",
    )
    prefetch: bool = Field(
        default=True,
        description="With `--kubeconfig`, fetch the layers of a new pod's images before the kubelet asks.",
    )
    max_image_size: Annotated[Bytes, Field(gt=0)] | None = Field(
        default=None, description="Refuse to download an image whose compressed layers add up to more."
    )
    disk_guard: bool = Field(
        default=True,
        description="Refuse an image that can't fit on the disk even once the kubelet has freed what it can.",
    )
    registries: tuple[RegistryLimit, ...] = Field(default=(), description="Limits for single registries.")
    priorities: tuple[PriorityRule, ...] = Field(
        default=(),
        description="The first rule that matches gives a pull its priority; else it has its pod's, or 0.",
    )
    progress: Progress = Field(
        default=Progress(), description="How progress shows on pods, with `--kubeconfig`."
    )

    @property
    def large_bytes(self) -> int:
        return 100 * 2**20 if self.large_above is None else self.large_above

    @field_validator("registries")
    @classmethod
    def _each_host_once(cls, limits: tuple[RegistryLimit, ...]) -> tuple[RegistryLimit, ...]:
        hosts: set[str] = set()
        for index, limit in enumerate(limits):
            if limit.host in hosts:
                raise Invalid("this registry already has a limit", "keep one of the two", at=(index, "host"))
            hosts.add(limit.host)
        return limits


class PullPolicy(Document):
    """How image pulls are scheduled. A node takes one, and the defaults hold without it."""

    only_one = True

    kind: Literal["PullPolicy"] = Field(default="PullPolicy", description="The kind of policy.")
    spec: PullSpec = Field(default=PullSpec(), description="The limits on pulls.")


def _check_image(image: str) -> str:
    if (
        is_image_id(image)
        or re.search(r"[^\w.:/@\[\]-]", image, re.ASCII)
        or any(names.check_image(image, ()))
    ):
        raise Invalid(
            "not an image's name", "write it like registry.example/model:7, in lower case and with no *"
        )
    return image


def _check_secret(secret: str) -> str:
    if not re.fullmatch(r"[a-z0-9][-a-z0-9]{0,62}/[a-z0-9][-a-z0-9.]{0,252}", secret):
        raise Invalid("not a Secret's name", "write NAMESPACE/NAME, such as ml/registry")
    return secret


class PrepullSpec(Spec):
    images: tuple[Annotated[str, Field(max_length=512), AfterValidator(_check_image)], ...] = Field(
        min_length=1, max_length=100, description="Up to 100. Each is pulled whenever the node lacks it."
    )
    pull_secrets: tuple[Annotated[str, AfterValidator(_check_secret)], ...] = Field(
        default=(),
        max_length=16,
        description="Up to 16 Secrets, as `NAMESPACE/NAME`, tried in order. With one, only layers are kept.",
    )
    spread_over: Duration = Field(
        default="0s",
        validate_default=True,
        description="Each node begins at a moment of its own within this time.",
    )
    keep: bool = Field(
        default=False,
        description="Keep the images while the policy stands, unless a pod would be evicted for them.",
    )


class Prepull(Document):
    """Images that are fetched in the background, and kept on the node."""

    kind: Literal["Prepull"] = Field(default="Prepull", description="The kind of policy.")
    spec: PrepullSpec = Field(description="The images, and how to get them.")


def spec_in(policies: PolicySet) -> PullSpec:
    return next((policy.spec for policy in policies.of(PullPolicy)), PullSpec())
