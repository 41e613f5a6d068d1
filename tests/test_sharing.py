"""What is computed once, where questions are sent, and how the tokens are accounted for."""

import random

import pytest

from tests.harness import Gateway, wait_until
from tests.workloads import WORKLOADS, prose, questions


def one_thread_workers(model_file, count, runtime):
    return Gateway({"d1": {"source": model_file, "devices": ["cpu"] * count, "threads": 1, "runtime": runtime}})


def computed(replies):
    return sum(reply.usage["computed_tokens"] for reply in replies)


def worker_tokens(gateway):
    metrics = gateway.metrics()
    return [metrics("worker_tokens_total", worker=worker) for worker in (0, 1)]


def work_done(gateway, send):
    before = worker_tokens(gateway)
    result = send()
    return result, [now - then for now, then in zip(worker_tokens(gateway), before, strict=True)]


def conversation(rng, turns):
    return [{"role": ("user", "assistant")[turn % 2], "content": prose(rng, 6)} for turn in range(turns)]


@pytest.mark.parametrize(
    "shape",
    [list, lambda turns: {"messages": turns}, lambda turns: "\n".join(turn["content"] for turn in turns)],
    ids=["array", "wrapped", "transcript"],
)
def test_a_long_state_is_computed_once_and_stays_warm(d1_on_runtime, shape, request):
    rng = random.Random(request.node.name)
    turns, asked = conversation(rng, 11), questions(rng, 8)
    first, repeated, longer = (d1_on_runtime.ask(shape(turns[:count]), asked) for count in (10, 10, 11))
    assert first.usage["computed_tokens"] == pytest.approx(first.usage["input_tokens"], rel=0.1)
    assert first.usage["prompt_tokens"] > 5 * first.usage["input_tokens"]
    assert max(computed([repeated]), computed([longer])) < computed([first]) / 2
    assert repeated.probabilities == pytest.approx(first.probabilities, abs=0.005)
    assert repeated.usage["input_tokens"] == first.usage["input_tokens"]


def test_a_long_field_stays_warm_for_the_next_item(d1_on_runtime):
    rng = random.Random("policy")
    policy, asked = prose(rng, 30), questions(rng, 1)
    first, second = (d1_on_runtime.ask({"policy": policy, "item": prose(rng, 2)}, asked) for _ in range(2))
    assert computed([second]) < computed([first]) / 3


def test_input_tokens_count_the_state_once(d1_on_runtime):
    rng = random.Random("input")
    state, asked = prose(rng, 10), questions(rng, 3)
    alone = [d1_on_runtime.ask(state, {name: question}).usage for name, question in asked.items()]
    twice = d1_on_runtime.ask(state, {"a": asked["q0"], "b": asked["q0"]}).usage
    prefix = twice["prompt_tokens"] - twice["input_tokens"]
    together = d1_on_runtime.ask(state, asked).usage
    assert all(usage["input_tokens"] == usage["prompt_tokens"] for usage in alone)
    assert together["prompt_tokens"] == sum(usage["prompt_tokens"] for usage in alone)
    assert together["input_tokens"] == together["prompt_tokens"] - 2 * prefix


@pytest.fixture(scope="module")
def pair(d1_file, runtime):
    with one_thread_workers(d1_file, 2, runtime) as gateway:
        yield gateway


def test_many_questions_on_a_short_state_are_split_over_idle_workers(d1_on_runtime, pair):
    rng = random.Random("split")
    body = {"state": prose(rng, 2), "questions": questions(rng, 64)}
    reply, work = work_done(pair, lambda: pair.post(body))
    unsplit = d1_on_runtime.post(body)
    assert min(work) > 0.3 * sum(work)
    assert list(reply.json["answers"]) == list(body["questions"])
    assert reply.probabilities == pytest.approx(unsplit.probabilities, abs=0.005)
    assert reply.usage["input_tokens"] == unsplit.usage["input_tokens"]


def test_a_refusal_in_a_split_request_names_its_question(pair):
    asked = questions(random.Random(0), 64) | {"last": {"type": "score", "criteria": list("abcdefghijk")}}
    assert pair.ask("Short.", asked).fault["loc"] == ["body", "questions", "last"]


def test_questions_on_a_long_state_stay_together(pair):
    rng = random.Random("together")
    _, work = work_done(pair, lambda: pair.ask(prose(rng, 60), questions(rng, 8)))
    assert min(work) == 0 < max(work)


@pytest.mark.parametrize("preamble_sentences", [0, 30])
def test_conversations_keep_to_a_worker_and_both_workers_share_them(d1_on_runtime, pair, preamble_sentences):
    rng = random.Random(preamble_sentences)
    preamble = [{"role": "system", "content": prose(rng, preamble_sentences)}] if preamble_sentences else []
    lanes = [[body | {"state": preamble + body["state"]} for body in lane] for lane in WORKLOADS["agent"](rng, 1)]
    on_two, work = work_done(pair, lambda: pair.run_lanes(lanes))
    on_one = d1_on_runtime.run_lanes(lanes)
    assert sum(map(computed, on_two)) <= 1.2 * sum(map(computed, on_one))
    assert min(work) >= sum(work) / 5


def test_responses_and_counters_add_up_to_the_workers_total(d1_file, runtime):
    rng = random.Random("mixed")
    lanes = [lane for make in WORKLOADS.values() for lane in make(rng, 1)]
    with one_thread_workers(d1_file, 2, runtime) as gateway:
        leaving = gateway.connect()
        leaving.request(
            "POST", "/v1/systemone", f'{{"state": "{prose(rng, 800)}", "questions": {{"q": {{"type": "noul"}}}}}}'
        )
        probed = gateway.metric("overhead_tokens_total", reason="probe")
        wait_until(lambda: gateway.metric("worker_tokens_total") > probed)
        leaving.close()
        replies = [reply for lane in gateway.run_lanes(lanes) for reply in lane]
        metrics = gateway.metrics()
    assert metrics("overhead_tokens_total", reason="abandoned") > 0
    assert computed(replies) + metrics("overhead_tokens_total") == metrics("worker_tokens_total")
    for count in ("input_tokens", "prompt_tokens", "computed_tokens"):
        assert metrics(f"{count}_total") == sum(reply.usage[count] for reply in replies)
    assert metrics("questions_total") == sum(len(reply.json["answers"]) for reply in replies)
    assert metrics("requests_total", code=200) == metrics("request_seconds_count", stage="queue") == len(replies)
    assert metrics("prefix_cache_lookups_total", result="hit") > 0
    assert metrics("queue_tokens") == metrics("queue_bytes") == 0
