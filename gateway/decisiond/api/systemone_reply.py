"""What System One's replies hold, for the OpenAPI document. At run time they are plain dicts, which is faster."""

from typing import Annotated, Literal, NotRequired

from pydantic import Field

# Before Python 3.12, pydantic cannot read typing's own.
from typing_extensions import TypedDict

from decisiond.questions import Content

Probability = Annotated[float, Field(ge=0, le=1)]


class AnswerNotes(TypedDict, total=False):
    x_model: Annotated[str, Field(description="The model that gave this answer, if it is not the reply's `model`.")]
    x_escalation_failed: Annotated[str, Field(description="Why this answer could not be escalated.")]
    x_truncated: Annotated[dict[str, int], Field(description="How many tokens were cut, by part.")]


class NoulAnswer(AnswerNotes):
    type: Literal["noul"]
    noul: Annotated[Probability, Field(description="The probability of yes.")]


class ChoiceAnswer(AnswerNotes):
    type: Literal["choice"]
    choice: str
    confidence: float
    probabilities: dict[str, Probability]


class ScoreAnswer(AnswerNotes):
    type: Literal["score"]
    score: Annotated[float, Field(description="The mean level, counted from 0.")]
    confidence: float
    legend: dict[str, Content]
    probabilities: dict[str, Probability]


class MultipleChoiceAnswer(AnswerNotes):
    """Only hosted models give it. Other fields are as the provider sent them."""

    type: Literal["choice"]
    choices: list[str]


class HostedOnlyAnswer(AnswerNotes):
    """Only hosted models give it. Other fields are as the provider sent them."""

    type: Literal["box", "boxes", "text", "number", "date", "spans"]


class SystemOneUsage(TypedDict):
    input_tokens: Annotated[int, Field(description="The tokens before the question once, and the rest of each prompt.")]
    output_tokens: int
    prompt_tokens: Annotated[int, Field(description="The sum over all prompts.")]
    computed_tokens: Annotated[int, Field(description="What was run here for this request.")]
    cost: NotRequired[Annotated[float, Field(description="In USD, when a priced model took part.")]]


class PassedOver(TypedDict):
    model: str
    reason: str


class RoutingNotes(TypedDict, total=False):
    x_passed_over: Annotated[list[PassedOver], Field(description="The route's earlier targets, which did not answer.")]
    x_canary: Annotated[Literal[True], Field(description="The route's canary answered.")]


class SystemOneReply(RoutingNotes):
    model: str
    answers: dict[str, NoulAnswer | ChoiceAnswer | ScoreAnswer | MultipleChoiceAnswer | HostedOnlyAnswer]
    usage: SystemOneUsage


class ModelEntry(TypedDict):
    """A route has `x_targets`. A local model's figures appear once it has loaded."""

    name: str
    description: str
    release_date: str
    x_default: bool
    x_ready: bool
    x_targets: NotRequired[list[str]]
    input_modalities: NotRequired[list[Literal["text", "image", "audio"]]]
    x_family: NotRequired[str]
    x_context: NotRequired[int]
    x_max_options: NotRequired[int]
    x_max_levels: NotRequired[int]


class ModelList(TypedDict):
    models: list[ModelEntry]
