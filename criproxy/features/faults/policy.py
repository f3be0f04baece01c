"""Fault: a delay, a hold or an error injected into calls, or into the messages of a stream."""

from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, WithJsonSchema, model_validator

from criproxy.core.patterns import Globs
from criproxy.cri.methods import METHODS, check_method_name
from criproxy.policy.match import MAX_PATTERN, Match
from criproxy.policy.model import Document, Invalid, Model
from criproxy.policy.problems import suggest
from criproxy.policy.units import Duration, PositiveDuration
from criproxy.relay.call import Code, Method, Shape

MAX_MESSAGE = 16_384
#: The largest whole number that JSON carries exactly.
MAX_COUNT = 2**53

#: The node turns NotReady while these fail, so only their own name selects them.
VITAL_METHODS = frozenset(
    {"Version", "Status", "ListPodSandbox", "ListContainers", "StreamPodSandboxes", "StreamContainers"}
)

_CODES = {
    spelling.replace("_", "").lower(): code
    for code in Code
    for spelling in (code.name, code.label, str(code.value))
}


def parse_code(text: str) -> Code:
    """An error code in Go's spelling or gRPC's, or by number: `NotFound`, `NOT_FOUND`, `5`."""
    code = _CODES.get(text.replace("_", "").lower())
    if code is None:
        raise Invalid("not a gRPC code", suggest(text, [code.label for code in Code if code is not Code.OK]))
    if code is Code.OK:
        raise Invalid("OK is no error, and criproxy never fakes a success", "choose another code")
    return code


def _is_wild(pattern: str) -> bool:
    return "*" in pattern or "?" in pattern


class _Wildcards:
    """A pattern that starts with a slash is for the whole path, and any other for its last part."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._paths = Globs(pattern for pattern in patterns if pattern.startswith("/"))
        self._names = Globs(pattern for pattern in patterns if not pattern.startswith("/"))

    def cover(self, method: Method) -> bool:
        name = method.path.rpartition("/")[2]
        return name not in VITAL_METHODS and (self._names.matches(name) or self._paths.matches(method.path))


def _check_method(text: str) -> str:
    if not _is_wild(text):
        try:
            return check_method_name(text)
        except ValueError as error:
            raise Invalid("unknown method", str(error).rpartition("is no CRI method; ")[2]) from None
    if text.startswith("/") or any(map(_Wildcards([text]).cover, METHODS.values())):
        return text
    if spared := sorted(filter(Globs([text]).matches, VITAL_METHODS)):
        raise Invalid("a wildcard spares what keeps the node Ready", f"name {' and '.join(spared)} outright")
    raise Invalid("matches no CRI method", "write a name such as PullImage, or a pattern such as *Container")


MethodPattern = Annotated[str, Field(min_length=1, max_length=MAX_PATTERN), AfterValidator(_check_method)]
CodeName = Annotated[
    str, AfterValidator(lambda text: parse_code(text).label), WithJsonSchema({"type": ["string", "integer"]})
]


class FaultMatch(Match):
    """`matches` and `is_empty` consider the subject alone, and `covers` the method alone."""

    takes_qualified_pods = True

    methods: tuple[MethodPattern, ...] = Field(
        default=("*",),
        min_length=1,
        description="CRI methods such as `PullImage`, `/service/Method` paths, or patterns. A pattern spares "
        "`Version`, `Status` and the lists of sandboxes and containers.",
    )

    def covers(self, method: Method) -> bool:
        return method.name in self.methods or self._wildcards.cover(method)

    @cached_property
    def _wildcards(self) -> _Wildcards:
        return _Wildcards([pattern for pattern in self.methods if _is_wild(pattern)])


class FaultError(Model):
    code: CodeName = Field(
        default="Unavailable", description="Any gRPC code but OK, such as `NotFound`, `NOT_FOUND` or 5."
    )
    message: str | None = Field(
        default=None, max_length=MAX_MESSAGE, description="The exact text. By default it names the fault."
    )


class StreamFault(Model):
    after_messages: int = Field(
        default=0, ge=0, le=MAX_COUNT, description="Matching messages to let pass first, on each stream."
    )
    action: Literal["Fail", "Drop", "Duplicate", "Delay"] = Field(
        description="`Fail` ends the stream with `error`. The others act on each later message."
    )


class FaultSpec(Model):
    match: FaultMatch = Field(default=FaultMatch(), description="The calls that it hits.")
    when: Literal["Before", "After"] = Field(
        default="Before", description="With `After`, the runtime has acted and the caller doesn't learn it."
    )
    skip: int = Field(default=0, ge=0, le=MAX_COUNT, description="Matching calls to let pass first.")
    times: int | None = Field(
        default=None, ge=1, le=MAX_COUNT, description="How many calls it hits; all, if left out."
    )
    probability: float = Field(default=1.0, ge=0, le=1, description="The chance that a matching call is hit.")
    seed: int | None = Field(
        default=None, ge=-(2**63), lt=2**63, description="Makes `probability` and `jitter` repeatable."
    )
    expires_after: PositiveDuration | None = Field(
        default=None, description="How long the fault stays in force once it is armed."
    )
    expires_after_first_hit: PositiveDuration | None = Field(
        default=None, description="How long the fault stays in force once it has hit."
    )
    delay: Duration = Field(default="0s", validate_default=True, description="How long a call is delayed.")
    jitter: Duration = Field(
        default="0s", validate_default=True, description="Up to this much is added to each delay, at random."
    )
    hold: bool = Field(default=False, description="Hold each call until it is released.")
    error: FaultError | None = Field(
        default=None, description="The error that the caller gets, after any delay and hold."
    )
    stream: StreamFault | None = Field(
        default=None, description="Act in the middle of a stream, also of one that is open already."
    )

    @property
    def waits(self) -> bool:
        return bool(self.delay or self.jitter or self.hold)

    def covers(self, method: Method) -> bool:
        return self.match.covers(method) and not (self.stream and method.shape is Shape.UNARY)

    @model_validator(mode="after")
    def _does_something(self) -> Self:
        if not (self.waits or self.error or self.stream):
            raise Invalid("the fault does nothing", "add delay, hold, error or stream")
        return self

    @model_validator(mode="after")
    def _suits_a_stream(self) -> Self:
        if self.stream is None:
            return self
        for index, name in enumerate(self.match.methods):
            if name in METHODS and METHODS[name].shape is Shape.UNARY:
                cure = "remove `stream`, or name a stream such as GetContainerEvents"
                raise Invalid("this method doesn't stream", cure, at=("match", "methods", index))
        if self.when == "After":
            raise Invalid("is for whole calls", "remove it, or remove `stream`", at=("when",))
        if self.error and self.stream.action != "Fail":
            raise Invalid(f"{self.stream.action} sends no error", "remove it, or use Fail", at=("error",))
        if self.stream.action == "Delay" and not self.waits:
            raise Invalid("needs to know how long", "add delay or hold to the spec", at=("stream", "action"))
        return self


class Fault(Document):
    """Delays, holds or fails calls, for tests. Needs `--enable-faults`."""

    kind: Literal["Fault"] = Field(default="Fault", description="The kind of policy.")
    spec: FaultSpec = Field(description="Which calls are hit, and how.")
