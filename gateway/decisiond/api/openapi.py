"""The OpenAPI document, generated from the types of each endpoint's body, reply and errors."""

from collections.abc import Sequence
from dataclasses import dataclass
from http import HTTPStatus
from importlib.metadata import version
from typing import Any, Literal, get_args

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core.core_schema import TaggedUnionSchema
from typing_extensions import TypedDict

from decisiond.api.call import Endpoint
from decisiond.api.error_shapes import BODY_TYPES, ErrorShape, systemone_error
from decisiond.api.status import Status
from decisiond.api.systemone import SystemOneRequest
from decisiond.api.systemone_reply import ModelList
from decisiond.errors import GatewayError, InvalidRequest, Overloaded, Unauthenticated

Object = dict[str, Any]

_INVALID = InvalidRequest.at(("model",), "There is no model 'd2'; name one of: d1", "unknown_model")
_NO_KEY = Unauthenticated("Send a key as Authorization: Bearer KEY")
_OVERLOADED = Overloaded("The queue is full; try again shortly")
_RETRY_AFTER = {"Retry-After": {"description": "Seconds to wait, with a 429 or 503.", "schema": {"type": "integer"}}}


class Health(TypedDict):
    status: Literal["alive", "ready", "starting", "draining", "no_usable_model"]


@dataclass(frozen=True, slots=True)
class _Page:
    """An endpoint that is read with GET. With no `reply` type it is plain text."""

    path: str
    summary: str
    reply: Any
    needs_key: bool
    may_be_unready: bool = False


_PAGES = (
    _Page("/v1/models", "List the models and routes that the key may use", ModelList, needs_key=True),
    _Page("/v1/status", "Show each model's state, workers, queue and cache hits", Status, needs_key=True),
    _Page("/metrics", "Give Prometheus metrics", None, needs_key=True),
    _Page("/livez", "Say that the process serves HTTP", Health, needs_key=False),
    _Page("/readyz", "Say whether to send requests here", Health, needs_key=False, may_be_unready=True),
    _Page("/health", "The same as /readyz", Health, needs_key=False, may_be_unready=True),
)


class _Generator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: object) -> bool:
        # It would only repeat the field's name.
        return False

    def tagged_union_schema(self, schema: TaggedUnionSchema) -> JsonSchemaValue:
        # A tag already tells the branches apart. `oneOf` would have a reader prove that, which some cannot.
        return {"anyOf" if key == "oneOf" else key: value for key, value in super().tagged_union_schema(schema).items()}


class _Schemas:
    """Generated together, so that a type which several endpoints use is defined once."""

    def __init__(self, types: Sequence[Any]) -> None:
        self._types = types
        self._schemas, shared = TypeAdapter.json_schemas(
            [(index, "validation", TypeAdapter(each)) for index, each in enumerate(types)],
            ref_template="#/components/schemas/{model}",
            schema_generator=_Generator,
        )
        self.definitions: Object = shared["$defs"]

    def of(self, kind: Any) -> Object:
        return self._schemas[self._types.index(kind), "validation"]

    def examples_of(self, kind: Any) -> Object:
        schema = self.of(kind)
        names = [each["$ref"].rpartition("/")[2] for each in schema.get("anyOf", [schema]) if "$ref" in each]
        return {name: {"value": found[0]} for name in names if (found := self.definitions[name].get("examples"))}


def document(endpoints: Sequence[Endpoint]) -> Object:
    types = [kind for endpoint in endpoints for kind in (endpoint.body, endpoint.reply)]
    types += [page.reply for page in _PAGES if page.reply]
    types += [BODY_TYPES[shape] for endpoint in endpoints for shape in _error_shapes(endpoint)]
    schemas = _Schemas([*types, BODY_TYPES[systemone_error]])
    return {
        "openapi": "3.1.0",
        "info": {"title": "decisiond", "version": version("decisiond"), "summary": "A gateway for decision models"},
        # The empty requirement stands for a gateway that has no keys.
        "security": [{"key": []}, {}],
        "paths": {endpoint.path: {"post": _post(endpoint, schemas)} for endpoint in endpoints}
        | {page.path: {"get": _get(page, schemas)} for page in _PAGES},
        "components": {
            "schemas": schemas.definitions,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer", "description": "If the gateway has keys."}},
        },
    }


def _post(endpoint: Endpoint, schemas: _Schemas) -> Object:
    shapes = _error_shapes(endpoint)
    responses = {"200": _response("The answers", schemas.of(endpoint.reply))}
    for shape in shapes:
        responses[str(shape(_INVALID)[0])] = _error(
            "The body is invalid, or too much for the model", _INVALID, [shape], schemas
        )
    responses["401"] = _key_error(endpoint.error_shape, schemas)
    responses["default"] = _error("Any other error", _OVERLOADED, shapes, schemas) | {"headers": _RETRY_AFTER}
    body = {"schema": schemas.of(endpoint.body), "examples": schemas.examples_of(endpoint.body)}
    return _operation(endpoint.path, endpoint.summary, responses) | {
        "requestBody": {"required": True, "content": {"application/json": body}}
    }


def _get(page: _Page, schemas: _Schemas) -> Object:
    schema, media_type = (
        (schemas.of(page.reply), "application/json") if page.reply else ({"type": "string"}, "text/plain")
    )
    responses = {"200": _response(HTTPStatus.OK.phrase, schema, media_type)}
    if page.may_be_unready:
        responses["503"] = _response("Not ready", schema)
    if page.needs_key:
        responses["401"] = _key_error(systemone_error, schemas)
    return _operation(page.path, page.summary, responses) | ({} if page.needs_key else {"security": []})


def _error_shapes(endpoint: Endpoint) -> list[ErrorShape]:
    """Wherever a System One body is taken, it gets System One's errors."""
    return [endpoint.error_shape, *([systemone_error] if SystemOneRequest in get_args(endpoint.body) else [])]


def _operation(path: str, summary: str, responses: Object) -> Object:
    name = path.removeprefix("/v1").strip("/").replace("/", "_")
    return {"operationId": name, "summary": summary, "responses": responses}


def _response(description: str, schema: Object, media_type: str = "application/json", **more: object) -> Object:
    return {"description": description, "content": {media_type: {"schema": schema, **more}}}


def _error(description: str, example: GatewayError, shapes: Sequence[ErrorShape], schemas: _Schemas) -> Object:
    bodies = [schemas.of(BODY_TYPES[shape]) for shape in shapes]
    schema = bodies[0] if len(bodies) == 1 else {"anyOf": bodies}
    return _response(description, schema, "application/json", example=shapes[0](example)[1])


def _key_error(shape: ErrorShape, schemas: _Schemas) -> Object:
    return _error("No key, or a wrong one", _NO_KEY, [shape], schemas)
