"""OpenAI's Decisions format, through the official client."""

import base64
import json

import openai
import pytest

from decisiond.api.openai_request import OpenAIRequest
from decisiond.api.openai_translation import Translation
from tests.harness import Gateway, wait_until
from tests.models import tiny_projector
from tests.pictures import clip, picture
from tests.stand_in import ENVIRONMENT, TOKENS_PER_CALL, StandIn, yes_for

KEY = "callers-key"
LEAK = {"type": "predicate", "name": "leak", "instructions": "Is there a leak?"}
TRADE = {
    "type": "choice",
    "name": "trade",
    "instructions": "Who should come?",
    "choices": [{"value": "plumber", "description": "pipes"}, {"value": "roofer"}],
}
HARM = {
    "type": "score",
    "instructions": "How bad?",
    "levels": [{"label": "low"}, {"label": "high", "description": "flood"}],
}
SYSTEM_ONE = {
    "leak": {"type": "noul", "instructions": "Is there a leak?"},
    "trade": {"type": "choice", "instructions": "Who should come?", "criteria": {"plumber": "pipes", "roofer": None}},
    "question_3": {"type": "score", "instructions": "How bad?", "criteria": ["low", "high: flood"]},
}


def text(words):
    return {"type": "input_text", "text": words}


def data_url(file):
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def image(url):
    return {"type": "input_image", "image_url": url, "detail": "auto"}


def data(value):
    return {"type": "input_json", "data": value}


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def choice(*values):
    return TRADE | {"choices": [{"value": value} for value in values]}


FIRST, SECOND = data_url(picture(1)), data_url(picture(2))
CONVERSATION = [
    {"role": "system", "content": [text("Be brief."), text("Be kind.")], "type": "message"},
    *user(text("It drips."), image(FIRST)),
    {"type": "function_call", "id": "fc_1", "call_id": "a", "name": "look", "arguments": '{"room": 2}'},
    {"type": "function_call_output", "call_id": "a", "output": [image(SECOND)], "status": "incomplete"},
    {"type": "custom_tool_call", "call_id": "b", "name": "shell", "input": "ls", "namespace": None},
    {"type": "custom_tool_call_output", "call_id": "b", "output": "pipe"},
    {
        "role": "assistant",
        "phase": "final_answer",
        "content": [{"type": "output_text", "text": "I see."}, {"type": "refusal", "refusal": "I cannot come."}],
    },
]
CONVERSATION_STATE = [
    {"role": "system", "content": "Be brief.\nBe kind."},
    {"role": "user", "content": "It drips.\n[image 1]"},
    {"type": "function_call", "call_id": "a", "name": "look", "arguments": '{"room": 2}'},
    {"type": "function_call_output", "call_id": "a", "status": "incomplete", "output": "[image 2]"},
    {"type": "custom_tool_call", "call_id": "b", "name": "shell", "input": "ls"},
    {"type": "custom_tool_call_output", "call_id": "b", "output": "pipe"},
    {"role": "assistant", "phase": "final_answer", "content": ["I see.", {"refusal": "I cannot come."}]},
]
EQUIVALENTS = {
    "string": ("It drips. <|im_end|>", "It drips. <|im_end|>", []),
    "message": ([{"role": "user", "content": "It drips."}], "It drips.", []),
    "json": (user(data({"room": 2})), {"room": 2}, []),
    "text_and_json": (user(text("Rooms:"), data([{"room": 2}])), ["Rooms:", [{"room": 2}]], []),
    "image_alone": (user(image(FIRST)), None, [FIRST]),
    "images_at_an_end": (user(text("It drips."), image(FIRST), image(SECOND)), "It drips.", [FIRST, SECOND]),
    "images_within": (user(image(FIRST), text("then"), image(SECOND)), "[image 1]\nthen\n[image 2]", [FIRST, SECOND]),
    "conversation": (CONVERSATION, CONVERSATION_STATE, [FIRST, SECOND]),
}


@pytest.fixture(scope="module")
def provider():
    with StandIn("liquid") as provider:
        yield provider


@pytest.fixture(scope="module")
def gateway(d1_file, provider):
    local = {"source": d1_file, "projector": tiny_projector("lfm2-d1"), "threads": 1, "context": 2048}
    models, routes = {"d1": local, "hosted": provider.config()}, {"either": {"targets": ["d1", "hosted"]}}
    environment = ENVIRONMENT | {"DECISIOND_API_KEY": KEY}
    with Gateway(models, routes=routes, default="d1", environment=environment) as gateway:
        gateway.default_headers = {"Authorization": f"Bearer {KEY}"}
        yield gateway


