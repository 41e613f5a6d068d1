import base64
import random

import pytest

from tests.harness import Gateway, wait_until
from tests.pictures import picture
from tests.stand_in import ENVIRONMENT, StandIn
from tests.workloads import prose, questions

CACHED = {"Cache-Control": ""}
NOUL = {"type": "noul", "instructions": "Late?"}


def was_computed(gateway, body, headers=CACHED):
    return gateway.post(body, headers).usage["computed_tokens"] > 0


def test_a_repeat_is_free_and_differs_in_nothing_else(d1):
    rng = random.Random("cache")
    body = {"state": prose(rng, 5), "questions": questions(rng, 4)}
    first, again = (d1.post(body, CACHED) for _ in range(2))
    assert again.json == first.json | {"usage": first.usage | {"computed_tokens": 0}}
    assert was_computed(d1, body, {"Cache-Control": "no-cache"})


def test_only_new_questions_are_asked(d1):
    rng = random.Random("partly")
    state, asked = prose(rng, 5), questions(rng, 4)
    d1.post({"state": state, "questions": {"renamed": asked["q2"]}}, CACHED)
    hits = d1.metric("answer_cache_questions_total", result="hit")
    reply, fresh = d1.post({"state": state, "questions": asked}, CACHED), d1.ask(state, asked)
    assert d1.metric("answer_cache_questions_total", result="hit") == hits + 1
    assert reply.probabilities == pytest.approx(fresh.probabilities, abs=0.005)
    assert reply.usage["input_tokens"] == fresh.usage["input_tokens"]


def test_any_change_to_the_input_misses(d1):
    choice = {"type": "choice", "criteria": {"a": None, "b": None}}
    base = {"state": {"user_id": 1, "text": "x"}, "questions": {"q": choice}}
    changes = [
        {},
        {"state": {"user_id": 2, "text": "x"}},
        {"state": {"text": "x", "user_id": 1}},
        {"truncate": True},
        {"questions": {"q": choice | {"instructions": "Which?"}}},
        {"questions": {"q": choice | {"criteria": {"b": None, "a": None}}}},
        {"questions": {"q": choice | {"criteria": {"a": "first", "b": None}}}},
        *({"images": [base64.b64encode(picture(seed)).decode()]} for seed in (1, 2)),
    ]
    assert [was_computed(d1, base | change) for change in changes * 2] == [True] * 9 + [False] * 9


@pytest.mark.parametrize(
    ("family", "first", "second"),
    [("clef", {"a": NOUL, "b": NOUL}, {"a": NOUL}), ("lev", *({name: NOUL | {"instructions": ""}} for name in "ab"))],
)
def test_what_a_family_sees_beside_a_question_is_part_of_its_key(every_family, family, first, second):
    bodies = [{"model": family, "state": "Cached?", "questions": asked} for asked in (first, second, first)]
    assert [was_computed(every_family, body) for body in bodies] == [True, True, False]


def test_it_is_bounded_and_tenants_share_nothing(d1_file):
    settings = {"tenants": {name: {"api_key_env": name} for name in "AB"}, "environment": {"A": "a", "B": "b"}}
    with Gateway({"d1": d1_file}, answer_cache={"max_bytes": "10KiB"}, **settings) as gateway:
        a, b = (CACHED | {"Authorization": f"Bearer {key}"} for key in "ab")
        bodies = [{"state": str(number), "questions": {"q": NOUL}} for number in range(50)]
        assert all(was_computed(gateway, body, a) for body in bodies)
        assert 0 < gateway.metrics(a)("answer_cache_bytes") <= 10 * 1024
        assert [was_computed(gateway, *call) for call in [(bodies[-1], a), (bodies[-1], b), (bodies[0], a)]] == [
            False,
            True,
            True,
        ]


def test_identical_calls_in_flight_are_merged_and_a_remote_answer_is_kept_briefly():
    body = {"state": "x", "questions": {"q": NOUL}}
    with (
        StandIn("liquid") as host,
        Gateway({"m": host.config()}, answer_cache={"remote_ttl_s": 1}, environment=ENVIRONMENT) as gateway,
    ):
        host.fail("hang")
        leader = gateway.connect()
        leader.request(
            "POST", "/v1/systemone", '{"state": "x", "questions": {"q": {"type": "noul", "instructions": "Late?"}}}'
        )
        wait_until(lambda: host.seen)
        followers = [gateway.post_later(body, CACHED) for _ in range(8)]
        wait_until(lambda: gateway.metric("request_seconds_count", stage="parse") == 9)
        assert len(host.seen) == 1
        leader.close()
        wait_until(lambda: len(host.seen) == 2)
        host.fail(None)
        assert sorted(reply.result().usage["cost"] > 0 for reply in followers) == [False] * 7 + [True]
        assert len(host.seen) == 2
        wait_until(lambda: gateway.post(body, CACHED).usage["cost"] > 0)


def test_requests_that_wait_for_anothers_answer_are_bounded():
    body = {"state": "x" * 4_000_000, "questions": {"q": NOUL}}
    with StandIn("typesafe") as host, Gateway({"m": host.config()}, environment=ENVIRONMENT) as gateway:
        host.fail("hang")
        replies = [gateway.post_later(body, CACHED) for _ in range(40)]
        wait_until(lambda: gateway.metric("request_seconds_count", stage="parse") == 40)
        host.fail(None)
        assert {reply.result().status for reply in replies} == {200, 429} and len(host.seen) == 1


def test_bulk_work_evicts_no_interactive_answer(d1_file):
    with Gateway({"d1": {"source": d1_file, "threads": 1}}, answer_cache={"max_bytes": 16_000}) as gateway:
        cached, questions = {"Cache-Control": ""}, {"q": {"type": "noul"}}
        assert gateway.post({"state": "kept", "questions": questions}, cached).usage["computed_tokens"]
        gateway.post({"states": [str(n) for n in range(50)], "questions": questions}, cached, "/v1/systemone/batch")
        assert gateway.post({"state": "kept", "questions": questions}, cached).usage["computed_tokens"] == 0
        assert gateway.metric("answer_cache_bytes") < 4000
