"""Published chat and encoder-decoder models as deciders."""

import json
import re
from pathlib import Path

import llama_cpp
import numpy as np
import pytest

from decisiond.questions import Choice
from decisiond.welcome import DEMO_REQUEST, DEMO_SCHEMA_REQUEST
from decisiond_worker.engine.sequence import SequenceState
from decisiond_worker.protocol.messages import EngineRequest, RequestPriority, WorkerConfig
from decisiond_worker.server.loading import load_model
from decisiond_worker.server.request_state import preprocess_request
from tests.harness import Gateway
from tests.models import altered_model, flan_t5, smollm2

TOPIC = {
    "type": "choice",
    "instructions": "What is the text about?",
    "criteria": {"food": "cooking and recipes", "football": None, "money": "banks and loans"},
}
TEXTS = {
    "food": "Fry the onions in butter, add the rice and simmer until it is soft.",
    "football": "The striker scored twice and the goalkeeper saved a penalty in the cup final.",
    "money": "My mortgage's interest rate went up, so I asked the lender about refinancing.",
}
CHAT_TEMPLATE = "<|im_start|>user\n{{ messages[0].content }}<|im_end|>\n<|im_start|>assistant{{ '\\n' }}"


@pytest.fixture(scope="module")
def gateway():
    with Gateway({"t5": flan_t5("base"), "chat": smollm2()}, default="t5") as gateway:
        yield gateway


def test_the_log_and_the_list_say_which_family_serves_a_general_model(gateway):
    expected = {"t5": "encoder-decoder", "chat": "instruct"}
    assert {model["name"]: model["x_family"] for model in gateway.get("/v1/models").json["models"]} == expected
    assert {event["model"]: event["family"] for event in gateway.events("model_loaded")} == expected


@pytest.mark.parametrize("model", ["t5", "chat"])
def test_plain_choices_are_right_and_the_counts_do_not_depend_on_the_cache(gateway, model):
    replies = gateway.post_together(
        {"model": model, "state": text, "questions": {"q": TOPIC}} for text in TEXTS.values()
    )
    assert [reply.json["answers"]["q"]["choice"] for reply in replies] == list(TEXTS)
    again = gateway.ask(TEXTS["food"], {"q": TOPIC}, model=model)
    assert again.usage["input_tokens"] == replies[0].usage["input_tokens"]
    assert again.usage["computed_tokens"] < 0.8 * again.usage["input_tokens"]


def test_the_demo_answers_the_readmes_request(gateway):
    readme = Path(__file__).parents[1].joinpath("README.md").read_text()
    assert re.search(r"-d '(.*?)'", readme, re.DOTALL)[1] == DEMO_REQUEST
    answers = gateway.post(json.loads(DEMO_REQUEST)).json["answers"]
    assert answers["refund"]["noul"] > 0.5 and answers["team"]["choice"] == "billing"


def test_the_demos_schema_is_filled_in(gateway):
    reply = gateway.post(json.loads(DEMO_SCHEMA_REQUEST) | {"model": "chat"}, path="/v1/decision")
    decision = reply.json["results"][0]["decision"]
    assert list(decision) == ["team", "refund", "reason"] and len(decision["reason"].split()) > 2


def test_packed_sources_do_not_see_each_other(gateway):
    bodies = [
        {"state": text, "questions": {"q": {"type": "noul", "instructions": "Is it about food?"}}}
        for text in TEXTS.values()
    ]
    alone = [gateway.post(body).probabilities for body in bodies]
    for reply, expected in zip(gateway.post_together(bodies * 2), alone * 2, strict=True):
        assert reply.probabilities == pytest.approx(expected, abs=0.03)


