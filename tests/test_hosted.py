"""Hosted models: what they are sent, and what is made of their replies."""

import base64
import json

import pytest

from decisiond.api.systemone import parse_request
from decisiond.backends.hosted.replies import Malformed, Outcome, classify, hold_s, read_reply
from decisiond.breaker import Breaker
from tests.harness import Gateway, wait_until
from tests.llama_server import llama_server
from tests.models import tiny_projector
from tests.pictures import blocks, clip, picture, saved
from tests.stand_in import ENVIRONMENT, KEY, TOKENS_PER_CALL, StandIn, yes_for

NOUL = {"type": "noul", "instructions": "Late?"}
CHOICE = {"type": "choice", "criteria": {"refund": {"what": "money back"}, "swap": None, "other": None}}
EVERY_TYPE = {
    "c": CHOICE,
    "n": {"type": "noul", "criteria": {"true": "past the date"}},
    "s": {"type": "score", "criteria": ["low", {"level": "high"}]},
    "one": {"type": "score", "criteria": ["only"]},
}


def b64(data):
    return base64.b64encode(data).decode()


@pytest.fixture(scope="module")
def hosts():
    with (
        StandIn("liquid") as liquid,
        StandIn("typesafe") as typesafe,
        Gateway({"liquid": liquid.config(), "typesafe": typesafe.config()}, environment=ENVIRONMENT) as gateway,
    ):
        yield gateway, {"liquid": liquid, "typesafe": typesafe}


@pytest.mark.parametrize(("provider", "price"), [("liquid", 0.02), ("typesafe", 0.042)])
def test_every_type_is_sent_with_nothing_dropped_and_derived_as_for_a_local_model(hosts, provider, price):
    gateway, stand_ins = hosts
    body = {"model": provider, "state": {"id": 2**70}, "questions": EVERY_TYPE, "truncate": True, "seed": 1}
    reply = gateway.post(body, {"Authorization": "Bearer callers-key"})
    seen = stand_ins[provider].seen[-1]
    assert seen.body["state"] == body["state"] and "callers-key" not in str(seen.headers)
    assert seen.body["questions"]["c"]["criteria"] == CHOICE["criteria"]
    assert seen.body["questions"]["n"]["criteria"]["true"] == "past the date"
    answers, low = reply.json["answers"], yes_for(body["state"], "s")
    assert (reply.json["model"], list(answers)) == (provider, list(EVERY_TYPE))
    assert answers["n"]["noul"] == pytest.approx(yes_for(body["state"], "n"))
    assert (answers["s"]["score"], answers["s"]["confidence"]) == pytest.approx((1 - low, abs(2 * low - 1)))
    assert answers["s"]["legend"] == {"0": "low", "1": {"level": "high"}} and answers["one"]["probabilities"] == {
        "0": 1
    }
    assert reply.usage["cost"] == pytest.approx(TOKENS_PER_CALL * price / 1e6)


def test_200_questions_to_liquid_come_back_whole_and_in_order(hosts):
    gateway, stand_ins = hosts
    names, calls = [f"q{number}" for number in reversed(range(200))], len(stand_ins["liquid"].seen)
    reply = gateway.ask("x", dict.fromkeys(names, NOUL), model="liquid")
    assert [(name, each["noul"]) for name, each in reply.json["answers"].items()] == [
        (name, yes_for("x", name)) for name in names
    ]
    assert len(stand_ins["liquid"].seen) - calls == 2 and reply.usage["input_tokens"] == 2 * TOKENS_PER_CALL


def test_connections_are_reused(hosts):
    gateway, stand_ins = hosts
    before = stand_ins["typesafe"].connections
    assert {gateway.ask("x", {"q": NOUL}, model="typesafe").status for _ in range(10)} == {200}
    assert stand_ins["typesafe"].connections - before <= 1


