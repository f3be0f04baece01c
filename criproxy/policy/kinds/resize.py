"""ResizePolicy: which in-place resizes are accepted."""

from typing import Literal, Self

from pydantic import Field, model_validator

from criproxy.policy.match import Match
from criproxy.policy.model import Document, FreeForm, Invalid, Model
from criproxy.policy.units import PositiveDuration


class Validation(Model):
    expression: str = Field(min_length=1, description="CEL; true accepts the resize.")
    message: str | None = Field(default=None, description="The reason given for a decline.")
    message_expression: str | None = Field(default=None, description="CEL that yields the reason.")


class Plugin(Model):
    name: str | None = Field(default=None, description="The entry point of an installed Python plugin.")
    config: FreeForm = Field(default={}, description="Handed to the plugin.")
    endpoint: str | None = Field(default=None, description="The socket of a gRPC plugin: `unix:///path`.")

    @model_validator(mode="after")
    def _is_named_one_way(self) -> Self:
        if (self.name is None) == (self.endpoint is None):
            raise Invalid("a plugin has either a name or an endpoint", "give exactly one of them")
        return self


class ResizeSpec(Model):
    scope: Literal["Container", "Pod"] = Field(
        default="Container", description="Judge the resizes of containers, or of whole pods."
    )
    mode: Literal["Enforce", "Audit"] = Field(
        default="Enforce", description="`Audit` reports a decline, and accepts the resize."
    )
    failure_policy: Literal["Fail", "Ignore"] = Field(
        default="Fail", description="Whether to decline when the policy itself breaks or times out."
    )
    timeout: PositiveDuration = Field(
        default="2s", validate_default=True, description="How long the policy may take to decide."
    )
    match: Match = Field(default=Match(), description="The resizes that it judges; all, if left out.")
    validations: tuple[Validation, ...] = Field(default=(), description="Rules that must all hold.")
    plugin: Plugin | None = Field(default=None, description="Decides in place of `validations`.")

    @model_validator(mode="after")
    def _decides_one_way(self) -> Self:
        if self.validations and self.plugin:
            raise Invalid("a policy has either validations or a plugin", "split it in two", at=("plugin",))
        if not self.validations and not self.plugin:
            raise Invalid("the policy decides nothing", "add validations or a plugin")
        return self


class ResizePolicy(Document):
    """Judges in-place resizes. Policies run in name order, and the first decline wins."""

    kind: Literal["ResizePolicy"] = Field(default="ResizePolicy", description="The kind of policy.")
    spec: ResizeSpec = Field(description="What is judged, and how.")
