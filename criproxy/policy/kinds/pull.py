"""PullPolicy: how image pulls are scheduled."""

from typing import Literal

from pydantic import Field

from criproxy.policy.match import Match
from criproxy.policy.model import Document, Metadata, Model
from criproxy.policy.units import Bytes, Duration, PositiveDuration


class RegistryLimit(Model):
    host: str = Field(
        min_length=1, description="The registry, such as `docker.io` or `registry.example:5000`."
    )
    max_parallel: int = Field(ge=1, description="The most pulls from it at once.")


class PriorityRule(Model):
    match: Match = Field(default=Match(), description="The pulls that get this priority.")
    priority: int = Field(description="Higher goes first. A pull that no rule matches has 0.")


class Progress(Model):
    interval: PositiveDuration = Field(
        default="10s", validate_default=True, description="How often a running pull's progress is reported."
    )
    pod_condition: bool = Field(default=False, description="Also show progress as a condition on the pod.")


class PullSpec(Model):
    max_parallel: int = Field(
        default=6, ge=1, description="The most pulls at the runtime at once; 1 is serial."
    )
    max_parallel_large: int = Field(
        default=2, ge=1, description="How many of those may be large. Capped at `maxParallel`."
    )
    large_above: Bytes = Field(
        default="100Mi",
        validate_default=True,
        description="A pull is large if it had more than this to fetch when it was first sized.",
    )
    preempt: bool = Field(
        default=True,
        description="If false, no pull is paused: one found to be large runs on, within `maxParallel`.",
    )
    queue_timeout: Duration = Field(
        default="1h", validate_default=True, description="How long a pull may wait for its turn."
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
    registries: tuple[RegistryLimit, ...] = Field(default=(), description="Limits for single registries.")
    priorities: tuple[PriorityRule, ...] = Field(default=(), description="Which waiting pulls go first.")
    progress: Progress = Field(default=Progress(), description="How progress is reported.")


class PullPolicy(Document):
    """How image pulls are scheduled. There is at most one, and the defaults hold without it."""

    kind: Literal["PullPolicy"] = Field(default="PullPolicy", description="The kind of policy.")
    spec: PullSpec = Field(default=PullSpec(), description="The limits on pulls.")


DEFAULT_PULL_POLICY = PullPolicy(metadata=Metadata(name="default"))