def test_media_goes_in_each_providers_form(hosts):
    gateway, stand_ins = hosts
    spoken = {"type": "noul", "instructions": {"type": "input_audio", "input_audio": {"data": b64(clip())}}}
    assert gateway.ask(None, {"q": spoken}, model="liquid", files=[b64(picture()), b64(clip(2))]).status == 200
    sent = stand_ins["liquid"].seen[-1].body
    assert (sent["images"], sent["media"][0]["data"]) == ([f"data:image/png;base64,{b64(picture())}"], b64(clip(2)))
    assert sent["questions"]["q"]["instructions"] == {"type": "audio", "data": b64(clip())}
    assert gateway.ask("A parcel", {"q": NOUL}, model="typesafe", images=[b64(picture())]).status == 200
    sent = stand_ins["typesafe"].seen[-1].body
    assert sent["assets"][sent["state"][0]]["data_base64"] == b64(picture()) and sent["state"][1] == "A parcel"


@pytest.mark.parametrize(
    ("provider", "fields", "location"),
    [
        ("liquid", {"images": [b64(saved(blocks(), "GIF"))]}, ["images", 0]),
        ("liquid", {"images": [b64(picture())] * 9}, ["images", 8]),
        ("liquid", {"audio": [b64(clip(kind="FLAC"))]}, ["audio", 0]),
        ("liquid", {"state": "x" * 250_000}, ["state"]),
        ("liquid", {"images": [b64(picture() + bytes(3_400_000))]}, []),
        ("liquid", {"questions": {"q": {"type": "score", "criteria": list("abcdefghijk")}}}, ["questions", "q"]),
        ("typesafe", {"audio": [b64(clip())]}, ["audio", 0]),
        ("typesafe", {"questions": {"q": CHOICE | {"multiple": True}}}, ["questions", "q", "type"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_a_provider_cannot_take_is_not_sent(hosts, provider, fields, location):
    gateway, stand_ins = hosts
    calls = len(stand_ins[provider].seen)
    assert gateway.post({"model": provider, "state": "x", "questions": {"q": NOUL}} | fields).fault["loc"] == [
        "body",
        *location,
    ]
    assert len(stand_ins[provider].seen) == calls


@pytest.mark.parametrize(
    ("failure", "status", "error_type", "opens"),
    [
        ("401", 502, "upstream_bad_key", True),
        ("402", 502, "upstream_no_credit", True),
        ("500", 502, "upstream_outage", True),
        ("redirect", 502, "upstream_outage", True),
        ("cut", 502, "upstream_outage", True),
        ("html", 502, "upstream_malformed", True),
        ("529", 429, "system_overloaded", True),
        ("hang", 504, "deadline_exceeded", True),
        ("firewall", 502, "upstream_blocked", False),
        ("422", 422, "upstream_refused", False),
    ],
)
def test_faults_are_told_apart_and_only_the_providers_own_open_its_breaker(failure, status, error_type, opens):
    with StandIn("liquid") as host, Gateway({"m": host.config(timeout_s=0.3)}, environment=ENVIRONMENT) as gateway:
        host.fail(failure)
        replies = [gateway.ask("x", {"q": NOUL}) for _ in range(3)]
        detail = replies[0].json["detail"]
        assert (replies[0].status, detail[0]["type"] if status == 422 else detail["error_type"]) == (status, error_type)
        assert gateway.metric("breaker_open") == opens
        assert {seen.path for seen in host.seen} == {"/v1/systemone"}
    assert not any(KEY in text for text in [*gateway.log, *(reply.body.decode() for reply in replies)])


def test_callers_who_hang_up_do_not_open_the_breaker():
    with StandIn("liquid") as host, Gateway({"m": host.config()}, environment=ENVIRONMENT) as gateway:
        host.fail("hang")
        for number in range(5):
            connection = gateway.connect()
            connection.request("POST", "/v1/systemone", json.dumps({"state": str(number), "questions": {"q": NOUL}}))
            wait_until(lambda: len(host.seen) > number)  # noqa: B023
            connection.close()
        wait_until(lambda: gateway.metric("requests_total", code=499) == 5)
        assert gateway.metric("breaker_open") == 0


def test_a_provider_that_asks_for_a_pause_gets_it():
    with StandIn("liquid") as host, Gateway({"m": host.config()}, environment=ENVIRONMENT) as gateway:
        host.reply_headers = {"x-ratelimit-remaining-requests": "0", "x-ratelimit-reset-requests": "1m0s"}
        first, second = (gateway.ask("x", {"q": NOUL}) for _ in range(2))
        assert (first.status, second.status, len(host.seen)) == (200, 503, 1)
        assert 50 < int(second.headers["Retry-After"]) <= 60


@pytest.mark.parametrize("remote", ["llama-server", "decisiond"])
def test_another_server_gives_the_answers_of_the_local_model(d1, d1_file, remote):
    body = {"state": {"note": "Late again"}, "questions": EVERY_TYPE, "images": [b64(picture())]}
    options = ["--mmproj", str(tiny_projector("lfm2-d1")), "-c", "4096", "-t", "1"]
    with llama_server(d1_file, *options) if remote == "llama-server" else Gateway({"d1": d1_file}) as server:
        remote = {"provider": "systemone", "base_url": server.url}
        with Gateway({"sees": remote | {"input_modalities": ["text", "image"]}, "unvouched": remote}) as gateway:
            reply = gateway.post(body | {"model": "sees"})
            assert gateway.post(body | {"model": "unvouched"}).fault["type"] == "media_unsupported"
    assert reply.probabilities == pytest.approx(d1.post(body).probabilities, abs=0.005)
    assert "cost" not in reply.usage


def probabilities_of(fields):
    request = parse_request("", "", {"state": "", "questions": {"q": CHOICE}}).request
    (answer,), _ = read_reply(json.dumps({"answers": {"q": {"type": "choice", **fields}}}).encode(), request, None)
    return answer.probabilities


def test_rounded_probabilities_are_renormalised_and_a_near_tie_keeps_its_winner():
    thirds = {"probabilities": dict.fromkeys(CHOICE["criteria"], 0.33)}
    assert probabilities_of(thirds) == pytest.approx([1 / 3] * 3)
    tied = probabilities_of(thirds | {"choice": "swap"})
    assert tied.index(max(tied)) == 1


@pytest.mark.parametrize(
    "masses", [(0, 0, 0), (0.5, 0.5, 0.5), (1, 0), (1.5, -0.5, 0), (1, "0", 0), (True, 0, 0), (1, None, 0)]
)
def test_probabilities_that_cannot_be_right_are_that_backends_failure(masses):
    with pytest.raises(Malformed):
        probabilities_of({"probabilities": dict(zip(CHOICE["criteria"], masses, strict=False))})


@pytest.mark.parametrize(
    "fields", [{"choices": ["swap"]}, {"type": "choice", "choices": 7}, {"type": "choice", "choices": ["x"]}]
)
def test_an_answer_to_a_hosted_only_question_is_checked_too(fields):
    request = parse_request("", "", {"state": "", "questions": {"q": CHOICE | {"multiple": True}}}).request
    with pytest.raises(Malformed):
        read_reply(json.dumps({"answers": {"q": fields}}).encode(), request, None)


def test_typesafes_errors_and_pauses_are_understood():
    assert classify(403, b'{"detail": {"error_type": "authentication_error"}}')[0] is Outcome.BAD_KEY
    assert classify(400, b'{"detail": {"error_type": "max_tokens_exceeded"}}') == (
        Outcome.REFUSED,
        "max_tokens_exceeded",
    )
    headers = [{"Retry-After": "7"}, {"retry-after-ms": "250", "Retry-After": "7"}, {"Retry-After": "soon"}]
    assert [hold_s(each, is_overloaded=True) for each in headers] == [7, 0.25, 0]
    assert hold_s({"Retry-After": "Fri, 31 Dec 2100 23:59:59 GMT"}, is_overloaded=True) == 300


def test_an_open_breaker_lets_one_trial_through_and_rests_longer_each_time():
    breaker = Breaker()
    for _ in range(4):
        breaker.end(False, is_healthy=False, now=0)
    assert [breaker.wait_s(0), breaker.wait_s(1)] == [1, 0]
    assert breaker.begin() and breaker.wait_s(1) > 0
    breaker.end(True, is_healthy=None, now=1)
    assert breaker.is_open and not breaker.wait_s(1)
    breaker.end(breaker.begin(), is_healthy=False, now=1)
    assert breaker.wait_s(1) == 2
    breaker.end(breaker.begin(), is_healthy=True, now=3)
    assert not breaker.is_open
