"""Fallback, escalation, canaries and shadows."""

import base64
import os
import random
import signal
import threading
from contextlib import contextmanager

import pytest
from typesafe_sdk import Image, Noul, TypeSafeClient

from tests.harness import Gateway, steady_load, wait_until
from tests.models import altered_model, tiny_projector
from tests.pictures import picture
from tests.stand_in import ENVIRONMENT, StandIn, yes_for
from tests.workloads import prose, questions

NOUL = {"q": {"type": "noul", "instructions": "Late?"}}
OPEN, PRIVATE = ({"Authorization": f"Bearer {key}"} for key in ("open-key", "private-key"))
ROUTES = {
    "local-first": {"targets": ["d1", "hosted"]},
    "hosted-first": {"targets": ["hosted", "d1"]},
    "escalating": {"targets": ["d1"], "escalate": {"below_confidence": 0.5, "to": "hosted"}},
    "shadowed": {"targets": ["d1"], "shadow": {"to": "hosted", "share": 1}},
    "canary": {"targets": ["d1"], "canary": {"to": "hosted", "share": 1}},
}


@contextmanager
def routed(model_file, **local):
    tenants = {"open": {"api_key_env": "OPEN"}, "private": {"api_key_env": "PRIVATE", "local_only": True}}
    environment = ENVIRONMENT | {"OPEN": "open-key", "PRIVATE": "private-key"}
    with StandIn("liquid") as host:
        models = {
            "d1": {"source": model_file, "threads": 1, "context": 512, **local},
            "hosted": host.config(fall_back_after_s=1),
        }
        with Gateway(models, routes=ROUTES, tenants=tenants, environment=environment) as gateway:
            gateway.default_headers = OPEN
            yield gateway, host


@pytest.fixture(scope="module")
def shared(d1_file):
    with routed(d1_file) as started:
        yield started


@pytest.fixture
def calm(shared):
    shared[1].seen.clear()
    return shared


def numbered(route):
    return lambda number: {"model": route, "state": f"Ticket {number}", "questions": NOUL}


def until_answered_by(model, exchanges):
    seen = len(exchanges)
    wait_until(
        lambda: any(reply.json.get("model") == model for _, reply in exchanges[seen + 8 :]), f"{model} to answer"
    )


def assert_none_failed(exchanges):
    assert [reply.body for _, reply in exchanges if reply.status != 200] == []
    for body, reply in exchanges:
        assert reply.json["model"] == "d1" or reply.probabilities["q", "noul"] == pytest.approx(
            yes_for(body["state"], "q")
        )


def test_while_the_only_local_worker_is_down_the_hosted_model_answers_and_then_traffic_returns(d1_file, tmp_path):
    fragile = altered_model(d1_file, tmp_path / "d1.gguf")
    with (
        routed(fragile, projector=tiny_projector("lfm2-d1")) as (gateway, host),
        steady_load(gateway, numbered("local-first")) as exchanges,
    ):
        until_answered_by("d1", exchanges)
        assert not host.seen
        with TypeSafeClient(base_url=gateway.url, api_key="open-key") as client:
            photo = {
                "model": "local-first",
                "state": [Image(picture()), "A parcel"],
                "questions": {"q": Noul(instructions="Broken?")},
            }
            assert client.system_one(**photo).model == "d1" and gateway.metric("media_encoded_total") == 1
            fragile.rename(tmp_path / "away")
            os.kill(gateway.worker_pids()[0], signal.SIGKILL)
            until_answered_by("hosted", exchanges)
            assert client.system_one(**photo | {"state": [Image(picture()), "Another"]}).model == "hosted"
        assert [f"data:image/png;base64,{base64.b64encode(picture()).decode()}"] in [
            each.body.get("images") for each in host.seen
        ]
        assert gateway.metric("breaker_open", model="d1") == 1 and gateway.get("/readyz").status == 200
        (tmp_path / "away").rename(fragile)
        until_answered_by("d1", exchanges)
    assert_none_failed(exchanges)


def test_however_the_hosted_side_breaks_no_request_fails_and_traffic_returns(d1_file):
    with routed(d1_file) as (gateway, host), steady_load(gateway, numbered("hosted-first")) as exchanges:
        for failure in "429", "402", "401", "500", "hang", "cut", "html", "malformed", "firewall":
            until_answered_by("hosted", exchanges)
            host.fail(failure)
            until_answered_by("d1", exchanges)
            host.fail(None)
        until_answered_by("hosted", exchanges)
    assert_none_failed(exchanges)


