"""Test cases for resize policies: their files, and running them without a runtime."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidatorFunctionWrapHandler, WrapValidator, model_validator

from criproxy.core.subject import Pod, Subject
from criproxy.cri.images import spellings
from criproxy.features.resize.inputs import Inputs
from criproxy.features.resize.judge import Judge
from criproxy.features.resize.policy import Scope
from criproxy.features.resize.sizes import UNBOUNDED, UNKNOWN, Size
from criproxy.features.resize.verdicts import Broken, Decision, Finding, Resize, Verdict
from criproxy.policy.documents import read_documents
from criproxy.policy.files import Source
from criproxy.policy.model import Invalid, Model
from criproxy.policy.problems import PolicyError, Problem
from criproxy.policy.quantities import UNLIMITED
from criproxy.policy.units import Bytes, Cores


def _or_unlimited(value: Any, read: ValidatorFunctionWrapHandler) -> Any:
    return math.inf if value == UNLIMITED else read(value)


class CaseSize(Model):
    cpu_request: Cores | None = None
    cpu_limit: Annotated[Cores, WrapValidator(_or_unlimited)] | None = None
    memory_limit: Annotated[Bytes, WrapValidator(_or_unlimited)] | None = None

    @property
    def size(self) -> Size:
        return Size(**{field: float(value) for field, value in self if value is not None})


class CaseUsage(Model):
    cpu: Cores | None = None
    memory: Bytes | None = None


class CasePod(Model):
    name: str = "pod"
    namespace: str = "default"
    uid: str = "00000000-0000-0000-0000-000000000000"
    labels: dict[str, str] = Field(default={})
    annotations: dict[str, str] = Field(default={})


class CaseContainer(Model):
    name: str = "app"
    image: str = "app"


class Case(Model):
    name: str = Field(min_length=1)
    scope: Scope = "Container"
    pod: CasePod = CasePod()
    container: CaseContainer = CaseContainer()
    #: Left out, it is unknown. Within it, what is left out is not set.
    old: CaseSize | None = None
    #: What is left out is unchanged.
    new: CaseSize
    usage: CaseUsage = CaseUsage()
    expect: Literal["Accepted", "Declined", "WouldDecline", "Failed"]
    policy: str | None = None
    #: A part of it.
    message: str | None = None

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        if self.scope == "Pod" and "container" in self.model_fields_set:
            raise Invalid("the resize of a pod has no container", "remove this", at=("container",))
        if self.scope == "Container" and self.old is None:
            raise Invalid("missing", "give the container's size before the resize", at=("old",))
        return self

    def calls(self) -> Iterator[Resize]:
        """As the kubelet would split it: memory first, with the old CPU values, and then CPU."""
        pod = Pod(self.pod.namespace, self.pod.name, self.pod.uid, self.pod.labels)
        subject = Subject(pod)
        if self.scope == "Container":
            subject = Subject(pod, self.container.name, spellings(self.container.image))
        old = self.old.size.over(UNBOUNDED) if self.old else UNKNOWN
        new = self.new.size.over(old)
        sizes = [old, replace(old, memory_limit=new.memory_limit)] if self.old else [old]
        if self.old and self.scope == "Pod":  # a pod's limit grows before its request, and shrinks after it
            first = "cpu_limit" if (new.cpu_limit or 0) > (old.cpu_limit or 0) else "cpu_request"
            sizes.append(replace(sizes[-1], **{first: new[first]}))
        for before, after in zip(sizes, [*sizes[1:], new], strict=True):
            if before != after:
                yield Resize(self.scope, subject, before, after)

    async def fetch(self, name: str) -> object:
        if name == "pod.annotations":
            return self.pod.annotations
        if (value := getattr(self.usage, name.removeprefix("usage."))) is None:
            raise Broken("the case doesn't give it")
        return float(value)


@dataclass(frozen=True)
class Result:
    verdict: str
    #: The policy behind the verdict and its message, if there is one.
    policy: str = ""
    message: str = ""
    #: Whether any policy was asked.
    judged: bool = True

    def meets(self, case: Case) -> bool:
        return (
            self.verdict == case.expect
            and case.policy in (None, self.policy)
            and (case.message or "") in self.message
        )


def read_cases(source: Source) -> list[tuple[int, Case]]:
    """Each with its line. Raises PolicyError."""
    cases, problems = [], list[Problem]()
    for document in read_documents(source.name, source.data):
        try:
            cases.append((document.line, document.validate(Case)))
        except PolicyError as error:
            problems += error.problems
    if problems or not cases:
        raise PolicyError(problems or [Problem(file=source.name, message="it has no cases", cure="add one")])
    return cases


async def run_case(judge: Judge, case: Case) -> Result:
    findings: list[Finding] = []
    messages: dict[Finding, str] = {}
    for resize in case.calls():
        inputs = Inputs(resize, case.fetch, "the case gives no old size")
        decision = await judge.decide(judge.matching(case.scope, resize.subject), inputs)
        findings += decision.findings
        messages = {finding: finding.message(resize) for finding in decision.remarks} | messages
        if decision.decline:
            break
    whole = Decision(tuple(findings), decline=next((each for each in findings if each.declines), None))
    if (chief := whole.chief) is None:
        return Result(Verdict.ACCEPTED, judged=bool(findings))
    # A rule that breaks must not pass for one that declines.
    verdict = Verdict.FAILED if chief.rule is None and chief.verdict is not Verdict.IGNORED else whole.verdict
    return Result(verdict, chief.policy, messages[chief])
