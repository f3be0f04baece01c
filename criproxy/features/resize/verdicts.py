"""A resize as policies see it, and what they make of it."""

import enum
from dataclasses import dataclass
from functools import cached_property

from criproxy.core.subject import Subject
from criproxy.core.text import safe
from criproxy.features.resize.policy import Scope
from criproxy.features.resize.sizes import Size, describe_change

MAX_REASON = 512
BUG = "criproxy met a bug"


@dataclass(frozen=True, slots=True)
class Resize:
    scope: Scope
    subject: Subject
    old: Size
    new: Size

    @property
    def change(self) -> str:
        return describe_change(self.old, self.new)

    @property
    def whom(self) -> str:
        return "the pod" if self.scope == "Pod" else f"container {safe(self.subject.container or '?', 80)}"


class Verdict(enum.StrEnum):
    ACCEPTED = "Accepted"
    DECLINED = "Declined"
    #: In Audit mode.
    WOULD_DECLINE = "WouldDecline"
    #: The policy broke, and failurePolicy is Fail.
    FAILED = "Failed"
    #: The policy broke, and failurePolicy is Ignore.
    IGNORED = "Ignored"


DECLINING = (Verdict.DECLINED, Verdict.FAILED)


class Broken(Exception):
    """A policy can't decide. This is no decline: its failurePolicy says what happens."""


@dataclass(frozen=True, slots=True)
class Finding:
    policy: str
    verdict: Verdict
    #: Bounded and inert.
    reason: str = ""
    #: Which validation it was, or None if the policy accepted or broke. With the policy, this tells declines
    #: apart; a reason may vary with usage.
    rule: int | None = None

    @property
    def declines(self) -> bool:
        return self.verdict in DECLINING

    def message(self, resize: Resize) -> str:
        verb = _VERBS[self.verdict]
        return f"ResizePolicy {self.policy} {verb} resizing {resize.whom} ({resize.change}): {self.reason}"


_VERBS = {
    Verdict.DECLINED: "declined",
    Verdict.FAILED: "declined",
    Verdict.WOULD_DECLINE: "is in Audit mode, and would have declined",
    Verdict.IGNORED: "was ignored in",
}


@dataclass(frozen=True)
class Decision:
    #: One for each policy that was asked, in order. Only the last can decline.
    findings: tuple[Finding, ...] = ()
    #: Why no policy was asked.
    exemption: str = ""
    decline: Finding | None = None

    @cached_property
    def remarks(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.verdict is not Verdict.ACCEPTED]

    @property
    def chief(self) -> Finding | None:
        """The finding that best explains the verdict."""
        ranked = sorted(self.remarks, key=lambda f: (not f.declines, f.verdict is Verdict.IGNORED))
        return ranked[0] if ranked else None

    @property
    def verdict(self) -> Verdict:
        """Accepted, Declined or WouldDecline."""
        if self.decline:
            return Verdict.DECLINED
        audited = any(finding.verdict is Verdict.WOULD_DECLINE for finding in self.remarks)
        return Verdict.WOULD_DECLINE if audited else Verdict.ACCEPTED
