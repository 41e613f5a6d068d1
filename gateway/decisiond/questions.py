"""Questions as people write them, in a request or in the configuration, and their one internal form."""

from typing import Annotated, Any, Literal, get_args

import msgspec
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    GetJsonSchemaHandler,
    JsonValue,
    Tag,
    ValidationError,
    WithJsonSchema,
    field_validator,
    model_validator,
)
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import CoreSchema, PydanticCustomError

from decisiond.errors import Fault, InvalidRequest
from decisiond.limits import MAX_FIELDS, MAX_LEVELS, MAX_OPTIONS, MAX_QUESTIONS
from decisiond_worker.protocol.types import Question, is_blank

_FAULTS_SHOWN = 10


def _require_content(value: object) -> object:
    if not isinstance(value, str | dict | list):
        raise PydanticCustomError("content_type", "Input should be a string, an object or an array")
    return value


Content = Annotated[Any, AfterValidator(_require_content), WithJsonSchema({"type": ["string", "object", "array"]})]


class WireModel(BaseModel):
    """Refuses unknown fields by name, so that a misspelt one is never dropped. `x_*` fields are ignored."""

    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_extensions(cls, fields: object) -> object:
        if not isinstance(fields, dict):
            return fields
        if len(fields) > MAX_FIELDS:
            raise PydanticCustomError("too_long", f"An object may have at most {MAX_FIELDS} fields here")
        if cls.__pydantic_fields__.keys() >= fields.keys():
            return fields
        return {name: value for name, value in fields.items() if not str(name).startswith("x_")}

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: CoreSchema, handler: GetJsonSchemaHandler) -> JsonSchemaValue:
        schema = handler(core_schema)
        handler.resolve_ref_schema(schema)["patternProperties"] = {"^x_": {"description": "Ignored."}}
        return schema


class WireRequest(WireModel):
    """The fields that a body may have in more than one dialect."""

    model: Annotated[str | None, Field(description="A model or a route. Absent or null means the default.")] = None
    truncate: Annotated[bool | None, Field(description="Allows input that does not fit to be cut.")] = None
    # Other servers' clients send these, and none changes an answer.
    seed: Any = None
    user: Any = None
    metadata: Any = None
    keep_alive: Any = None


def validated[Validated: BaseModel](model: type[Validated], fields: object) -> Validated:
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        faults = error.errors(include_url=False, include_input=False)[:_FAULTS_SHOWN]
        raise InvalidRequest([Fault(fault["loc"], fault["msg"], fault["type"]) for fault in faults]) from None


class _WireQuestion(WireModel):
    type: Any
    instructions: Content | None = None

    def options(self) -> dict[str, object]:
        raise NotImplementedError

    def to_question(self) -> Question:
        options = self.options()
        encode = msgspec.json.encode
        return Question(self.type, encode(self.instructions), tuple(options), tuple(map(encode, options.values())))


class Noul(_WireQuestion):
    type: Literal["noul"]
    criteria: Annotated[dict[Literal["true", "false"], Content | None], Field(fail_fast=True)] | None = None

    def options(self) -> dict[str, object]:
        sent = {str(key): description for key, description in (self.criteria or {}).items()}
        return sent if len(sent) == 2 else {"false": None, "true": None} | sent


class Choice(_WireQuestion):
    type: Literal["choice"]
    multiple: Literal[False] | None = None
    criteria: Annotated[dict[str, Content | None], Field(min_length=1, max_length=MAX_OPTIONS, fail_fast=True)]

    @field_validator("criteria")
    @classmethod
    def _every_option_shows(cls, criteria: dict[str, object]) -> dict[str, object]:
        if any(is_blank(key) and is_blank(description) for key, description in criteria.items()):
            raise PydanticCustomError("blank_option", "An option needs a key or a description")
        return criteria

    def options(self) -> dict[str, object]:
        return self.criteria


class Score(_WireQuestion):
    type: Literal["score"]
    criteria: Annotated[list[Content], Field(min_length=1, max_length=MAX_LEVELS, fail_fast=True)]

    def options(self) -> dict[str, object]:
        return {str(level): description for level, description in enumerate(self.criteria)}


WireQuestion = Annotated[Noul | Choice | Score, Field(discriminator="type")]


# Kinds of question that only hosted models answer. `multiple` is a choice with `"multiple": true`.
HostedType = Literal["box", "boxes", "text", "number", "date", "spans", "multiple"]

_HOSTED_FORMS: list[JsonValue] = [
    {"properties": {"type": {"enum": [kind for kind in get_args(HostedType) if kind != "multiple"]}}},
    {"properties": {"type": {"const": "choice"}, "multiple": {"const": True}}, "required": ["multiple"]},
]


class HostedOnly(BaseModel):
    """Its fields are the provider's to check."""

    model_config = ConfigDict(extra="allow", json_schema_extra={"anyOf": _HOSTED_FORMS})
    type: str


def _tag(question: object) -> object:
    kind = question.get("type") if isinstance(question, dict) else None
    if isinstance(question, dict) and kind == "choice" and question.get("multiple") is True:
        return "hosted"
    if kind in ("noul", "choice", "score"):
        return kind
    return "hosted" if kind != "multiple" and kind in get_args(HostedType) else None


AnyWireQuestion = Annotated[
    Annotated[Noul, Tag("noul")]
    | Annotated[Choice, Tag("choice")]
    | Annotated[Score, Tag("score")]
    | Annotated[HostedOnly, Tag("hosted")],
    Discriminator(
        _tag,
        custom_error_type="question_type",
        custom_error_message="A question is an object whose `type` is noul, choice, score or a hosted model's own",
    ),
]

WireQuestions = Annotated[
    dict[Annotated[str, Field(min_length=1)], AnyWireQuestion],
    Field(min_length=1, max_length=MAX_QUESTIONS, fail_fast=True),
]
