"""Our request in a provider's words. What a provider cannot take is refused, never sent with a part dropped. No I/O."""

import base64
import io
import secrets
import wave
from functools import lru_cache

from msgspec import Raw, Struct
from msgspec.json import decode, encode

from decisiond.config.providers import Rules
from decisiond.config.schema import HostedConfig, Provider
from decisiond.decisions import DecisionRequest, HostedQuestion
from decisiond.errors import CannotTake
from decisiond_worker.protocol.types import DEFAULT_INSTRUCTIONS, NULL, Location, Media, Question

_DEFAULT_FOR_MULTIPLE = "Which options fit the input?"
_OTHER_SIDE = dict.fromkeys(("true", "false"), "Otherwise.")
# No token is shorter than a byte. The rest are the providers' largest figures, and room for their templates.
_TEMPLATE_TOKENS, _QUESTION_TEMPLATE_TOKENS, _IMAGE_TOKENS, _AUDIO_BYTES_PER_TOKEN = 512, 64, 15_000, 800
_LARGEST_KEPT_BYTES, _QUESTIONS_KEPT = 4096, 1024


class Call(Struct, frozen=True, eq=False):
    """One HTTP request, for the questions in `request`."""

    request: DecisionRequest
    body: bytes
    headers: dict[str, str]
    most_tokens: int


def _most_tokens(config: HostedConfig, request: DecisionRequest) -> int:
    shared = _TEMPLATE_TOKENS + len(request.state)
    for item in request.all_media:
        shared += _IMAGE_TOKENS if item.kind == "image" else len(item.data) // _AUDIO_BYTES_PER_TOKEN + 1
    # Liquid and TypeSafe bill a state once. Other servers may bill it with each question.
    repeats = len(request.questions) if config.provider == "systemone" else 1
    return repeats * shared + sum([question.size + _QUESTION_TEMPLATE_TOKENS for question in request.questions])


def calls_for(name: str, config: HostedConfig, rules: Rules, request: DecisionRequest) -> list[Call]:
    if refusal := refusal_of(config, rules, request):
        location, reason, code = refusal
        raise CannotTake.at(location, f"Model {name!r} {reason}", code)
    shared = _state_and_media(config, request) | ({"model": config.model} if config.model else {})
    if config.provider == "systemone" and request.truncate:
        shared["truncate"] = True
    needs_consent = config.provider == "typesafe" and (
        request.media or any(isinstance(question, HostedQuestion) for question in request.questions)
    )
    headers = {"TypeSafe-Danger-Zone-Images": "true"} if needs_consent else {}
    calls, count = [], len(request.questions)
    for first in range(0, count, rules.questions_in_a_call):
        part = request.only(range(first, min(first + rules.questions_in_a_call, count)))
        questions = {
            id_: _encoded(config.provider, question)
            for id_, question in zip(part.question_ids, part.questions, strict=True)
        }
        calls.append(Call(part, encode(shared | {"questions": questions}), headers, _most_tokens(config, part)))
        if len(calls[-1].body) > rules.max_body_bytes:
            message = f"Model {name!r} takes a body of {rules.max_body_bytes} bytes, and this is {len(calls[-1].body)}"
            raise CannotTake.at((), message, "too_long")
    return calls


def refusal_of(config: HostedConfig, rules: Rules, request: DecisionRequest) -> tuple[Location, str, str] | None:
    if request.questions[0].output_schema:
        return ("model",), "is hosted, and a schema needs a local chat model", "unsupported_question"
    counts = {"image": 0, "audio": 0}
    for item in request.all_media:
        counts[item.kind] += 1
        if item.kind not in rules.media:
            return item.location, f"reads only {' and '.join(['text', *rules.media])}", "media_unsupported"
        if rules.content_types and item.content_type not in rules.content_types:
            return item.location, f"reads only {', '.join(rules.content_types)}", "media_unsupported"
        if config.provider == "liquid" and item.kind == "audio" and not _is_16_bit_pcm(item):
            return item.location, "hears only 16-bit PCM WAV", "media_unsupported"
        if counts[item.kind] > rules.max_items_of_a_kind:
            return item.location, f"takes {rules.max_items_of_a_kind} items of a kind at most", "too_long"
    for question_id, question in zip(request.question_ids, request.questions, strict=True):
        location = ("questions", question_id)
        if isinstance(question, HostedQuestion) and question.kind not in rules.question_types:
            return (*location, "type"), f"has no `{question.kind}` questions", "unsupported_question"
        limit = rules.max_levels if question.type == "score" else rules.max_options
        if len(question.keys) > limit:
            return location, f"takes {limit} options or levels, and {len(question.keys)} were sent", "too_long"
        if (size := len(request.state) + question.size) > rules.max_question_bytes:
            return ("state",), f"takes {rules.max_question_bytes} bytes with a question, and this is {size}", "too_long"
    return None


