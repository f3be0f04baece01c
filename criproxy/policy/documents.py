"""A file's documents, and their validation against a model, with each problem at its line."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from criproxy.policy.model import Model
from criproxy.policy.problems import MAX_PROBLEMS, Caution, FieldPath, Invalid, PolicyError, Problem, suggest
from criproxy.policy.tree import Budget, Mapping, Sequence, read_trees

M = TypeVar("M", bound=BaseModel)

_MAPPING = ("expected a mapping", "write `key: value` lines, indented under it")
_LIST = ("expected a list", "write [a, b], or start each item with `- `")
_WHOLE = ("expected a whole number", "write it in digits, without a unit")
_NUMBER = ("expected a number", "write it like 60 or 0.5, without a unit")
_BOOLEAN = ("expected a boolean", "write true or false")
#: Our words for pydantic's types of error, filled in from the error's context.
_WORDING = {
    **dict.fromkeys(("model_type", "model_attributes_type", "dict_type"), _MAPPING),
    **dict.fromkeys(("tuple_type", "list_type", "frozen_set_type"), _LIST),
    **dict.fromkeys(("int_type", "int_parsing", "int_parsing_size", "int_from_float"), _WHOLE),
    **dict.fromkeys(("float_type", "float_parsing", "finite_number"), _NUMBER),
    **dict.fromkeys(("bool_type", "bool_parsing"), _BOOLEAN),
    "missing": ("missing", "add this key"),
    "string_type": ("expected text", 'put quotes around it, or write "" for none'),
    "string_too_short": ("is empty", "give it a value"),
    "string_too_long": ("too long", "keep it to {max_length} characters"),
    "too_short": ("too few items", "give at least {min_length}"),
    "too_long": ("too many items", "give at most {max_length}"),
    "greater_than_equal": ("too small", "it must be at least {ge}"),
    "greater_than": ("too small", "it must be above {gt}"),
    "less_than_equal": ("too large", "it must be at most {le}"),
    "less_than": ("too large", "it must be below {lt}"),
}


@dataclass(frozen=True, slots=True)
class RawDocument:
    file: str
    line: int
    #: Dicts, lists, strings and None. Numbers and booleans are still text.
    value: Any

    def validate(self, model: type[M], context: Any = None) -> M:
        """Raises PolicyError."""
        try:
            return model.model_validate(self.value, by_name=False, context=context)
        except ValidationError as error:
            details = _causes(error.errors(include_url=False))[: MAX_PROBLEMS + 1]
            problems = [self._explain(model, detail) for detail in details]
            raise PolicyError(sorted(problems, key=lambda problem: problem.line or 0)) from None

    def warnings(self, model: Model) -> list[Problem]:
        """Those of the model that this document gave, and of each model in it."""
        found = [self.problem(at, message, cure) for message, cure, at in _cautions(model, self.value, ())]
        return sorted(found, key=lambda problem: problem.line or 0)

    def problem(self, at: FieldPath, message: str, cure: str = "") -> Problem:
        """A problem at the line of `at`, or of as much of it as the document has."""
        value, line, field = self.value, self.line, ""
        for index, part in enumerate(at):
            if isinstance(value, Mapping) and isinstance(part, str) and part in value:
                value, line, field = value[part], value.lines[part], f"{field}.{part}"
            elif isinstance(value, Sequence) and isinstance(part, int) and part < len(value):
                value, line, field = value[part], value.lines[part], f"{field}[{part}]"
            elif isinstance(value, Mapping | None) and index == len(at) - 1:
                value, field = None, f"{field}.{part}"
            # Anything else is pydantic's label for a member of a union or for a dict's key.
        text = str(value) if isinstance(value, str) else None
        return Problem(
            file=self.file, line=line, field=field.removeprefix("."), value=text, message=message, cure=cure
        )

    def _explain(self, model: type[BaseModel], detail: ErrorDetails) -> Problem:
        at, kind, context = detail["loc"], detail["type"], detail.get("ctx", {})
        cause = context.get("error")
        if isinstance(cause, Invalid):
            return self.problem((*at, *cause.at), cause.message, cause.cure)
        if kind == "extra_forbidden":
            return self.problem(at, "unknown key", suggest(str(at[-1]), _keys_at(model, at[:-1])))
        if kind in ("literal_error", "enum") and (choices := re.findall("'([^']*)'", context["expected"])):
            return self.problem(at, "unknown value", suggest(str(detail["input"]), choices))
        if kind in _WORDING:
            message, cure = _WORDING[kind]
            return self.problem(at, message, cure.format_map(context))
        return self.problem(at, str(cause or detail["msg"]))


def read_documents(file: str, data: bytes, budget: Budget | None = None) -> list[RawDocument]:
    """Every document that isn't empty. A list at the top, as JSON needs, holds one in each item."""
    documents = []
    for line, value in read_trees(file, data, budget or Budget()):
        items = zip(value.lines, value, strict=True) if isinstance(value, Sequence) else [(line, value)]
        documents += [RawDocument(file, *item) for item in items]
    return documents


def _cautions(value: object, written: Any, at: FieldPath) -> Iterator[Caution]:
    if isinstance(value, tuple) and isinstance(written, list):
        for index, pair in enumerate(zip(value, written, strict=False)):
            yield from _cautions(*pair, (*at, index))
    elif isinstance(value, Model) and isinstance(written, dict):
        yield from (each._replace(at=(*at, *each.at)) for each in value.warnings(written))
        for name, field in type(value).model_fields.items():
            if (key := field.alias or name) in written:
                yield from _cautions(getattr(value, name), written[key], (*at, key))
    elif isinstance(value, Model) and written is None and value.if_blank:
        yield value.if_blank._replace(at=at)


def _causes(details: list[ErrorDetails]) -> list[ErrorDetails]:
    """Without pydantic's complaint that a list is too short once its bad items are left out."""
    return [
        detail
        for detail in details
        if detail["type"] != "too_short" or len(detail["input"]) < detail["ctx"]["min_length"]
    ]


def _keys_at(model: type[BaseModel], at: FieldPath) -> list[str]:
    fields = _fields(model)
    for part in at:
        if part in fields:
            fields = _fields(fields[str(part)])
    return list(fields)


def _fields(annotation: Any) -> dict[str, Any]:
    return {
        field.alias or name: field.annotation
        for model in _models(annotation)
        for name, field in model.model_fields.items()
    }


def _models(annotation: Any) -> Iterator[type[BaseModel]]:
    if arguments := get_args(annotation):
        for argument in arguments:
            yield from _models(argument)
    elif isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
