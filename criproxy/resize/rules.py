"""A policy's CEL validations.

A rule first runs without the values that cost a look-up. An unknown value is an error to CEL unless the
result doesn't depend on it, so only a rule that ends in an error makes us fetch one.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

from criproxy.policy.cel.errors import EvaluationError
from criproxy.policy.kinds.resize import Validation
from criproxy.resize.evidence import ON_DEMAND, Evidence
from criproxy.resize.verdicts import Broken, Objection

if TYPE_CHECKING:
    from criproxy.policy.cel.program import Program

T = TypeVar("T", bool, str)


async def check(validations: Sequence[Validation], evidence: Evidence, deadline: float) -> Objection | None:
    """The first rule that is false. Raises Broken if none is, but one can't be evaluated.

    So under `failurePolicy: Ignore`, a broken rule doesn't switch off those after it.
    """
    broken = None
    for index, validation in enumerate(validations):
        try:
            if not await _evaluate(validation.rule, evidence, deadline):
                return Objection(await _reason(validation, evidence, deadline), index)
        except Broken as error:
            broken = broken or f"validations[{index}]: {error}"
    if broken:
        raise Broken(broken)
    return None


async def _reason(validation: Validation, evidence: Evidence, deadline: float) -> str:
    if validation.reason is not None:
        with suppress(Broken):
            if text := (await _evaluate(validation.reason, evidence, deadline)).strip():
                return text
    return " ".join((validation.message or "").split() or f"it requires {validation.expression}".split())


async def _evaluate(program: "Program[T]", evidence: Evidence, deadline: float) -> T:
    while True:
        try:
            return program.evaluate(evidence.bindings)
        except EvaluationError as error:
            # One error can hide another, so any value that is still to come may settle it.
            suspects = (name for name in (error.unbound, *ON_DEMAND) if name in program.reads)
            wanted = next((name for name in suspects if name and evidence.is_pending(name)), None)
            if wanted is None:
                raise Broken(evidence.why_unknown(error.unbound) if error.unbound else str(error)) from None
        try:
            async with asyncio.timeout_at(deadline):
                await evidence.obtain(wanted)
        except TimeoutError:
            raise Broken(f"timed out waiting for the runtime to tell {wanted}") from None
