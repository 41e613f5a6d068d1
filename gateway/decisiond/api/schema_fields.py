"""A schema in either of its forms, compact or JSON Schema, as the fields of a form."""

from decimal import Decimal
from typing import Annotated, Any, Literal

import msgspec
from pydantic import AliasChoices, Field

from decisiond.errors import Fault, InvalidRequest
from decisiond.questions import WireModel, validated
from decisiond_worker.protocol.types import GeneratedField, Location, ScoredField

_MAX_FIELDS = 32
_MAX_VALUES = 255
_MAX_STRING_TOKENS = 1024
_MAX_RAW_TOKENS = 2**20
_LARGEST_NUMBER = 10**15
_MOST_DECIMALS = 15

Number = Annotated[int | float, Field(gt=-_LARGEST_NUMBER, lt=_LARGEST_NUMBER)]
Choices = Annotated[list[str], Field(min_length=1, max_length=_MAX_VALUES)]
Aggregate = Literal["mode", "median", "mean"]


class _Field(WireModel):
    description: str | None = None
    # Schema generators write these, and neither changes an answer.
    title: str | None = None
    default: Any = None


class EnumField(_Field):
    type: Literal["enum", "choice", "selection", "string"] = "enum"
    choices: Choices = Field(validation_alias=AliasChoices("choices", "enum"))


class BooleanField(_Field):
    type: Literal["boolean"]


class NumericField(_Field):
    type: Literal["integer", "number"]
    minimum: Number
    maximum: Number
    step: Annotated[Number, Field(gt=0)] | None = None
    multiple_of: Annotated[Number, Field(gt=0)] | None = Field(None, alias="multipleOf")
    aggregate: Aggregate = Field("mode", validation_alias=AliasChoices("aggregate", "x-aggregate"))


class StringField(_Field):
    type: Literal["string"]
    max_tokens: Annotated[int, Field(ge=1, le=_MAX_RAW_TOKENS)]
    special: bool = False
    raw: bool = False


AnyField = EnumField | BooleanField | NumericField | StringField


class _JsonSchema(WireModel):
    type: Literal["object"] = "object"
    properties: dict[str, Any]
    definitions: dict[str, dict[str, Any]] = Field({}, alias="$defs")
    # Every field is always answered, and no other is.
    required: list[str] | None = None
    additional_properties: bool = Field(False, alias="additionalProperties")
    title: str | None = None
    description: str | None = None
    dialect: str | None = Field(None, alias="$schema")


def read_schema(schema: dict[str, Any]) -> list[ScoredField | GeneratedField]:
    """In the schema's order."""
    is_compact = "properties" not in schema
    where: Location = ("schema",) if is_compact else ("schema", "properties")
    specs = schema if is_compact else _properties(_validated_at(("schema",), _JsonSchema, schema))
    if not 1 <= len(specs) <= _MAX_FIELDS:
        raise InvalidRequest.at(where, f"A schema has 1 to {_MAX_FIELDS} fields, and this has {len(specs)}", "too_long")
    fields = [_field(name, spec, (*where, name), is_compact) for name, spec in specs.items()]
    opens = [field for field in fields if isinstance(field, GeneratedField)]
    if len(opens) > 1:
        raise InvalidRequest.at((*where, opens[1].name), "A schema may have one string field", "schema_invalid")
    if opens and opens[0].is_raw and len(fields) > 1:
        raise InvalidRequest.at((*where, opens[0].name), "A `raw` field must be the only field", "schema_invalid")
    return fields


def _properties(schema: _JsonSchema) -> dict[str, Any]:
    definitions = {f"#/$defs/{name}": definition for name, definition in schema.definitions.items()}

    def resolved(spec: Any) -> Any:
        if not (isinstance(spec, dict) and str(spec.get("$ref")) in definitions):
            return spec
        return definitions[spec["$ref"]] | {name: value for name, value in spec.items() if name != "$ref"}

    return {name: resolved(spec) for name, spec in schema.properties.items()}


def _field(name: str, spec: Any, where: Location, is_compact: bool) -> ScoredField | GeneratedField:
    field = _validated_at(where, _model_for(spec, where), spec)
    if is_compact and field.description is None and not (isinstance(field, StringField) and field.raw):
        raise InvalidRequest.at((*where, "description"), "Field required", "missing")
    description = field.description or ""
    if isinstance(field, StringField):
        if field.max_tokens > _MAX_STRING_TOKENS and not field.raw:
            message = f"Only a `raw` field may have more than {_MAX_STRING_TOKENS} tokens"
            raise InvalidRequest.at((*where, "max_tokens"), message, "less_than_equal")
        return GeneratedField(name, description, field.max_tokens, field.special, field.raw)
    if isinstance(field, NumericField):
        return ScoredField(name, description, _grid(field, where), is_numeric=True, aggregate=field.aggregate)
    values = field.choices if isinstance(field, EnumField) else [True, False]
    if len(set(values)) < len(values):
        raise InvalidRequest.at(where, "A choice is listed twice", "schema_invalid")
    return ScoredField(name, description, tuple(msgspec.json.encode(value).decode() for value in values))


def _model_for(spec: Any, where: Location) -> type[AnyField]:
    kind = spec.get("type") if isinstance(spec, dict) else ""
    if kind in ("enum", "choice", "selection") or (kind in ("string", None) and spec.keys() & {"enum", "choices"}):
        return EnumField
    if kind in ("integer", "number"):
        return NumericField
    if kind in ("boolean", "string"):
        return BooleanField if kind == "boolean" else StringField
    message = "A field is an object whose `type` is enum, boolean, integer, number or string"
    raise InvalidRequest.at(where, message, "schema_invalid")


def _grid(field: NumericField, where: Location) -> tuple[str, ...]:
    def refusal(message: str) -> InvalidRequest:
        return InvalidRequest.at(where, message, "schema_invalid")

    steps = {field.step, field.multiple_of} - {None} or ({1} if field.type == "integer" else set())
    if len(steps) != 1:
        raise refusal("A number needs one `step`, or in JSON Schema `multipleOf`")
    # By way of their text, since 0.1 is not a tenth.
    low, high, step = (Decimal(str(number)).normalize() for number in (field.minimum, field.maximum, *steps))
    decimals = max(0, *(-int(number.as_tuple().exponent) for number in (low, high, step)))
    if decimals > (0 if field.type == "integer" else _MOST_DECIMALS):
        raise refusal(f"An integer's bounds and step are whole, and a number's have {_MOST_DECIMALS} decimals at most")
    count = (high - low) / step + 1
    if not 1 <= count <= _MAX_VALUES:
        raise refusal(f"From `minimum` up to `maximum` in steps there must be 1 to {_MAX_VALUES} values")
    if count != int(count) or (field.multiple_of and low / step != int(low / step)):
        raise refusal("The steps must hit both `minimum` and `maximum`")
    return tuple(f"{low + index * step + 0:.{decimals}f}" for index in range(int(count)))


def _validated_at(where: Location, model: type[Any], fields: object) -> Any:
    try:
        return validated(model, fields)
    except InvalidRequest as error:
        faults = [Fault((*where, *each.location), each.message, each.code) for each in error.faults]
        raise InvalidRequest(faults) from None