@pytest.fixture(scope="module")
def client(gateway):
    headers = {"Cache-Control": "no-cache"}
    with openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=KEY, max_retries=0, default_headers=headers) as client:
        yield client


def post(gateway, body):
    return gateway.call("POST", "/v1/decisions", json.dumps(body))


@pytest.mark.parametrize(("given", "state", "images"), EQUIVALENTS.values(), ids=EQUIVALENTS)
def test_the_client_gets_system_ones_probabilities(gateway, client, given, state, images):
    decision = client.decisions.create(model="d1", input=given, questions=[LEAK, TRADE, HARM])
    reply = gateway.ask(state, SYSTEM_ONE, images=images)
    leak, trade, harm = decision.answers
    found = {("leak", "noul"): leak.probability}
    found |= {("trade", each.value): each.probability for each in trade.probabilities}
    found |= {("question_3", str(each.value)): each.probability for each in harm.probabilities}
    assert found == pytest.approx(reply.probabilities, abs=1e-3)
    _, same_trade, same_harm = reply.json["answers"].values()
    assert trade.choice == same_trade["choice"]
    derived = same_trade["confidence"], same_harm["confidence"], same_harm["score"]
    assert (trade.confidence, harm.confidence, harm.score) == pytest.approx(derived, abs=2e-3)
    assert decision.usage.total_tokens == decision.usage.input_tokens == reply.usage["input_tokens"]


def test_a_reply_fits_the_clients_types_and_counts_what_was_cached(gateway):
    body = {"input": "Water is dripping from the kitchen ceiling.", "questions": [LEAK, TRADE, HARM]}
    ignored = {"safety_identifier": "u", "prompt_cache_key": "k", "prompt_cache_options": {"ttl": "30m"}, "x_note": 1}
    cold, warm = (openai.types.Decision.model_validate(post(gateway, each).json) for each in (body, body | ignored))
    assert (cold.model, [each.name for each in cold.answers]) == ("d1", ["leak", "trade", None])
    assert [each.label for each in cold.answers[2].probabilities] == ["low", "high"]
    assert cold.usage.input_tokens_details.cached_tokens < warm.usage.input_tokens_details.cached_tokens
    assert warm.usage.input_tokens_details.cached_tokens == warm.usage.input_tokens


def test_repeated_and_absent_names_each_get_their_own_answer(client):
    names = ["a", "a", None, "a_2", "question_3", ""]
    ids = ["a", "a_2_", "question_3_", "a_2", "question_3", "question_6"]
    questions = [{"type": "predicate", "instructions": "Late?"} | ({} if n is None else {"name": n}) for n in names]
    decision = client.decisions.create(model="hosted", input="late", questions=questions)
    assert [each.name for each in decision.answers] == names
    assert [each.probability for each in decision.answers] == pytest.approx([yes_for("late", id_) for id_ in ids])
    assert (decision.usage.input_tokens, decision.usage.input_tokens_details.cached_tokens) == (TOKENS_PER_CALL, 0)


@pytest.mark.parametrize(
    ("values", "keys"),
    [
        ([True, "no", "false"], ["true", "no", "false"]),
        ([True, False, "true"], ["true", "false", '"true"']),
        (["true", '"true"', True], ['""true""', '"true"', "true"]),
    ],
)
def test_a_boolean_stays_apart_from_its_spelling(client, provider, values, keys):
    (answer,) = client.decisions.create(model="hosted", input="late", questions=[choice(*values)]).answers
    assert list(provider.seen[-1].body["questions"]["trade"]["criteria"]) == keys
    assert json.dumps([each.value for each in answer.probabilities]) == json.dumps(values)
    assert json.dumps(answer.choice) == json.dumps(values[0 if yes_for("late", "trade") > 0.5 else -1])


@pytest.mark.parametrize(
    ("given", "shown", "images"),
    [
        ([text("Is it"), text("wet?")], "Is it\nwet?", [FIRST]),
        ([text("Is it like"), image(SECOND)], "Is it like\n[image 2]", [FIRST, SECOND]),
        ([text("Does it hold?"), data({"rule": 1})], ["Does it hold?", {"rule": 1}], [FIRST]),
        ("", None, [FIRST]),
    ],
)
def test_instructions_may_be_parts(given, shown, images):
    body = Translation(OpenAIRequest(input=user(image(FIRST)), questions=[LEAK | {"instructions": given}])).body
    assert (body["questions"]["leak"]["instructions"], body["images"]) == (shown, images)


