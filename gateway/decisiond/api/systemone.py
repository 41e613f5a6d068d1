"""TypeSafe's System One dialect: its request into ours, and our decision into its response."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from pydantic import ConfigDict, Field

from decisiond import formulas
from decisiond.api.assets import read_assets
from decisiond.api.call import Call, Endpoint
from decisiond.api.content import ContentReader, within_text_limit
from decisiond.api.error_shapes import systemone_error
from decisiond.api.media import video_refusal
from decisiond.api.recurring_questions import recurring
from decisiond.api.routing_fields import routing_fields
from decisiond.api.systemone_reply import SystemOneReply
from decisiond.decisions import Decision, DecisionRequest, HostedAnswer
from decisiond.errors import InvalidRequest
from decisiond.questions import Content, WireQuestions, WireRequest, validated
from decisiond.routing.route import Route
from decisiond_worker.protocol.types import Answer, Question

_MEDIA_FIELDS = ("files", "images", "media", "audio")

_EXAMPLE: dict[str, Any] = {
    "state": "I was charged twice for order 1001. Please send the money back.",
    "questions": {
        "refund": {"type": "noul", "instructions": "Does the customer ask for a refund?"},
        "team": {"type": "choice", "criteria": {"billing": "charges and refunds", "shipping": None}},
        "urgency": {"type": "score", "instructions": "How urgent is it?", "criteria": ["low", "high"]},
    },
}

_MediaItems = Annotated[Any, Field(description="Images or clips: data URLs, base64, or objects that hold either.")]


class _StateRequest(WireRequest):
    state: Content | None
    assets: Annotated[dict[str, Any] | None, Field(description="Images by the placeholders that the text uses.")] = None
    files: _MediaItems = None
    images: _MediaItems = None
    media: _MediaItems = None
    audio: _MediaItems = None


class SystemOneRequest(_StateRequest):
    model_config = ConfigDict(json_schema_extra={"examples": [_EXAMPLE]})

    questions: WireQuestions


class Parsed(msgspec.Struct, frozen=True):
    model: str | None
    request: DecisionRequest


async def answer(call: Call) -> object:
    return await answer_parsed(call, await call.parse(parse_request))


async def answer_parsed(call: Call, parsed: Parsed) -> object:
    return response_body(parsed.request, await call.decide(call.route(parsed.model), parsed.request))


def parse_request(request_id: str, tenant: str, fields: Any, parts: Mapping[str, bytes] | None = None) -> Parsed:
    if not isinstance(fields, dict):
        raise InvalidRequest.at((), "The body must be a JSON object with `state` and `questions`", "dict_type")
    if fields.pop("videos", None):
        raise video_refusal(("videos",))
    # A placeholder may stand for an asset in a question too.
    known = None if fields.get("assets") else recurring(tenant, fields.get("questions"))
    if known:
        body = validated(_StateRequest, {name: value for name, value in fields.items() if name != "questions"})
        written = {}
    else:
        body = whole = validated(SystemOneRequest, fields)
        written = whole.questions

    reader = ContentReader(read_assets(body.assets or {}, parts or {}) if body.assets or parts else {})
    for name in filter(fields.__contains__, _MEDIA_FIELDS):
        reader.read_field(name, fields[name])
    state, questions = reader.read_content(body.state, written)
    request = DecisionRequest(
        id=request_id,
        tenant=tenant,
        state=state,
        question_ids=tuple(known or written),
        questions=tuple(known.values()) if known else questions,
        truncate=bool(body.truncate),
        media=tuple(reader.media),
    )
    return Parsed(body.model, within_text_limit(request))


def response_body(request: DecisionRequest, decision: Decision) -> dict[str, object]:
    answers, usage = list(map(_answer, request.questions, decision.answers, strict=True)), decision.usage
    for index, model in decision.other_models.items():
        answers[index]["x_model"] = model
    for index, reason in decision.failed_escalations.items():
        answers[index]["x_escalation_failed"] = reason
    return {
        "model": decision.model,
        "answers": dict(zip(request.question_ids, answers, strict=True)),
        "usage": {
            "input_tokens": usage.input_tokens,
            "output_tokens": usage.output_tokens,
            "prompt_tokens": usage.prompt_tokens,
            "computed_tokens": usage.computed_tokens,
            **({} if usage.cost is None else {"cost": usage.cost}),
        },
        **routing_fields(decision),
    }


def model_entry(route: Route, is_default: bool) -> dict[str, object]:
    listing = route.listing()
    entry: dict[str, object] = {
        "name": route.name,
        "description": listing.description,
        "release_date": listing.release_date,
        "x_default": is_default,
        "x_ready": route.is_usable,
    }
    if not route.is_model:
        entry["x_targets"] = [target.name for target in route.targets]
    if listing.media is not None:
        entry["input_modalities"] = ["text", *listing.media]
    if info := listing.info:
        entry.update(
            x_family=info.family, x_context=info.context, x_max_options=info.max_options, x_max_levels=info.max_levels
        )
    return entry


def _answer(question: Question, answer: Answer) -> dict[str, object]:
    if isinstance(answer, HostedAnswer):
        return dict(answer.fields)
    probabilities = answer.probabilities
    fields: dict[str, object] = {"type": question.type}
    if question.type == "noul":
        fields["noul"] = probabilities[question.keys.index("true")]
    else:
        if question.type == "choice":
            fields["choice"] = question.keys[formulas.winner(probabilities)]
            fields["confidence"] = formulas.choice_confidence(probabilities)
        else:
            fields["score"] = formulas.mean_level(probabilities)
            fields["confidence"] = formulas.score_confidence(probabilities)
            fields["legend"] = dict(zip(question.keys, map(msgspec.Raw, question.descriptions), strict=True))
        fields["probabilities"] = dict(zip(question.keys, probabilities, strict=True))
    if answer.truncated_token_counts:
        fields["x_truncated"] = answer.truncated_token_counts
    return fields


ENDPOINT = Endpoint(
    "/v1/systemone", "Answer questions about a state", SystemOneRequest, SystemOneReply, answer, systemone_error
)
