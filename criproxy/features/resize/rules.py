"""A policy's CEL validations.

A rule first runs without the values that cost a look-up. An unknown value is an error to CEL unless the
result doesn't depend on it, so only a rule that ends in an error makes us fetch one.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

from criproxy.features.resize.cel.errors import EvaluationError
from criproxy.features.resize.inputs import ON_DEMAND, Inputs
from criproxy.features.resize.policy import Validation
from criproxy.features.resize.verdicts import Broken, Objection

if TYPE_CHECKING:
    from criproxy.features.resize.cel.program import Program

T = TypeVar("T", bool, str)


async def check(validations: Sequence[Validation], inputs: Inputs, deadline: float) -> Objection | None:
    """The first rule that is false. Raises Broken if none is, but one can't be evaluated.

    So under `failurePolicy: Ignore`, a broken rule doesn't switch off those after it.
    """
    broken = None
    for index, validation in enumerate(validations):
        try:
            if not await _evaluate(validation.rule, inputs, deadline):
                return Objection(await _reason(validation, inputs, deadline), index)
        except Broken as error:
            broken = broken or f"validations[{index}]: {error}"
    if broken:
        raise Broken(broken)
    return None


async def _reason(validation: Validation, inputs: Inputs, deadline: float) -> str:
    if validation.reason is not None:
        with suppress(Broken):
            if text := (await _evaluate(validation.reason, inputs, deadline)).strip():
                return text
    return " ".join((validation.message or "").split() or f"it requires {validation.expression}".split())


async def _evaluate(program: "Program[T]", inputs: Inputs, deadline: float) -> T:
    while True:
        try:
            return program.evaluate(inputs.bindings)
        except EvaluationError as error:
            # One error can hide another, so any value that is still to come may settle it.
            suspects = (name for name in (error.unbound, *ON_DEMAND) if name in program.reads)
            wanted = next((name for name in suspects if name and inputs.is_pending(name)), None)
            if wanted is None:
                raise Broken(inputs.why_unknown(error.unbound) if error.unbound else str(error)) from None
        try:
            async with asyncio.timeout_at(deadline):
                await inputs.obtain(wanted)
        except TimeoutError:
            raise Broken(f"timed out waiting for the runtime to tell {wanted}") from None
