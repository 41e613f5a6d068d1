"""The hop from a front to a backend."""

import base64
import json
import random

import msgspec
import pytest

from decisiond.api.systemone import parse_request
from decisiond.backends.relay.messages import PATH, TENANT_HEADER, Asked
from decisiond.backends.relay.prefix import prefix_key
from decisiond.limits import MAX_MEDIA_ITEMS, MIB
from tests.harness import Gateway, steady_load, wait_until
from tests.models import tiny_model
from tests.pictures import picture
from tests.stand_in import ENVIRONMENT, StandIn
from tests.test_overload import held
from tests.workloads import prose, questions

KEYS = {name.upper(): f"{name}-key" for name in ("front", "plain", "a", "b")} | {"DECISIOND_METRICS_KEY": "metrics-key"}
FRONT, PLAIN, A, B, METRICS = ({"Authorization": f"Bearer {key}"} for key in KEYS.values())
ASKED = questions(random.Random(0), 4)


def ticket(seed, sentences=5, **fields):
    return {"model": "d1", "state": prose(random.Random(seed), sentences), "questions": ASKED, **fields}


def relayed(backend, model, key="FRONT"):
    return {"provider": "decisiond", "base_url": backend.url, "api_key_env": key, "model": model}


@pytest.fixture(scope="module")
def provider():
    with StandIn("liquid") as provider:
        yield provider


@pytest.fixture(scope="module")
def backend(d1_file, provider):
    models = {
        "held": {"source": d1_file, "threads": 1, "context": 2048},
        "chat": {"source": tiny_model("smolvlm"), "threads": 1, "load": "on_demand"},
        "hosted": provider.config(),
    }
    tenants = {"front": {"api_key_env": "FRONT", "front": True}, "plain": {"api_key_env": "PLAIN"}}
    with Gateway(models, tenants=tenants, environment=KEYS | ENVIRONMENT) as gateway:
        gateway.default_headers = METRICS
        yield gateway


@pytest.fixture(scope="module")
def front(backend):
    models = {
        "d1": relayed(backend, "held"),
        "chat": relayed(backend, "chat"),
        "leaky": relayed(backend, "hosted"),
        "no-front": relayed(backend, "held", "PLAIN"),
        "misnamed": relayed(backend, "d2"),
    }
    tenants = {"a": {"api_key_env": "A", "weight": 3, "local_only": True}, "b": {"api_key_env": "B"}}
    routes = {"quick": {"targets": ["d1"], "timeout_s": 0.3}}
    with Gateway(models, tenants=tenants, routes=routes, environment=KEYS) as gateway:
        gateway.default_headers = A
        yield gateway


def test_the_deadline_crosses(front, backend):
    with held(backend):
        assert front.post(ticket(0, model="quick")).status == 504
        wait_until(lambda: backend.metric("queue_tokens", model="held") == 0)
    request = parse_request("id", "a", ticket(0)).request
    with held(backend):
        body = msgspec.msgpack.encode(Asked("held", request, seconds=0.1))
        assert backend.call("POST", PATH, body, FRONT | {TENANT_HEADER: "a"}).status == 504


def test_answers_counts_cuts_and_the_request_id_cross(front, backend):
    media = {"images": [base64.b64encode(picture()).decode()]}
    for body in ticket(1), ticket(2, **media), ticket(3, 300, truncate=True):
        relayed, direct = front.post(body, {"X-Request-Id": "mine"}), backend.post(body | {"model": "held"}, PLAIN)
        assert relayed.probabilities == pytest.approx(direct.probabilities, abs=0.005) and relayed.json["model"] == "d1"
        assert all(relayed.usage[name] == direct.usage[name] for name in ("input_tokens", "prompt_tokens"))
        assert relayed.json["answers"]["q0"].get("x_truncated") == direct.json["answers"]["q0"].get("x_truncated")
        logged = wait_until(lambda: [each for each in backend.events("request") if each["request_id"] == "mine"])
        assert logged[-1]["tenant"] == "a" and relayed.usage["computed_tokens"] > 0
    assert front.post(ticket(3, 300)).fault == backend.post(ticket(3, 300, model="held"), PLAIN).fault