def test_a_local_model_too_busy_to_meet_the_deadline_is_passed_over(d1_file):
    with StandIn("liquid") as host:
        models, routes = {"d1": d1_file, "hosted": host.config()}, {"r": {"targets": ["d1", "hosted"], "timeout_s": 2}}
        with Gateway(models, routes=routes, environment=ENVIRONMENT) as gateway:
            for seed in range(20):
                gateway.post_later({"model": "d1", "state": prose(random.Random(seed), 1000), "questions": NOUL})
            wait_until(lambda: gateway.metric("queue_requests") > 12)
            assert gateway.post(numbered("r")(0)).json["model"] == "hosted"
            assert gateway.metric("fallbacks_total", reason="system_overloaded") == 1


def test_one_deadline_covers_all_attempts_and_leaves_time_for_the_last():
    with StandIn("liquid") as first, StandIn("typesafe") as last:
        models, routes = (
            {"first": first.config(), "last": last.config()},
            {"r": {"targets": ["first", "last"], "timeout_s": 2}},
        )
        with Gateway(models, routes=routes, environment=ENVIRONMENT) as gateway:
            first.fail("hang")
            assert gateway.post(numbered("r")(0)).json["model"] == "last"
            last.fail("hang")
            assert gateway.post(numbered("r")(0)).json["detail"]["error_type"] == "deadline_exceeded"


@pytest.mark.parametrize(
    "fields",
    [{"questions": {"q": {"type": "text", "instructions": "Who?"}}}, {"state": "a b " * 600}],
    ids=["known", "found out"],
)
def test_a_slow_target_is_not_given_up_for_one_that_cannot_answer(calm, fields):
    gateway, host = calm
    host.fail("hang")
    threading.Timer(1.5, host.fail, [None]).start()
    assert gateway.post(numbered("hosted-first")(0) | fields).json["model"] == "hosted"


def test_requests_merged_behind_a_hanging_call_fall_back_without_waiting_for_it(d1_file):
    with routed(d1_file) as (gateway, host):
        host.fail("hang")
        direct = gateway.post_later(numbered("hosted")(0), {"Cache-Control": ""})
        wait_until(lambda: host.seen)
        merged = gateway.post_together([numbered("hosted-first")(0)] * 5, {"Cache-Control": ""})
        assert [reply.json["model"] for reply in merged] == ["d1"] * 5 and len(host.seen) == 1 and not direct.done()
        host.fail(None)


def test_a_state_too_long_for_the_local_model_goes_to_the_hosted_one_unless_the_tenant_is_local_only(calm):
    gateway, host = calm
    body = {"model": "local-first", "state": "word " * 600, "questions": NOUL}
    assert gateway.post(body, PRIVATE).fault["type"] == "max_tokens_exceeded" and not host.seen
    assert gateway.post(body).json["model"] == "hosted"
    assert "open-key" not in str(host.seen[0].headers)


def test_nothing_of_a_local_only_tenant_leaves(calm):
    gateway, host = calm
    for route in ROUTES:
        reply = gateway.post(
            {"model": route, "state": "Private", "questions": questions(random.Random(0), 12)}, PRIVATE
        )
        assert reply.json["model"] == "d1"
    assert gateway.post(numbered("hosted")(0), PRIVATE).status == 403
    assert "hosted" not in [model["name"] for model in gateway.get("/v1/models", PRIVATE).json["models"]]
    gateway.post(numbered("hosted")(0))
    assert [seen.body["state"] for seen in host.seen] == ["Ticket 0"]


@pytest.mark.parametrize(
    "fields", [{"questions": {"q": {"type": "choice"}}}, {"images": [base64.b64encode(picture()[:-80]).decode()]}]
)
def test_a_callers_fault_does_not_fall_back(calm, fields):
    gateway, host = calm
    assert gateway.post(numbered("local-first")(0) | fields).status == 422 and not host.seen


