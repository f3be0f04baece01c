"""Asks the policies in name order, until one declines. The daemon and `policy test` share it."""

import asyncio
import functools
from collections.abc import Callable, Iterable, Sequence

from criproxy.core.subject import Subject
from criproxy.core.text import safe
from criproxy.features.resize import rules
from criproxy.features.resize.inputs import Inputs
from criproxy.features.resize.plugins.pool import Plugins
from criproxy.features.resize.policy import ResizePolicy, Scope
from criproxy.features.resize.verdicts import MAX_REASON, Broken, Decision, Finding, Objection, Verdict

#: Rules never wait, so a long run of them gives other calls a turn this often.
TURN_SECONDS = 0.005


class Judge:
    def __init__(self, plugins: Plugins, on_bug: Callable[[Exception], None]) -> None:
        self._plugins = plugins
        self._on_bug = on_bug
        self._policies: dict[Scope, list[ResizePolicy]] = {"Container": [], "Pod": []}

    def configure(self, policies: Sequence[ResizePolicy]) -> None:
        self._policies = {scope: [p for p in policies if p.spec.scope == scope] for scope in self._policies}
        self._plugins.configure(policies)

    def policies(self, scope: Scope) -> Sequence[ResizePolicy]:
        return self._policies[scope]

    def matching(self, scope: Scope, subject: Subject) -> list[ResizePolicy]:
        return [policy for policy in self._policies[scope] if policy.spec.match.matches(subject)]

    async def decide(self, policies: Iterable[ResizePolicy], inputs: Inputs) -> Decision:
        clock = asyncio.get_running_loop().time
        findings, turn_ends = [], clock() + TURN_SECONDS
        for policy in policies:
            if clock() > turn_ends:
                await asyncio.sleep(0)
                turn_ends = clock() + TURN_SECONDS
            if (all_rules := policy.spec.all_rules) and all_rules.holds(inputs.bindings):
                findings.append(_acceptance(policy.name))
                continue
            findings.append(await self._ask(policy, inputs, clock() + policy.spec.timeout))
            if findings[-1].declines:
                break
        return Decision(tuple(findings))

    async def _ask(self, policy: ResizePolicy, inputs: Inputs, deadline: float) -> Finding:
        try:
            if policy.spec.plugin:
                objection = await self._plugins.judge(policy, inputs, deadline)
            else:
                objection = await rules.check(policy.spec.validations, inputs, deadline)
        except Broken as error:
            return _failure(policy, str(error))
        except Exception as error:  # the relay's guard would forward the call, whatever failurePolicy says
            self._on_bug(error)
            return _failure(policy, f"criproxy met a bug ({type(error).__name__})")
        return _finding(policy, objection)


def undecidable(policies: Iterable[ResizePolicy], cause: str) -> Decision:
    """For a resize of which we can't tell whose it is, and so which policies match."""
    findings = []
    for policy in policies:
        findings.append(_failure(policy, cause))
        if findings[-1].declines:
            break
    return Decision(tuple(findings))


@functools.lru_cache(1024)
def _acceptance(policy: str) -> Finding:
    return Finding(policy, Verdict.ACCEPTED)


def _finding(policy: ResizePolicy, objection: Objection | None) -> Finding:
    if objection is None:
        return _acceptance(policy.name)
    verdict = Verdict.WOULD_DECLINE if policy.spec.mode == "Audit" else Verdict.DECLINED
    return Finding(policy.name, verdict, safe(objection.reason, MAX_REASON), objection.rule)


def _failure(policy: ResizePolicy, cause: str) -> Finding:
    spec = policy.spec
    if spec.failure_policy == "Ignore":
        verdict = Verdict.IGNORED
    else:
        verdict = Verdict.WOULD_DECLINE if spec.mode == "Audit" else Verdict.FAILED
    reason = f"the policy failed (failurePolicy: {spec.failure_policy}): {cause}"
    return Finding(policy.name, verdict, safe(reason, MAX_REASON))
