"""Fault: a delay or an error injected into calls."""

from typing import Literal, Self

from pydantic import Field, model_validator

from criproxy.policy.match import Match, Patterns
from criproxy.policy.model import Document, Invalid, Model
from criproxy.policy.units import Duration, PositiveDuration


class FaultMatch(Match):
    """`matches` and `is_empty` consider the subject alone, not `methods`."""

    methods: Patterns | None = Field(default=None, description="CRI methods, such as `PullImage`.")


class FaultError(Model):
    code: str = Field(default="Unavailable", description="The gRPC status code, by name.")
    message: str = Field(default="", description="The error's text.")


class StreamFault(Model):
    after_messages: int = Field(default=0, ge=0, description="Messages to let pass first.")
    action: Literal["Fail", "Drop", "Duplicate", "Delay"] = Field(
        description="What happens to the stream then."
    )


class FaultSpec(Model):
    match: FaultMatch = Field(default=FaultMatch(), description="The calls that it hits.")
    when: Literal["Before", "After"] = Field(
        default="Before", description="With `After`, the runtime has acted and the caller doesn't learn it."
    )
    skip: int = Field(default=0, ge=0, description="Matching calls to let pass first.")
    times: int | None = Field(default=None, ge=1, description="How many calls it hits; all, if left out.")
    probability: float = Field(default=1.0, ge=0, le=1, description="The chance that a matching call is hit.")
    seed: int | None = Field(default=None, description="Makes the draws for `probability` repeatable.")
    expires_after: PositiveDuration | None = Field(
        default=None, description="How long the fault stays in force."
    )
    delay: Duration = Field(default="0s", validate_default=True, description="How long a call is delayed.")
    hold: bool = Field(default=False, description="Hold the call until the fault is released.")
    error: FaultError | None = Field(default=None, description="The error that the caller gets.")
    stream: StreamFault | None = Field(default=None, description="A fault in the middle of a stream.")

    @model_validator(mode="after")
    def _does_something(self) -> Self:
        if not (self.delay or self.hold or self.error or self.stream):
            raise Invalid("the fault does nothing", "add delay, hold, error or stream")
        return self


class Fault(Document):
    """Delays or fails calls, for tests. Needs `--enable-faults`."""

    kind: Literal["Fault"] = Field(default="Fault", description="The kind of policy.")
    spec: FaultSpec = Field(description="Which calls are hit, and how.")
