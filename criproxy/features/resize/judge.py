"""Asks the policies in name order, until one declines. The daemon and `policy test` share it."""

import asyncio
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from criproxy.core.subject import Subject
from criproxy.core.text import safe
from criproxy.features.resize.cel.evaluator import Evaluator
from criproxy.features.resize.inputs import Inputs
from criproxy.features.resize.plugins.pool import Plugins
from criproxy.features.resize.policy import ResizePolicy, Scope
from criproxy.features.resize.rules import Rules
from criproxy.features.resize.verdicts import BUG, DECLINING, MAX_REASON, Broken, Decision, Finding, Verdict

#: Rules never wait, so a long run of them gives other calls a turn this often.
TURN_SECONDS = 0.005


class Judge:
    def __init__(self, plugins: Plugins, on_bug: Callable[[Exception], None]) -> None:
        self._plugins = plugins
        self._on_bug = on_bug
        self._evaluator = Evaluator()
        self.policies: dict[Scope, list[ResizePolicy]] = {"Container": [], "Pod": []}

    def configure(self, policies: Sequence[ResizePolicy]) -> None:
        self.policies = {scope: [p for p in policies if p.spec.scope == scope] for scope in self.policies}
        self._plugins.configure(policies)

    def matching(self, scope: Scope, subject: Subject) -> list[ResizePolicy]:
        return [policy for policy in self.policies[scope] if policy.spec.match.matches(subject)]

    async def decide(self, policies: Iterable[ResizePolicy], inputs: Inputs) -> Decision:
        clock = asyncio.get_running_loop().time
        findings, turn_ends = [], clock() + TURN_SECONDS
        for policy in policies:
            if clock() > turn_ends:
                await asyncio.sleep(0)
                turn_ends = clock() + TURN_SECONDS
            findings.append(finding := await self._ask(policy, inputs, clock() + policy.spec.timeout))
            if finding.verdict in DECLINING:
                return Decision(tuple(findings), decline=finding)
        return Decision(tuple(findings))

    async def _ask(self, policy: ResizePolicy, inputs: Inputs, deadline: float) -> Finding:
        """A bug in asking one policy is that policy's failure, unless it has objected by then."""
        spec, finding = policy.spec, None
        try:
            if inputs.image_trouble and spec.match.images and not spec.match.matches(inputs.resize.subject):
                raise Broken(f"its image's names are unknown, because {inputs.image_trouble}")
            if spec.all_rules and spec.all_rules.holds(inputs.bindings):
                return _acceptance(policy.name)
            objection = Verdict.WOULD_DECLINE if spec.mode == "Audit" else Verdict.DECLINED
            if spec.plugin:
                if (reason := await self._plugins.judge(policy, inputs, deadline)) is None:
                    return _acceptance(policy.name)
                finding = Finding(policy.name, objection, BUG, rule=0)
            else:
                rules = Rules(spec, inputs, self._evaluator, deadline)
                if (index := await rules.first_false()) is None:
                    return _acceptance(policy.name)
                finding = Finding(policy.name, objection, BUG, rule=index)
                reason = await rules.reason(index)
            return replace(finding, reason=safe(reason, MAX_REASON))
        except Broken as error:
            return _failure(policy, str(error))
        except Exception as error:
            self._on_bug(error)
            return finding or _failure(policy, f"{BUG} ({type(error).__name__})")


def undecidable(policies: Iterable[ResizePolicy], cause: str) -> Decision:
    """For a resize of which we can't tell whose it is, and so which policies match."""
    findings = []
    for policy in policies:
        findings.append(_failure(policy, cause))
        if findings[-1].verdict in DECLINING:
            return Decision(tuple(findings), decline=findings[-1])
    return Decision(tuple(findings))


@functools.lru_cache(1024)
def _acceptance(policy: str) -> Finding:
    return Finding(policy, Verdict.ACCEPTED)


def _failure(policy: ResizePolicy, cause: str) -> Finding:
    spec = policy.spec
    if spec.failure_policy == "Ignore":
        verdict = Verdict.IGNORED
    else:
        verdict = Verdict.WOULD_DECLINE if spec.mode == "Audit" else Verdict.FAILED
    reason = f"the policy failed (failurePolicy: {spec.failure_policy}): {cause}"
    return Finding(policy.name, verdict, safe(reason, MAX_REASON))