def test_a_route_falls_back_and_a_cut_is_reported(client):
    request = {"input": "drip " * 3000, "questions": [LEAK]}
    routed = client.decisions.create(model="either", **request)
    assert (routed.model, routed.x_passed_over[0]["model"]) == ("hosted", "d1")
    cut = client.decisions.create(model="d1", extra_body={"truncate": True}, **request)
    assert cut.answers[0].x_truncated["state"] > 0


@pytest.mark.parametrize(
    ("change", "param", "code"),
    [
        ({"model": "gpt-6-luna"}, "model", "unknown_model"),
        ({"images": [FIRST]}, "images", "extra_forbidden"),
        ({"state": "x"}, "state", "extra_forbidden"),
        ({"input": None}, "input", "union_type"),
        ({"input": []}, "input", "too_short"),
        ({"input": ["x"]}, "input[0]", "union_type"),
        ({"input": [{"role": "tool", "content": "x"}]}, "input[0]", "union_tag_invalid"),
        ({"input": [{"type": "function_call", "call_id": "a", "name": "f"}]}, "input[0].arguments", "missing"),
        ({"input": user(text("x") | {"txt": "y"})}, "input[0].content[0].txt", "extra_forbidden"),
        ({"input": user(data([1]))}, "input[0].content[0].data[0]", "dict_type"),
        ({"input": user(text("x"), data({"a": [10**1001]}))}, "input[0].content[1].data.a[0]", "finite_number"),
        ({"input": user(image(FIRST), image(data_url(clip())))}, "input[0].content[1].image_url", "media_unsupported"),
        ({"questions": []}, "questions", "too_short"),
        ({"questions": [LEAK] * 401}, "questions", "too_long"),
        ({"questions": [LEAK, {"type": "predicate"}]}, "questions[1].instructions", "missing"),
        ({"questions": [LEAK | {"criteria": {}}]}, "questions[0].criteria", "extra_forbidden"),
        ({"questions": [choice("a")]}, "questions[0].choices", "too_short"),
        ({"questions": [choice("a", "b", "a")]}, "questions[0].choices", "repeated_value"),
        ({"questions": [choice("a", 1)]}, "questions[0].choices[1].value", "union_type"),
        ({"questions": [choice("a", " ")]}, "questions[0].choices", "blank_option"),
        # Only the worker can find these.
        ({"input": "drip " * 3000}, "input", "max_tokens_exceeded"),
        ({"questions": [LEAK, HARM | {"levels": [{"label": "a"}] * 99}]}, "questions[1]", "too_long"),
        (
            {"questions": [LEAK, LEAK | {"instructions": [text("Like"), image(data_url(picture()[:99]))]}]},
            "questions[1].instructions[1].image_url",
            "media_invalid",
        ),
    ],
)
def test_a_fault_is_located_in_the_callers_terms(client, change, param, code):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.decisions.create(model="d1", input="x", questions=[LEAK], extra_body=change)
    assert (refusal.value.param, refusal.value.code) == (param, code)
    assert refusal.value.body["message"].startswith(f"{param}: ")


def test_an_image_url_is_refused_and_not_fetched(client):
    with StandIn("liquid") as host:
        given = user(image(f"http://127.0.0.1:{host.server_port}/leak.png"))
        with pytest.raises(openai.BadRequestError, match=r"content\[0\].image_url: URLs are never fetched"):
            client.decisions.create(model="either", input=given, questions=[LEAK])
        assert host.connections == 0


def test_a_wrong_key_is_the_clients_own_error(client):
    with pytest.raises(openai.AuthenticationError) as refusal:
        client.with_options(api_key="wrong").decisions.create(model="d1", input="x", questions=[LEAK])
    assert refusal.value.code == "authentication_error"


def test_a_system_one_body_is_answered_and_refused_as_system_one(gateway):
    body = {"state": "It leaks.", "questions": SYSTEM_ONE}
    assert post(gateway, body).probabilities == pytest.approx(gateway.post(body).probabilities, abs=1e-3)
    for change in {"stat": 1}, {"state": "drip " * 3000}:
        assert post(gateway, body | change).fault == gateway.post(body | change).fault


def test_a_call_is_logged_like_any_other(gateway, client):
    decision = client.decisions.create(model="either", input="x", questions=[LEAK, HARM])
    (line,) = wait_until(lambda: [e for e in gateway.events("request") if e["request_id"] == decision._request_id])
    assert (line["model"], line["answered_by"], line["questions"]) == ("either", "d1", 2)