def test_hosted_only_questions_go_to_a_target_that_has_them_and_come_back_whole(calm):
    gateway, _ = calm
    asked = NOUL | {"n": {"type": "number", "instructions": "How many?", "range": [0, 9], "step": 0.5}}
    asked |= {"m": {"type": "choice", "multiple": True, "criteria": {"a": None, "b": None}}}
    answers = gateway.ask("x", asked, model="local-first").json["answers"]
    assert answers["n"]["asked"] == asked["n"] and answers["m"]["choices"] == ["a", "b"]
    assert "`number`" in gateway.ask("x", asked, model="d1").fault["msg"]


def test_exactly_the_unsure_answers_are_escalated_and_a_failure_leaves_the_first(calm):
    gateway, host = calm
    asked = questions(random.Random(1), 12)
    first = gateway.ask("A parcel", asked, model="d1").json["answers"]
    unsure = [name for name, each in first.items() if each.get("confidence", abs(2 * each.get("noul", 0) - 1)) < 0.5]
    assert 0 < len(unsure) < 12
    reply = gateway.ask("A parcel", asked, model="escalating")
    assert [list(seen.body["questions"]) for seen in host.seen] == [unsure]
    assert {
        name: each["x_model"] for name, each in reply.json["answers"].items() if "x_model" in each
    } == dict.fromkeys(unsure, "hosted")
    assert reply.json["model"] == "d1" and reply.usage["cost"] > 0
    host.fail("firewall")
    stood = gateway.ask("A parcel", asked, model="escalating")
    host.fail(None)
    assert [
        name for name, each in stood.json["answers"].items() if each.get("x_escalation_failed") == "upstream_blocked"
    ] == unsure
    assert stood.probabilities == pytest.approx(gateway.ask("A parcel", asked, model="d1").probabilities, abs=0.005)


def test_a_canary_gets_its_share_of_states_and_the_same_ones_after_a_restart():
    def canary_states():
        routes = {"r": {"targets": ["stable"], "canary": {"to": "new", "share": 0.1}}}
        with Gateway(
            {"stable": host.config(), "new": host.config()}, routes=routes, environment=ENVIRONMENT
        ) as gateway:
            (*lanes,) = gateway.run_lanes(
                [map(numbered("r"), range(first, first + 500)) for first in range(0, 2000, 500)]
            )
        return [reply.json["model"] == "new" for lane in lanes for reply in lane]

    with StandIn("liquid") as host:
        chosen = canary_states()
        assert 160 < sum(chosen) < 240 and chosen == canary_states()


def test_a_shadows_agreement_is_that_of_both_models_answers_and_its_faults_change_no_reply(d1_file):
    with routed(d1_file) as (gateway, host):
        bodies = list(map(numbered("shadowed"), range(30)))
        served = [gateway.post(body) for body in bodies]
        wait_until(lambda: gateway.metric("shadow_answers_total") == 30)
        pairs = [
            (reply.probabilities["q", "noul"], yes_for(body["state"], "q"))
            for body, reply in zip(bodies, served, strict=True)
        ]
        assert gateway.metric("shadow_answers_total", result="agree") == sum(
            (ours > 0.5) == (theirs > 0.5) for ours, theirs in pairs
        )
        assert gateway.metric("confidence_count", model="hosted") == 30
        for failure in "hang", "500":
            host.fail(failure)
            for body, before in zip(bodies, served, strict=True):
                reply = gateway.post(body)
                assert (
                    reply.probabilities == pytest.approx(before.probabilities, abs=0.005) and "cost" not in reply.usage
                )
        assert gateway.metric("shadow_requests_total", result="shed") > 0


def test_a_local_shadow_is_shed_under_load_and_its_tokens_are_counted_apart(d1_file):
    models = {name: {"source": d1_file, "threads": 1} for name in ("d1", "candidate")}
    with Gateway(models, routes={"r": {"targets": ["d1"], "shadow": {"to": "candidate", "share": 1}}}) as gateway:
        gateway.post(numbered("r")(0))
        wait_until(lambda: gateway.metric("shadow_answers_total", result="agree") == 1)
        metrics = gateway.metrics()
        assert (
            metrics("computed_tokens_total", model="candidate") == 0 < metrics("overhead_tokens_total", reason="shadow")
        )
        flood = [{"model": "r", "state": prose(random.Random(seed), 40), "questions": NOUL} for seed in range(12)]
        assert {reply.status for reply in gateway.post_together(flood)} == {200}
        assert gateway.metric("shadow_requests_total", result="shed") > 0