def test_options_that_are_decoded_together_score_as_they_do_alone():
    model = load_model(WorkerConfig(str(flan_t5("small")), gpu=False, threads=1))
    question = Choice(type="choice", criteria=dict.fromkeys(f"room {number}" for number in range(95))).to_question()
    request = EngineRequest(1, "", b'""', ("a", "b"), (question, question))
    sequences = preprocess_request(model.family, request).sequences
    alone = [SequenceState(1, "", sequence.prompt) for sequence in sequences[::47]]
    for group in sequences, *([sequence] for sequence in alone):
        model.scheduler.add_sequences(group, RequestPriority())
        while model.scheduler.has_queued_sequences:
            scheduled = model.scheduler.schedule_batch()
            model.scheduler.process_output(scheduled, model.runner.submit_batch(scheduled.batch).get_result())
    for one, together in zip(alone, sequences[::47], strict=True):
        assert np.concatenate(together.scores) == pytest.approx(np.concatenate(one.scores), abs=0.2)


@pytest.mark.parametrize(
    "states",
    [("👍", "👎"), ("x < 0", "x ≥ 0"), ({"a": {"paid": True}, "late": True}, {"a": {"paid": True, "late": True}})],
)
def test_symbols_and_nesting_reach_a_model_whose_vocabulary_lacks_them(gateway, states):
    first, second = (gateway.ask(state, {"q": {"type": "noul", "instructions": "Is all well?"}}) for state in states)
    assert first.probabilities != second.probabilities


def test_letters_that_the_vocabulary_lacks_count_as_cut(gateway):
    noul = {"q": {"type": "noul", "instructions": "Is it late?"}}
    fault = gateway.ask("Order 7: 包裹还没到", noul).fault
    assert (fault["loc"], fault["type"]) == (["body", "state"], "unreadable_text")
    assert gateway.ask("x", {"q": {"type": "noul", "instructions": "到了吗"}}).fault["loc"] == [
        "body",
        "questions",
        "q",
    ]
    assert gateway.ask("Order 7: 包裹还没到", noul, truncate=True).json["answers"]["q"]["x_truncated"] == {
        "unreadable": 1
    }
    assert "x_truncated" not in gateway.ask({"note": "late {again} <3"}, noul).json["answers"]["q"]
    assert (
        gateway.ask("x", {"q": {"type": "choice", "criteria": {"{": None, "}": None}}}).fault["type"]
        == "unreadable_text"
    )


def test_a_chat_models_probabilities_equal_scoring_each_reply_alone(d1_file, tmp_path):
    """On F32 weights, where rounding hides nothing."""
    metadata = {"lfm2.decision.type": None, "tokenizer.chat_template": CHAT_TEMPLATE}
    chat_file = altered_model(d1_file, tmp_path / "chat.gguf", metadata=metadata)
    reference = llama_cpp.Llama(str(chat_file), logits_all=True, n_threads=1, verbose=False)
    options, state = ["in", "in time", "on"], TEXTS["food"]

    def log_probability(state, question, reply):
        prompt = f"<|startoftext|><|im_start|>user\n{state}\n\nQuestion:\n{question}<|im_end|>\n<|im_start|>assistant\n"
        prompt, reply = (reference.tokenize(text.encode(), add_bos=False, special=True) for text in (prompt, reply))
        reference.reset()
        reference.eval(prompt + reply)
        rows = reference.logits_to_logprobs(reference.scores[len(prompt) - 1 :][: len(reply)])
        return rows[range(len(reply)), reply].sum()

    def score(state, option):
        listed = log_probability(state, "When?\nOPTIONS:\n- in\n- in time\n- on", f"{option}<|im_end|>")
        return (listed + log_probability(state, "When? Answer in a few words.", option)) / 2

    weights = np.exp([score(state, option) - score("", option) for option in options])
    question = {"q": {"type": "choice", "instructions": "When?", "criteria": dict.fromkeys(options)}}
    with Gateway({"chat": chat_file}) as gateway:
        for _ in ("cold", "with the baseline known"):
            found = list(gateway.ask(state, question).probabilities.values())
            assert found == pytest.approx(weights / weights.sum(), abs=0.005)
