"""`POST /v1/decision`: a chat model fills a schema in for each context."""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from msgspec.structs import replace
from pydantic import ConfigDict, Field, SkipValidation

from decisiond.api.call import Call, Endpoint
from decisiond.api.content import ContentReader, too_much_text
from decisiond.api.error_shapes import llama_error
from decisiond.api.media import is_part
from decisiond.api.schema_fields import AnyField, read_schema
from decisiond.api.schema_reply import Reply, reply_body
from decisiond.decisions import Decision, DecisionRequest
from decisiond.errors import Fault, GatewayError, InvalidRequest
from decisiond.limits import MAX_TEXT_BYTES
from decisiond.questions import WireModel, validated
from decisiond.welcome import DEMO_SCHEMA_REQUEST
from decisiond_worker.protocol.types import NULL, GeneratedField, Location, Media, OutputSchema, Question, ScoredField

_MAX_CONTEXTS = 256
# Enough to fill a worker's batches, and few enough that one call cannot fill a queue.
_CONTEXTS_AT_ONCE = 16

Context = Annotated[str, Field(min_length=1)] | Annotated[list[dict[str, Any]], Field(min_length=1)]


class SchemaRequest(WireModel):
    model_config = ConfigDict(json_schema_extra={"examples": [msgspec.json.decode(DEMO_SCHEMA_REQUEST)]})

    model: str | None = None
    instructions: str = ""
    contexts: Annotated[list[SkipValidation[Context]], Field(min_length=1, max_length=_MAX_CONTEXTS)]
    fields: dict[str, SkipValidation[AnyField | Any]] = Field(alias="schema")
    mode: Literal["auto", "tree", "greedy"] = "auto"
    tree_max: Annotated[int, Field(ge=1)] = 128
    cache_prompt: bool = True
    open_sampling: Literal["greedy", "temperature"] = "greedy"
    open_temp: Annotated[float, Field(ge=0, le=100)] = 0.7
    seed: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    user: Any = None
    metadata: Any = None
    keep_alive: Any = None


@dataclass(frozen=True, slots=True)
class _Parsed:
    model: str | None
    field_names: list[str]
    form: OutputSchema
    requests: list[DecisionRequest]


async def answer(call: Call) -> object:
    parsed = await call.parse(_parse)
    route, started = call.route(parsed.model), time.perf_counter()
    decisions: dict[int, Decision] = {}
    turns = enumerate(parsed.requests)

    async def take_turns() -> None:
        for index, request in turns:
            try:
                decisions[index] = await call.decide(route, request)
            except InvalidRequest as error:
                raise InvalidRequest([_in_context(index, fault) for fault in error.faults]) from None

    try:
        async with asyncio.TaskGroup() as group:
            for _ in parsed.requests[:_CONTEXTS_AT_ONCE]:
                group.create_task(take_turns())
    except* GatewayError as errors:
        raise errors.exceptions[0] from None
    in_order = [decisions[index] for index in range(len(decisions))]
    return reply_body(parsed.field_names, parsed.form, in_order, time.perf_counter() - started)


def _in_context(index: int, fault: Fault) -> Fault:
    is_unplaced = fault.location in ((), ("contexts",), ("state",), ("questions",))
    return Fault(("contexts", index), fault.message, fault.code) if is_unplaced else fault


def _parse(request_id: str, tenant: str, fields: Any, parts: Mapping[str, bytes]) -> _Parsed:
    if parts or not isinstance(fields, dict):
        raise InvalidRequest.at((), "The body must be one JSON object with `contexts` and `schema`", "dict_type")
    body = validated(SchemaRequest, fields)
    schema = read_schema(body.fields)
    form = _form(body, schema)
    question = Question("choice", NULL, (), (), output_schema=form)
    is_repeatable = body.cache_prompt and not (form.generated_field and form.generated_field.temperature)
    requests, size = [], question.size
    for index, context in enumerate(body.contexts):
        pieces, media = _context(context, ("contexts", index))
        state = msgspec.json.encode(pieces)
        if size + len(state) > MAX_TEXT_BYTES:
            raise too_much_text(size + len(state))
        requests.append(DecisionRequest(request_id, tenant, state, ("",), (question,), False, media, is_repeatable))
    return _Parsed(body.model, [field.name for field in schema], form, requests)


def _form(body: SchemaRequest, schema: list[ScoredField | GeneratedField]) -> OutputSchema:
    for name, content in (("instructions", body.instructions), ("schema", body.fields)):
        reader = ContentReader({})
        reader.read_at(content, (name,))
        if reader.media:
            raise InvalidRequest.at(reader.media[0].location, "Pictures belong in a context", "media_invalid")
    most_in_tree = {"auto": body.tree_max, "tree": float("inf"), "greedy": 0}[body.mode]
    closed = tuple(
        replace(field, is_greedy=len(field.values) > most_in_tree) for field in schema if isinstance(field, ScoredField)
    )
    open_field = next((field for field in schema if isinstance(field, GeneratedField)), None)
    if open_field and open_field.is_raw and open_field.description and not body.instructions:
        message = "A `raw` field's description is not shown to the model; put it in `instructions`"
        raise InvalidRequest.at(("instructions",), message, "missing")
    if open_field and body.open_sampling == "temperature":
        open_field = replace(open_field, temperature=body.open_temp, seed=body.seed)
    return OutputSchema(body.instructions, closed, open_field)


def _context(context: Any, where: Location) -> tuple[list[str | int], tuple[Media, ...]]:
    """Its texts, with the index of each picture in its place."""
    refusal = InvalidRequest.at(where, "A context is a string or a list of parts, and is not empty", "context_invalid")
    if not isinstance(context, str | list):
        raise refusal
    reader, pieces = ContentReader({}), list[str | int]()
    parts = {where: context} if isinstance(context, str) else _parts(context, where)
    for location, part in parts.items():
        earlier = len(reader.media)
        text = reader.read_at(part, location)
        pieces += range(earlier, len(reader.media))
        if text:
            pieces.append(text)
    if not pieces:
        raise refusal
    return pieces, tuple(reader.media)


def _parts(context: list[Any], where: Location) -> dict[Location, Any]:
    parts: dict[Location, Any] = {}
    for index, part in enumerate(context):
        if isinstance(part, dict) and part.get("type") == "text" and part.keys() == {"type", "text"}:
            content, is_valid = part["text"], isinstance(part["text"], str)
        else:
            content, is_valid = part, isinstance(part, dict) and is_part(part)
        if not is_valid:
            message = 'A part is {"type": "text", "text": ...} or {"type": "image_url", "image_url": {"url": ...}}'
            raise InvalidRequest.at((*where, index), message, "context_invalid")
        parts[*where, index] = content
    return parts


ENDPOINT = Endpoint("/v1/decision", "Fill a schema in with a chat model", SchemaRequest, Reply, answer, llama_error)