def _is_16_bit_pcm(clip: Media) -> bool:
    try:
        with wave.open(io.BytesIO(clip.data)) as file:
            return bool(file.getsampwidth() == 2)
    except wave.Error, EOFError, RuntimeError:
        return False


def _state_and_media(config: HostedConfig, request: DecisionRequest) -> dict[str, object]:
    if config.provider == "typesafe":
        return _with_assets(request)
    if not request.media:
        return {"state": Raw(request.state)}
    images = [_data_url(item) for item in request.media if item.kind == "image"]
    clips = [item for item in request.media if item.kind == "audio"]
    media: dict[str, object] = {"images": images}
    if clips and config.provider == "liquid":
        media["media"] = [{"type": "audio", "data": _base64(clip)} for clip in clips]
    elif clips:
        media = {"files": list(map(_data_url, request.media))}
    return {"state": Raw(request.state)} | {name: items for name, items in media.items() if items}


def _with_assets(request: DecisionRequest) -> dict[str, object]:
    """TypeSafe takes no null state, and shows a picture only where the text names it."""
    if not request.media:
        return {"state": "" if request.state == NULL else Raw(request.state)}
    assets = {
        f"<image:{secrets.token_hex(16)}>": {
            "type": "image",
            "format": item.content_type.removeprefix("image/"),
            "data_base64": _base64(item),
        }
        for item in request.media
    }
    return {"state": [*assets, *([] if request.state == NULL else [Raw(request.state)])], "assets": assets}


def _encoded(provider: Provider, question: Question) -> Raw:
    is_small = question.size <= _LARGEST_KEPT_BYTES and not question.speech
    return (_encode_recurring if is_small else _encode)(provider, question)


def _encode(provider: Provider, question: Question) -> Raw:
    return Raw(encode(_question(provider, question)))


_encode_recurring = lru_cache(_QUESTIONS_KEPT)(_encode)


def _question(provider: Provider, question: Question) -> object:
    if isinstance(question, HostedQuestion):
        defaults = {"instructions": _DEFAULT_FOR_MULTIPLE} if question.kind == "multiple" else {}
        return defaults | decode(question.descriptions[0], type=dict[str, Raw])
    criteria = dict(zip(question.keys, map(Raw, question.descriptions), strict=True))
    fields: dict[str, object] = {"type": question.type, "instructions": _instructions(provider, question)}
    if question.type != "noul":
        return fields | {"criteria": criteria if question.type == "choice" else list(criteria.values())}
    sides: dict[str, object] = {key: side for key, side in criteria.items() if bytes(side) != NULL}
    if len(sides) == 1 and provider == "liquid":
        # Liquid ignores criteria unless both sides are given.
        sides = {**_OTHER_SIDE, **sides}
    return fields | ({"criteria": sides} if sides else {})


def _instructions(provider: Provider, question: Question) -> object:
    if question.speech and provider == "liquid":
        return {"type": "audio", "data": _base64(question.speech)}
    if question.speech:
        return {"type": "input_audio", "input_audio": {"data": _base64(question.speech)}}
    return DEFAULT_INSTRUCTIONS[question.type] if question.instructions in (NULL, b'""') else Raw(question.instructions)


def _base64(item: Media) -> str:
    return base64.b64encode(item.data).decode()


def _data_url(item: Media) -> str:
    return f"data:{item.content_type};base64,{_base64(item)}"
