"""POST /v1/systemone/batch, on real workers."""

import base64
import json

import pytest

from decisiond.limits import MAX_BATCH_STATES
from tests.harness import Gateway, Reply, wait_until
from tests.models import tiny_projector
from tests.pictures import picture
from tests.test_overload import held

PATH = "/v1/systemone/batch"
QUESTIONS = {"late": {"type": "noul"}, "team": {"type": "choice", "criteria": {"billing": None, "post": None}}}


@pytest.fixture(scope="module")
def gateway(d1_file, runtime):
    model = {"source": d1_file, "projector": tiny_projector("lfm2-d1"), "threads": 1, "context": 2048}
    with Gateway({"d1": model | {"runtime": runtime, "queue": {"max_requests": 3}}}) as gateway:
        yield gateway


def body(states, **fields):
    return json.dumps({"states": states, "questions": QUESTIONS, **fields})


def batch(gateway, states, **fields):
    return gateway.call("POST", PATH, body(states, **fields), {"Cache-Control": "no-cache"})


def data_url(seed):
    return f"data:image/png;base64,{base64.b64encode(picture(seed)).decode()}"


def assert_as_alone(gateway, states, questions):
    for state, result in zip(states, batch(gateway, states, questions=questions).json["results"], strict=True):
        alone, together = gateway.ask(state, questions), Reply(200, None, json.dumps(result))
        assert together.probabilities == pytest.approx(alone.probabilities, abs=0.005)
        assert together.usage["input_tokens"] == alone.usage["input_tokens"]


def test_a_batch_far_larger_than_the_queue_is_answered_in_order(gateway):
    assert_as_alone(gateway, [f"parcel {number} " * (1 + number % 7) for number in range(30)], QUESTIONS)


def test_pictures_in_states_and_questions_are_numbered_as_in_a_request_alone(gateway):
    questions = {"same": {"type": "noul", "instructions": f"Is it like {data_url(1)} ?"}}
    assert_as_alone(gateway, [{"photo": data_url(2)}, "no picture"], questions)


def test_a_bad_state_gets_its_own_error_and_shows_in_the_metrics(gateway):
    before = gateway.metrics()
    results = batch(gateway, ["fine", 7, "word " * 5000, {"a": "data:image/png;base64,AAAA"}, "too"]).json["results"]
    faults = [(each["status"], each["detail"][0]["loc"], each["detail"][0]["type"]) for each in results[1:4]]
    assert faults == [
        (422, ["body", "states", 1], "content_type"),
        (422, ["body", "states", 2], "max_tokens_exceeded"),
        (422, ["body", "states", 3, "a"], "media_unsupported"),
    ]
    assert results[0]["model"] == results[4]["model"] == "d1"
    after = gateway.metrics()
    counted = [after("bulk_states_total", code=code) - before("bulk_states_total", code=code) for code in (200, 422)]
    assert counted == [2, 3]
    assert batch(gateway, [7]).json["results"][0]["status"] == 422


@pytest.mark.parametrize(
    ("states", "fields", "field"),
    [
        (["x"], {"questions": {"q": {"type": "noul", "critera": {}}}}, "questions"),
        (["x"], {"model": "absent"}, "model"),
        (["x"], {"state": "x"}, "state"),
        ("x", {}, "states"),
        (["x"] * (MAX_BATCH_STATES + 1), {}, "states"),
        (["x"] * 1000, {"questions": {"q": {"type": "score", "criteria": ["long " * 20_000, "b"]}}}, "states"),
    ],
)
def test_a_fault_in_what_the_states_share_is_one_422(gateway, states, fields, field):
    assert batch(gateway, states, **fields).fault["loc"][:2] == ["body", field]


def test_a_batch_leaves_the_queue_open_to_interactive_requests_and_ends_when_its_caller_leaves(gateway):
    with held(gateway):
        caller = gateway.connect()
        caller.request("POST", PATH, body([f"left {number}" for number in range(500)]))
        bulk_tokens = wait_until(lambda: gateway.metric("queue_tokens"))
        interactive = gateway.post_later({"state": "now", "questions": QUESTIONS})
        wait_until(lambda: interactive.done() or gateway.metric("queue_tokens") > bulk_tokens)
        caller.close()
        wait_until(lambda: gateway.metric("bulk_states_total", code=499) == 500)
    assert interactive.result().status == 200
    assert gateway.metric("queue_tokens") == 0


def test_bulk_work_shares_its_tenants_prefix_cache(gateway):
    state = "The parcel came late and wet. " * 60
    cold = gateway.ask(state, QUESTIONS).usage["computed_tokens"]
    assert batch(gateway, [state]).json["results"][0]["usage"]["computed_tokens"] < cold / 2


def test_an_interactive_request_overtakes_bulk_work_that_the_worker_already_holds(gateway):
    with held(gateway):
        caller = gateway.connect()
        states = [f"{number} {'which there ' * 500}" for number in range(2)]
        caller.request("POST", PATH, body(states), {"X-Request-Id": "turn-bulk"})
        bulk_tokens = wait_until(lambda: gateway.metric("queue_tokens"))
        gateway.post_later({"state": "first", "questions": QUESTIONS}, {"X-Request-Id": "turn-interactive"})
        wait_until(lambda: gateway.metric("queue_tokens") > bulk_tokens)
    assert all("answers" in result for result in json.load(caller.getresponse())["results"])
    caller.close()

    def ended():
        return [event["request_id"] for event in gateway.events("request") if event["request_id"].startswith("turn-")]

    wait_until(lambda: len(ended()) == 2)
    assert ended() == ["turn-interactive", "turn-bulk"]
