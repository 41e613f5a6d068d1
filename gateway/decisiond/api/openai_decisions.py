"""OpenAI's Decisions dialect. Each request is read, and decided, as the System One request that means the same."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from decisiond.api import systemone
from decisiond.api.call import Call, Endpoint
from decisiond.api.error_shapes import openai_error, systemone_error
from decisiond.api.openai_reply import OpenAIReply, reply_body
from decisiond.api.openai_request import OpenAIRequest, Question
from decisiond.api.openai_translation import Translation
from decisiond.api.systemone_reply import SystemOneReply
from decisiond.errors import InvalidRequest
from decisiond.questions import validated


@dataclass(frozen=True, slots=True)
class _Translated:
    questions: Sequence[Question]
    translation: Translation
    parsed: systemone.Parsed


async def answer(call: Call) -> object:
    def interpret(id_: str, tenant: str, fields: Any, parts: Mapping[str, bytes]) -> _Translated | systemone.Parsed:
        if isinstance(fields, dict) and "state" in fields and isinstance(fields.get("questions"), dict):
            call.exchange.error_shape = systemone_error
            return systemone.parse_request(id_, tenant, fields, parts)
        return _translate(id_, tenant, fields, parts)

    read = await call.parse(interpret)
    if isinstance(read, systemone.Parsed):
        return await systemone.answer_parsed(call, read)
    with _in_callers_terms(read.translation):
        decision = await call.decide(call.route(read.parsed.model), read.parsed.request)
    return reply_body(read.questions, read.parsed.request, decision)


def _translate(request_id: str, tenant: str, fields: Any, parts: Mapping[str, bytes]) -> _Translated:
    if not isinstance(fields, dict):
        raise InvalidRequest.at((), "The body must be a JSON object with `input` and `questions`", "dict_type")
    if parts:
        message = "This format takes no files beside the JSON; send each as an `input_image` with a data URL"
        raise InvalidRequest.at((), message, "multipart_invalid")
    request = validated(OpenAIRequest, fields)
    translation = Translation(request)
    with _in_callers_terms(translation):
        parsed = systemone.parse_request(request_id, tenant, translation.body)
        for item in parsed.request.media[: len(translation.images)]:
            if item.kind != "image":
                message = f"The file is {item.content_type}, not an image; send audio to /v1/systemone"
                raise InvalidRequest.at(item.location, message, "media_unsupported")
    return _Translated(request.questions, translation, parsed)


@contextmanager
def _in_callers_terms(translation: Translation) -> Iterator[None]:
    try:
        yield
    except InvalidRequest as error:
        raise translation.in_callers_terms(error) from None


ENDPOINT = Endpoint(
    "/v1/decisions",
    "Answer questions in OpenAI's format, or in System One's",
    OpenAIRequest | systemone.SystemOneRequest,
    OpenAIReply | SystemOneReply,
    answer,
    openai_error,
)
