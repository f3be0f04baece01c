"""The base of every policy model.

A file's scalars reach a model as text, and each field's type converts its own. A field that takes any
value must be a `FreeForm`. A validator raises `Invalid` to give its error a cure and a place. What an
earlier release accepted must still load, so a model reports that from `warnings`.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic.alias_generators import to_camel

from criproxy.policy.problems import Caution, Invalid
from criproxy.policy.tree import Unquoted

__all__ = ["API_VERSION", "Caution", "Document", "FreeForm", "Invalid", "Metadata", "Model", "Written"]

API_VERSION: Literal["criproxy/v1"] = "criproxy/v1"

#: A model's part of the file: camelCase keys, with None for one that has nothing under it.
Written = Mapping[str, Any]

_NAME = r"[A-Za-z0-9](?:[-A-Za-z0-9_.]*[A-Za-z0-9])?"
_INTEGER = re.compile(r"[-+]?(?:0|[1-9][0-9]{0,30})")
_FLOAT = re.compile(r"[-+]?(?:[0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))(?:[eE][-+]?[0-9]{1,2})?")


class Model(BaseModel):
    """Frozen; camelCase in files and snake_case in Python."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        allow_inf_nan=False,
    )

    #: The warning for a key of this type that has nothing under it.
    if_blank: ClassVar[Caution | None] = None

    def warnings(self, written: Written) -> Iterable[Caution]:
        """The loader asks each model that a file spells out, at any depth, and adds the file and line."""
        return ()

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, data: Any) -> Any:
        """As in Kubernetes. An unknown key is an error even without a value."""
        if isinstance(data, dict) and None in data.values():
            known = {field.alias for field in cls.model_fields.values()}
            return {key: value for key, value in data.items() if value is not None or key not in known}
        return data


def _typed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_typed(item) for item in value]
    if not isinstance(value, Unquoted):
        return str(value) if isinstance(value, str) else value
    if value in ("true", "True", "TRUE", "false", "False", "FALSE"):
        return value.lower() == "true"
    if _INTEGER.fullmatch(value):
        return int(value)
    return float(value) if len(value) < 64 and _FLOAT.fullmatch(value) else str(value)


#: A mapping of anything. Unquoted decimal numbers, `true` and `false` get their types; `on` stays text.
FreeForm = Annotated[dict[str, Any], BeforeValidator(_typed)]


def _check_name(name: str) -> str:
    if not re.fullmatch(_NAME, name):
        raise Invalid("not a name", "use letters, digits, -, _ and ., with a letter or digit at each end")
    return name


class Metadata(Model):
    name: Annotated[str, Field(max_length=253), AfterValidator(_check_name)] = Field(
        description="Unique among the policies of its kind.", json_schema_extra={"pattern": f"^{_NAME}$"}
    )
    labels: dict[str, str] = Field(default={}, description="For your own tools; criproxy ignores them.")
    annotations: dict[str, str] = Field(default={}, description="For your own tools; criproxy ignores them.")


class Document(Model):
    """A subclass narrows `kind` and adds `spec`. The loader insists on `apiVersion` and `kind`."""

    #: A node takes only one of this kind: the first whose nodeSelector matches, else the one without.
    only_one: ClassVar[bool] = False

    api_version: Literal["criproxy/v1"] = Field(default=API_VERSION, description="The version of the format.")
    kind: str
    metadata: Metadata = Field(description="The policy's name, labels and annotations.")

    @property
    def name(self) -> str:
        return self.metadata.name

    def lacks(self) -> Iterable[Caution]:
        """What it needs, and this installation hasn't."""
        return ()
