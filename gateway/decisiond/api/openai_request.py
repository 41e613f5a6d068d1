"""A request in OpenAI's Decisions format, as its callers write it."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_validator,
)
from pydantic_core import InitErrorDetails, PydanticCustomError

from decisiond.limits import MAX_LEVELS
from decisiond.questions import WireModel, WireRequest

_MAX_QUESTIONS = 400
_MAX_CHOICES = 255


def _without_branch(value: object, validate: ValidatorFunctionWrapHandler) -> object:
    """pydantic puts the name of a union's branch in a fault's location, and the caller's body has no such field."""
    try:
        return validate(value)
    except ValidationError as error:
        faults = [
            InitErrorDetails(type=PydanticCustomError(fault["type"], fault["msg"]), loc=fault["loc"][1:], input=None)
            for fault in error.errors(include_url=False, include_input=False)
        ]
        raise ValidationError.from_exception_data(error.title, faults) from None


def _one_of(branch_of: Any, expected: str) -> Discriminator:
    return Discriminator(branch_of, custom_error_type="union_type", custom_error_message=f"Input should be {expected}")


def _json_type(value: object) -> str:
    return type(value).__name__


def _item_kind(item: object) -> str | None:
    if not isinstance(item, dict):
        return None
    return "message" if item.get("type", "message") == "message" else "tool"


_BY_TYPE = Field(discriminator="type")
_NO_BRANCH = WrapValidator(_without_branch)

Element = TypeVar("Element")
TextOr = Annotated[
    Annotated[str, Tag("str")] | Annotated[list[Element], Field(min_length=1, fail_fast=True), Tag("list")],
    _one_of(_json_type, "a string or an array"),
    _NO_BRANCH,
]


class PromptCacheBreakpoint(WireModel):
    """Ignored, since prefixes are cached without being marked."""

    mode: Literal["explicit"]


class PromptCacheOptions(WireModel):
    """Ignored."""

    mode: Literal["implicit", "explicit"] | None = None
    ttl: str | None = None


class InputText(WireModel):
    type: Literal["input_text"]
    text: str
    prompt_cache_breakpoint: PromptCacheBreakpoint | None = None


class InputImage(WireModel):
    type: Literal["input_image"]
    image_url: Annotated[str, Field(description="A base64 data URL. Other URLs are refused, and never fetched.")]
    detail: Literal["low", "high", "auto", "original"] | None = None
    prompt_cache_breakpoint: PromptCacheBreakpoint | None = None


class InputJson(WireModel):
    type: Literal["input_json"]
    data: Annotated[
        Annotated[dict[str, Any], Tag("dict")] | Annotated[list[dict[str, Any]], Field(fail_fast=True), Tag("list")],
        _one_of(_json_type, "an object or an array of objects"),
        _NO_BRANCH,
    ]
    prompt_cache_breakpoint: PromptCacheBreakpoint | None = None


class OutputText(WireModel):
    type: Literal["output_text"]
    text: str


class OutputRefusal(WireModel):
    type: Literal["refusal"]
    refusal: str


InputPart = Annotated[InputText | InputImage | InputJson, _BY_TYPE, _NO_BRANCH]
OutputPart = Annotated[OutputText | OutputRefusal, _BY_TYPE, _NO_BRANCH]


class InputMessage(WireModel):
    type: Literal["message"] = "message"
    role: Literal["user", "developer", "system"]
    content: TextOr[InputPart]


class AssistantMessage(WireModel):
    type: Literal["message"] = "message"
    role: Literal["assistant"]
    phase: Literal["commentary", "final_answer"] | None = None
    content: TextOr[OutputPart]


class ToolItem(WireModel):
    type: Any
    id: str | None = None
    call_id: str
    status: Literal["in_progress", "completed", "incomplete"] | None = None


class FunctionCall(ToolItem):
    type: Literal["function_call"]
    namespace: str | None = None
    name: str
    arguments: str


class CustomToolCall(ToolItem):
    type: Literal["custom_tool_call"]
    namespace: str | None = None
    name: str
    input: str


class ToolOutput(ToolItem):
    type: Literal["function_call_output", "custom_tool_call_output"]
    output: TextOr[InputPart]


Message = Annotated[InputMessage | AssistantMessage, Field(discriminator="role"), _NO_BRANCH]
Tool = Annotated[FunctionCall | CustomToolCall | ToolOutput, _BY_TYPE, _NO_BRANCH]
Item = Annotated[
    Annotated[Message, Tag("message")] | Annotated[Tool, Tag("tool")],
    _one_of(_item_kind, "a message or a tool's call or output, as an object"),
    _NO_BRANCH,
]


class _Question(WireModel):
    type: Any
    name: str | None = None
    instructions: TextOr[InputPart]


class PredicateQuestion(_Question):
    type: Literal["predicate"]


class Option(WireModel):
    value: Annotated[
        Annotated[str, Tag("str")] | Annotated[bool, Tag("bool")],
        _one_of(_json_type, "a string or a boolean"),
        _NO_BRANCH,
    ]
    description: str | None = None


class ChoiceQuestion(_Question):
    type: Literal["choice"]
    choices: Annotated[list[Option], Field(min_length=2, max_length=_MAX_CHOICES, fail_fast=True)]

    @field_validator("choices")
    @classmethod
    def _values_differ(cls, choices: list[Option]) -> list[Option]:
        first_uses: dict[str | bool, int] = {}
        for index, option in enumerate(choices):
            if (first := first_uses.setdefault(option.value, index)) != index:
                raise PydanticCustomError("repeated_value", f"Choices {first} and {index} have the same value")
        return choices


class Level(WireModel):
    label: str
    description: str | None = None


class ScoreQuestion(_Question):
    type: Literal["score"]
    levels: Annotated[list[Level], Field(min_length=1, max_length=MAX_LEVELS, fail_fast=True)]


Question = Annotated[PredicateQuestion | ChoiceQuestion | ScoreQuestion, _BY_TYPE, _NO_BRANCH]

_EXAMPLE: dict[str, Any] = {
    "input": "I was charged twice for order 1001. Please send the money back.",
    "questions": [
        {"type": "predicate", "name": "refund", "instructions": "Does the customer ask for a refund?"},
        {
            "type": "choice",
            "name": "team",
            "instructions": "Which team should handle this?",
            "choices": [{"value": "billing", "description": "charges and refunds"}, {"value": "shipping"}],
        },
    ],
}


class OpenAIRequest(WireRequest):
    model_config = ConfigDict(json_schema_extra={"examples": [_EXAMPLE]})

    input: TextOr[Item]
    questions: Annotated[list[Question], Field(min_length=1, max_length=_MAX_QUESTIONS, fail_fast=True)]
    # None of these changes an answer.
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_options: PromptCacheOptions | None = None
