"""A batch's body into one request, or one refusal, for each state."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from msgspec.structs import replace
from pydantic import Field

from decisiond.api.content import ContentReader, within_text_limit
from decisiond.decisions import DecisionRequest
from decisiond.errors import InvalidRequest
from decisiond.limits import MAX_BATCH_REPLY_BYTES, MAX_BATCH_STATES, MIB
from decisiond.questions import Content, WireModel, WireQuestions, WireRequest, validated
from decisiond_worker.protocol.types import Question

_ANSWER_BYTES, _PROBABILITY_BYTES = 100, 25


class BatchBody(WireRequest):
    states: Annotated[list[Any], Field(max_length=MAX_BATCH_STATES)]
    questions: WireQuestions


class _OneState(WireModel):
    state: Content | None


@dataclass(frozen=True, slots=True)
class Batch:
    model: str | None
    requests: list[DecisionRequest | InvalidRequest]


def parse_batch(request_id: str, tenant: str, fields: Any, parts: Mapping[str, bytes]) -> Batch:
    if not isinstance(fields, dict):
        raise InvalidRequest.at((), "The body must be a JSON object with `states` and `questions`", "dict_type")
    if parts:
        raise InvalidRequest.at((), "A batch takes no multipart files; put each in its state", "multipart_invalid")
    body = validated(BatchBody, fields)
    shared = _SharedQuestions(request_id, tenant, body)
    if (most := max(MAX_BATCH_REPLY_BYTES // shared.reply_bytes, 1)) < len(body.states):
        message = f"The reply might pass {MAX_BATCH_REPLY_BYTES // MIB} MiB; send these questions with {most} states"
        raise InvalidRequest.at(("states",), f"{message} at most", "too_long")
    return Batch(body.model, [shared.about(state) for state in body.states])


class _SharedQuestions:
    def __init__(self, request_id: str, tenant: str, body: BatchBody) -> None:
        self._written = body.questions
        reader = ContentReader({})
        state, questions = reader.read_content(None, body.questions)
        ids, media = tuple(body.questions), tuple(reader.media)
        self._template = within_text_limit(
            DecisionRequest(request_id, tenant, state, ids, questions, truncate=bool(body.truncate), media=media)
        )
        self._by_media_before: dict[tuple[str, ...], tuple[Question, ...]] = {(): questions}

    @property
    def reply_bytes(self) -> int:
        """About the most that one state's answers take, since keys and a score's legend are repeated in each."""
        each = (_ANSWER_BYTES + _PROBABILITY_BYTES * len(question.keys) for question in self._template.questions)
        return self._template.text_size + sum(each)

    def about(self, state: object) -> DecisionRequest | InvalidRequest:
        reader, template = ContentReader({}), self._template
        try:
            text, _ = reader.read_content(validated(_OneState, {"state": state}).state, {})
            media = (*reader.media, *template.media)
            return within_text_limit(replace(template, state=text, questions=self._after_state(reader), media=media))
        except InvalidRequest as refusal:
            return refusal

    def _after_state(self, reader: ContentReader) -> tuple[Question, ...]:
        """A question's `[image N]` counts the state's items too, so it is read again for each count of those."""
        before = tuple(sorted(item.kind for item in reader.media)) if self._template.media else ()
        if before not in self._by_media_before:
            _, self._by_media_before[before] = reader.read_content(None, self._written)
        return self._by_media_before[before]