def test_tenants_share_no_cache_behind_the_hop(front):
    first, again, other = (front.post(ticket(4, 60), key).usage["computed_tokens"] for key in (A, A, B))
    assert again < first / 2 < other


def test_weights_cross(front, backend):
    def tokens():
        metrics = backend.metrics()
        return [metrics("tenant_tokens_total", tenant=name) for name in "ab"]

    with (
        steady_load(front, lambda number: ticket(f"a{number}", 20), 8, A) as heavy,
        steady_load(front, lambda number: ticket(f"b{number}", 20), 8, B) as light,
    ):
        wait_until(lambda: heavy and light)
        before, seen = tokens(), len(heavy)
        wait_until(lambda: len(heavy) > seen + 45)
        three, one = (now - then for now, then in zip(tokens(), before, strict=True))
    assert three / (three + one) == pytest.approx(0.75, abs=0.07)


def test_schemas_and_batches_cross(front, backend):
    schema = {
        "late": {"type": "boolean", "description": ""},
        "why": {"type": "string", "max_tokens": 4, "description": ""},
    }
    body = {"model": "chat", "contexts": ["It came on Monday."], "schema": schema}
    relayed, direct = front.post(body, path="/v1/decision"), backend.post(body, PLAIN, "/v1/decision")
    assert relayed.json["results"][0]["decision"] == direct.json["results"][0]["decision"]
    batch = front.post({"model": "d1", "states": ["a", "word " * 3000], "questions": ASKED}, path="/v1/systemone/batch")
    assert [result.get("status") for result in batch.json["results"]] == [None, 422]


def test_only_a_fronts_key_names_a_tenant_and_only_local_models_answer_it(front, backend, provider):
    for model in "no-front", "leaky", "misnamed":
        assert front.post(ticket(5, model=model)).status == 502
    assert not provider.seen
    backend.post(ticket(5, model="held"), PLAIN | {TENANT_HEADER: "a", "X-Request-Id": "claimed"})
    (logged,) = wait_until(lambda: [each for each in backend.events("request") if each["request_id"] == "claimed"])
    assert logged["tenant"] == "plain"


def test_a_request_too_large_for_the_hop_shuts_no_other_tenant_out(front):
    # Each picture crosses with its location, and so with the key.
    state = {"k" * 3 * MIB: [f"data:image/png;base64,{base64.b64encode(picture()).decode()}"] * MAX_MEDIA_ITEMS}
    assert [front.post(ticket(6, state=state)).status for _ in range(3)] == [413] * 3
    assert front.post(ticket(6), B).status == 200


def test_a_field_from_a_later_release_is_refused(backend):
    asked = msgspec.to_builtins(Asked("held", parse_request("id", "a", ticket(0)).request, 9), builtin_types=[bytes])
    assert backend.call("POST", PATH, msgspec.msgpack.encode(asked), FRONT | {TENANT_HEADER: "a"}).status == 200
    asked["request"]["questions"][0]["temperature"] = 2
    assert backend.call("POST", PATH, msgspec.msgpack.encode(asked), FRONT | {TENANT_HEADER: "a"}).status == 422


def test_the_metrics_key_opens_only_the_metrics_and_no_other_key_does(backend):
    assert [backend.get("/metrics", key).status for key in (METRICS, PLAIN, FRONT)] == [200, 401, 401]
    assert backend.get("/v1/models", METRICS).status == 401


@pytest.mark.parametrize(
    "shape",
    [
        lambda turns: [
            {"role": "system", "content": "Be brief. " * 99},
            *({"role": "user", "content": t} for t in turns),
        ],
        lambda turns: {"policy": "Be brief. " * 99, "turn": len(turns), "messages": turns},
        lambda turns: {"id": len(turns), "log": "\n".join(turns)},
        "\n".join,
    ],
)
def test_a_conversation_keeps_its_key_and_has_its_own(shape):
    def key(seed, length, tenant="a"):
        rng = random.Random(seed)
        state = json.loads(json.dumps(shape([prose(rng, 12) for _ in range(length)])))
        return prefix_key(parse_request("id", tenant, {"state": state, "questions": ASKED}).request)

    assert key(0, 1) == key(0, 2) == key(0, 9)
    assert len({key(0, 1), key(1, 1), key(0, 1, "b")}) == 3
