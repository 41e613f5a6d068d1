"""A decision as OpenAI's Decisions format gives it. The types are for the OpenAPI document."""

from collections.abc import Sequence
from typing import Any, Literal

from typing_extensions import TypedDict

from decisiond.api.openai_request import ChoiceQuestion, Question, ScoreQuestion
from decisiond.api.systemone import response_body
from decisiond.api.systemone_reply import AnswerNotes, Probability, RoutingNotes, SystemOneUsage
from decisiond.decisions import Decision, DecisionRequest, Usage


class OpenAIPredicateAnswer(AnswerNotes):
    type: Literal["predicate"]
    name: str | None
    probability: Probability


class OptionProbability(TypedDict):
    value: str | bool
    probability: Probability


class OpenAIChoiceAnswer(AnswerNotes):
    type: Literal["choice"]
    name: str | None
    choice: str | bool
    confidence: float
    probabilities: list[OptionProbability]


class LevelProbability(TypedDict):
    value: int
    label: str
    probability: Probability


class OpenAIScoreAnswer(AnswerNotes):
    type: Literal["score"]
    name: str | None
    score: float
    confidence: float
    probabilities: list[LevelProbability]


class InputTokensDetails(TypedDict):
    cached_tokens: int
    cache_write_tokens: int


class OutputTokensDetails(TypedDict):
    reasoning_tokens: int


class OpenAIUsage(SystemOneUsage):
    total_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens_details: OutputTokensDetails


class OpenAIReply(RoutingNotes):
    model: str
    answers: list[OpenAIPredicateAnswer | OpenAIChoiceAnswer | OpenAIScoreAnswer]
    usage: OpenAIUsage


def reply_body(questions: Sequence[Question], request: DecisionRequest, decision: Decision) -> dict[str, object]:
    body: dict[str, Any] = response_body(request, decision)
    details = {
        "total_tokens": decision.usage.input_tokens + decision.usage.output_tokens,
        "input_tokens_details": {"cached_tokens": _cached_tokens(decision), "cache_write_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": 0},
    }
    return body | {
        "answers": list(map(_answer, questions, body["answers"].values(), strict=True)),
        "usage": body["usage"] | details,
    }


def _cached_tokens(decision: Decision) -> int:
    """Counted from the answers, since a provider's tokens are not computed here either, yet were not cached."""
    local_tokens = min(Usage.of(decision.answers, 0).input_tokens, decision.usage.input_tokens)
    return max(0, local_tokens - decision.usage.computed_tokens)


def _answer(question: Question, answer: dict[str, Any]) -> dict[str, object]:
    fields: dict[str, object] = {"type": question.type, "name": question.name}
    if isinstance(question, ChoiceQuestion):
        values = dict(zip(answer["probabilities"], (option.value for option in question.choices), strict=True))
        shares = [{"value": values[key], "probability": share} for key, share in answer["probabilities"].items()]
        fields.update(choice=values[answer["choice"]], confidence=answer["confidence"], probabilities=shares)
    elif isinstance(question, ScoreQuestion):
        shares = [
            {"value": index, "label": level.label, "probability": answer["probabilities"][str(index)]}
            for index, level in enumerate(question.levels)
        ]
        fields.update(score=answer["score"], confidence=answer["confidence"], probabilities=shares)
    else:
        fields["probability"] = answer["noul"]
    return fields | {name: note for name, note in answer.items() if name.startswith("x_")}
