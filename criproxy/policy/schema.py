"""The JSON Schema of a policy document, for editors and CI. It is as lenient about scalars as the loader."""

from collections.abc import Mapping
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from pydantic_core import core_schema

from criproxy.policy.model import API_VERSION, Document

_DIGITS = r"^\s*[-+]?[0-9][0-9_]*(\.0+)?\s*$"
_DECIMAL = r"^\s*[-+]?[0-9_.]+([eE][-+]?[0-9]+)?\s*$"
_BOOLEAN = r"^([Tt](rue|RUE)?|[Ff](alse|ALSE)?|[Yy](es|ES)?|[Nn][oO]?|[Oo]([nN]|ff|FF)|[01])$"


class _Lenient(GenerateJsonSchema):
    def int_schema(self, schema: core_schema.IntSchema) -> JsonSchemaValue:
        return super().int_schema(schema) | {"type": ["integer", "string"], "pattern": _DIGITS}

    def float_schema(self, schema: core_schema.FloatSchema) -> JsonSchemaValue:
        return super().float_schema(schema) | {"type": ["number", "string"], "pattern": _DECIMAL}

    def bool_schema(self, schema: core_schema.BoolSchema) -> JsonSchemaValue:
        return {"type": ["boolean", "string"], "pattern": _BOOLEAN}

    def str_schema(self, schema: core_schema.StringSchema) -> JsonSchemaValue:
        # An editor's parser makes a number of `1.10` and a boolean of `on`.
        return super().str_schema(schema) | {"type": ["string", "number", "boolean"]}

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        given = super().default_schema(schema)
        default = {"default": given.pop("default")} if "default" in given else {}
        return self.get_union_of_schemas([given, {"type": "null"}]) | default

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def json_schema(kinds: Mapping[str, type[Document]]) -> dict[str, Any]:
    references, shared = models_json_schema(
        [(model, "validation") for model in kinds.values()], schema_generator=_Lenient
    )
    policy = {
        "required": ["apiVersion", "kind"],
        "properties": {"apiVersion": {"const": API_VERSION}, "kind": {"enum": list(kinds)}},
        # With `oneOf`, an editor would list every other kind's complaints too.
        "allOf": [
            {
                "if": {"type": "object", "required": ["kind"], "properties": {"kind": {"const": kind}}},
                "then": references[model, "validation"],
            }
            for kind, model in kinds.items()
        ],
    }
    return {
        "$schema": _Lenient.schema_dialect,
        "title": "criproxy policy",
        "description": "One policy, a list of them, or an empty document.",
        "type": ["object", "array", "null"],
        **policy,
        "items": {"type": "object", **policy},
        **shared,
    }
