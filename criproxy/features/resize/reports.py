"""Verdicts as notices: a log line when one is news, and a count for each retry."""

import hashlib
from dataclasses import replace

from criproxy.features.resize.history import Entry
from criproxy.features.resize.notices import (
    ResizeAccepted,
    ResizeDeclined,
    ResizeJudged,
    ResizePolicyIgnored,
    ResizeVerdict,
    ResizeWouldDecline,
    RestartedAtDeclinedSize,
)
from criproxy.features.resize.verdicts import Decision, Finding, Resize, Verdict
from criproxy.notices.bus import Notices
from criproxy.notices.cluster import ClusterEvent

_EVENT_REASONS = {
    Verdict.DECLINED: "ResizeDeclined",
    Verdict.FAILED: "ResizePolicyFailed",
    Verdict.WOULD_DECLINE: "ResizeWouldBeDeclined",
}


def announce(notices: Notices, entry: Entry, decision: Decision, seconds: float) -> None:
    resize, chief = entry.resize, entry.first_chief
    said = [(finding.policy, finding.verdict) for finding in decision.findings]
    notices.publish(
        ResizeJudged(
            scope=resize.scope,
            verdict=entry.verdict,
            policies=said,
            seconds=seconds,
            judged_as=entry.judged_as,
        )
    )
    if entry.count == 1:
        why = entry.why_by_call or None
        for finding in decision.remarks:
            notices.publish(replace(_notice(resize, finding), judged_as=entry.judged_as, why_by_call=why))
        if entry.verdict is Verdict.ACCEPTED:
            notices.publish(
                ResizeAccepted(
                    subject=resize.subject,
                    scope=resize.scope,
                    change=resize.change,
                    reason=entry.exemption or None,
                    judged_as=entry.judged_as,
                    why_by_call=why,
                )
            )
    if resize.subject.pod and chief and chief.verdict in _EVENT_REASONS:
        cause = (resize.whom, resize.change, chief.policy, chief.verdict.value, chief.rule)
        notices.publish(
            ClusterEvent(
                pod=resize.subject.pod,
                key=f"resize-{hashlib.sha256(repr(cause).encode()).hexdigest()[:16]}",
                reason=_EVENT_REASONS[chief.verdict],
                message=chief.message(resize),
                warning=chief.declines,
            )
        )


def announce_bypass(notices: Notices, resize: Resize, decline: Finding) -> None:
    reason = "the resize went through, since a container restarts at its new size anyway"
    notices.publish(
        RestartedAtDeclinedSize(
            subject=resize.subject,
            scope=resize.scope,
            change=resize.change,
            policy=decline.policy,
            reason=reason,
        )
    )
    if pod := resize.subject.pod:
        message = f"{reason}; {decline.message(resize)}"
        notices.publish(
            ClusterEvent(
                pod=pod, key="ResizeBypassed", reason="ResizeBypassed", message=message, warning=True
            )
        )


def _notice(resize: Resize, finding: Finding) -> ResizeVerdict:
    subject, scope, change = resize.subject, resize.scope, resize.change
    policy, reason = finding.policy, finding.reason
    if finding.declines:
        failed = finding.verdict is Verdict.FAILED
        return ResizeDeclined(
            subject=subject, scope=scope, change=change, policy=policy, reason=reason, failed=failed
        )
    kind = ResizePolicyIgnored if finding.verdict is Verdict.IGNORED else ResizeWouldDecline
    return kind(subject=subject, scope=scope, change=change, policy=policy, reason=reason)
