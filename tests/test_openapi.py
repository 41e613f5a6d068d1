"""The OpenAPI document, held against what a gateway really takes and gives."""

import json

import pytest
from jsonschema import Draft202012Validator
from openapi_spec_validator import OpenAPIV31SpecValidator
from pydantic import TypeAdapter

from decisiond.api.endpoints import ENDPOINTS
from decisiond.api.systemone_reply import ModelList
from tests.harness import Gateway
from tests.stand_in import ENVIRONMENT, StandIn

KEY = "callers-key"
REPLY_TYPES = {endpoint.path: endpoint.reply for endpoint in ENDPOINTS}
NOUL = {"type": "noul"}
PREDICATE = {"type": "predicate", "instructions": "Late?"}
LEVELS = {"type": "score", "instructions": "How late?", "levels": [{"label": "a day"}, {"label": "a week"}]}
BOOLEANS = {"type": "choice", "instructions": "Late?", "choices": [{"value": True}, {"value": "true"}]}


@pytest.fixture(scope="module")
def gateway(d1_file):
    with StandIn("liquid") as provider:
        models = {"d1": {"source": d1_file, "threads": 1, "context": 256}, "hosted": provider.config()}
        routes = {
            "either": {"targets": ["d1", "hosted"]},
            "sure": {"targets": ["d1"], "escalate": {"below_confidence": 1, "to": "hosted"}},
            "trial": {"targets": ["d1"], "canary": {"to": "hosted", "share": 1}},
        }
        environment = ENVIRONMENT | {"DECISIOND_API_KEY": KEY}
        with Gateway(models, routes=routes, default="d1", environment=environment) as gateway:
            gateway.default_headers = {"Authorization": f"Bearer {KEY}"}
            yield gateway


@pytest.fixture(scope="module")
def document(gateway):
    return gateway.get("/openapi.json").json


def validator(document, described):
    schema = described["content"]["application/json"]["schema"]
    return Draft202012Validator(schema | {"components": document["components"]})


def check_reply(document, method, path, reply):
    validator(document, document["paths"][path][method]["responses"][str(reply.status)]).validate(reply.json)


def check_post(gateway, document, path, body):
    reply = gateway.call("POST", path, json.dumps(body))
    check_reply(document, "post", path, reply)
    assert validator(document, document["paths"][path]["post"]["requestBody"]).is_valid(body) == (reply.status == 200)
    if reply.status == 200 and body.get("model") != "hosted":
        # The document allows further fields, for its clients' sake, but leaves out none of the gateway's own.
        TypeAdapter(REPLY_TYPES[path]).validate_python(reply.json, extra="forbid")
    return reply


def test_the_document_is_valid_and_has_every_endpoint(document):
    OpenAPIV31SpecValidator(document).validate()
    assert document["paths"].keys() > REPLY_TYPES.keys()


@pytest.mark.parametrize("path", ["/v1/systemone", "/v1/decisions"])
def test_the_examples_are_answered(gateway, document, path):
    examples = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["examples"]
    assert {check_post(gateway, document, path, each["value"]).status for each in examples.values()} == {200}


@pytest.mark.parametrize(
    ("change", "note"),
    [
        ({"model": "sure"}, "x_model"),
        ({"model": "trial"}, "x_canary"),
        ({"model": "either"}, "x_passed_over"),
        ({"truncate": True}, "x_truncated"),
    ],
)
def test_what_a_route_or_a_cut_adds_is_described(gateway, document, change, note):
    state = "late " * (300 if note in ("x_passed_over", "x_truncated") else 1)
    bodies = {
        "/v1/systemone": {"state": state, "questions": {"q": NOUL}},
        "/v1/decisions": {"input": state, "questions": [PREDICATE, LEVELS, BOOLEANS]},
    }
    for path, body in bodies.items():
        assert note in check_post(gateway, document, path, body | change).body.decode()


@pytest.mark.parametrize(
    ("change", "status"),
    [
        ({"x_trace": 1, "seed": 2, "questions": {"q": NOUL | {"x_note": "n"}}}, 200),
        ({"state": {"late": [1]}, "questions": {"q": {"type": "score", "criteria": [["a"], {"b": 1}]}}}, 200),
        ({"model": "hosted", "questions": {"q": {"type": "date", "instructions": "When?"}}}, 200),
        (
            {"model": "hosted", "questions": {"q": {"type": "choice", "multiple": True, "criteria": {"a": 1, "b": 2}}}},
            200,
        ),
        ({"state": 7}, 422),
        ({"stat": "x"}, 422),
        ({"questions": {}}, 422),
        ({"questions": {"q": {"type": "maybe"}}}, 422),
        ({"questions": {"q": {"type": "choice"}}}, 422),
        ({"questions": {"q": NOUL | {"criteria": {"yes": "y"}}}}, 422),
    ],
)
def test_the_schema_takes_the_system_one_bodies_that_the_gateway_does(gateway, document, change, status):
    for path in "/v1/systemone", "/v1/decisions":
        assert check_post(gateway, document, path, {"state": "x", "questions": {"q": NOUL}} | change).status == status


@pytest.mark.parametrize(
    ("given", "status"),
    [
        ([{"role": "user", "content": [{"type": "input_json", "data": {"a": 1}}]}], 200),
        ([{"role": "assistant", "content": "x"}, {"type": "function_call_output", "call_id": "a", "output": "y"}], 200),
        ([{"role": "user", "content": [{"type": "output_text", "text": "x"}]}], 400),
        ([], 400),
    ],
)
def test_the_schema_takes_the_openai_inputs_that_the_gateway_does(gateway, document, given, status):
    assert check_post(gateway, document, "/v1/decisions", {"input": given, "questions": [PREDICATE]}).status == status


def test_a_batchs_answers_and_errors_are_described(gateway, document):
    body = {"states": ["late", "late " * 300], "questions": {"q": NOUL}}
    results = check_post(gateway, document, "/v1/systemone/batch", body).json["results"]
    assert ["answers" in each for each in results] == [True, False]


def test_each_endpoint_needs_a_key_if_the_document_says_so(gateway, document):
    for path, operations in document["paths"].items():
        ((method, operation),) = operations.items()
        reply = gateway.call(method.upper(), path, headers={"Authorization": "Bearer wrong"})
        assert reply.status == (200 if operation.get("security") == [] else 401), path
        check_reply(document, method, path, reply)


def test_the_lists_of_models_are_described(gateway, document):
    for path in "/v1/models", "/v1/status":
        reply = gateway.get(path)
        assert reply.status == 200
        check_reply(document, "get", path, reply)
    TypeAdapter(ModelList).validate_python(gateway.get("/v1/models").json, extra="forbid")
