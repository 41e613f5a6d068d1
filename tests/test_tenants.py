"""Allowed models, rate limits, budgets and fair shares."""

import random
import sqlite3
import subprocess
from contextlib import closing, contextmanager

import pytest
import redis

from tests.harness import Gateway, steady_load, wait_until
from tests.stand_in import ENVIRONMENT, TOKENS_PER_CALL, StandIn
from tests.tools import free_port, tool
from tests.workloads import prose

NOUL = {"type": "noul"}
BODY = {"model": "hosted", "state": "x", "questions": {"q": {"type": "noul"}}}
KEYS = ENVIRONMENT | {"A": "key-a", "B": "key-b"}
A, B = ({"Authorization": f"Bearer key-{name}"} for name in "ab")
# At this price a call costs 1 USD, and about 6 are set aside for it.
PRICE = 1e6 / TOKENS_PER_CALL


@pytest.fixture
def host():
    with StandIn("liquid") as host:
        yield host


def gateway_for(host, limits, **settings):
    tenants = {"a": {"api_key_env": "A", **limits}, "b": {"api_key_env": "B"}}
    models = {name: host.config(usd_per_million_tokens=PRICE) for name in ("hosted", "other")}
    gateway = Gateway(models, tenants=tenants, environment=KEYS, **settings)
    gateway.default_headers = A
    return gateway


@pytest.fixture
def store_url():
    return f"redis://127.0.0.1:{free_port()}"


@contextmanager
def store_at(url):
    program = tool("valkey-server", "redis-server")
    command = [program, "--bind", "127.0.0.1", "--port", url.rpartition(":")[2], "--save", ""]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert any("Ready to accept" in line for line in process.stdout)
            yield
        finally:
            process.kill()


def spend_it_all(*gateways):
    at_once = [gateway.post_later(BODY) for _ in range(30) for gateway in gateways]
    statuses = [reply.result().status for reply in at_once]
    while (status := gateways[0].post(BODY).status) == 200:
        statuses.append(status)
    assert set(statuses) <= {200, 402} and status == 402
    return statuses.count(200)


def test_a_key_opens_only_its_models_and_a_route_brings_its_targets(host):
    with gateway_for(host, {"models": ["r"]}, routes={"r": {"targets": ["hosted"]}}) as gateway:
        assert [gateway.post(BODY | {"model": name}).status for name in ("r", "hosted", "other")] == [200, 403, 403]
        assert [model["name"] for model in gateway.get("/v1/models").json["models"]] == ["r"]
        assert gateway.post(BODY | {"model": "nope"}).fault["msg"].endswith("name one of: r")


def test_local_only_admits_a_remote_server_that_is_marked_local(d1):
    models = {
        name: {"provider": "systemone", "base_url": d1.url, "local": name == "ours"} for name in ("ours", "theirs")
    }
    with Gateway(models, tenants={"a": {"api_key_env": "A", "local_only": True}}, environment=KEYS) as gateway:
        assert [gateway.post(BODY | {"model": name}, A).status for name in models] == [200, 403]


@pytest.mark.parametrize("limits", [{"requests_per_minute": 3}, {"tokens_per_minute": 330}])
def test_a_rate_limit_holds_for_its_tenant_alone(host, limits):
    with gateway_for(host, limits) as gateway:
        replies = [gateway.post(BODY | {"state": "x" * 400}) for _ in range(5)]
        assert [reply.status for reply in replies] == [200] * 3 + [429] * 2
        assert replies[-1].json["detail"]["error_type"] == "rate_limit_exceeded" and replies[-1].headers["Retry-After"]
        assert gateway.post(BODY, B).status == 200


def test_a_budget_is_not_overrun_by_calls_at_once_and_survives_a_restart(host, tmp_path):
    settings = {"store": {"file": tmp_path / "spend.sqlite3"}}
    with gateway_for(host, {"budget": {"usd": 30}}, **settings) as gateway:
        answered = spend_it_all(gateway)
        assert 23 <= answered == len(host.seen) <= 30
        assert gateway.metric("budget_spent_usd") == gateway.metric("spend_usd_total") == pytest.approx(answered)
        assert gateway.post(BODY, B).status == 200
    with gateway_for(host, {"budget": {"usd": 30}}, **settings) as restarted:
        assert restarted.post(BODY).json["detail"]["error_type"] == "budget_exhausted"


def test_a_call_that_the_provider_turns_down_costs_nothing(host):
    with gateway_for(host, {"budget": {"usd": 10}}) as gateway:
        host.fail("422")
        assert {gateway.post(BODY).status for _ in range(5)} == {422}
        assert gateway.metric("budget_spent_usd") == 0


def test_a_split_request_that_the_budget_does_not_cover_costs_nothing(host):
    with gateway_for(host, {"budget": {"usd": 150}}) as gateway:
        assert gateway.post(BODY | {"questions": dict.fromkeys(map(str, range(200)), NOUL)}).status == 402
        assert gateway.metric("budget_spent_usd") == len(host.seen) == 0


def test_a_server_that_bills_the_state_with_each_question_cannot_overrun_a_budget(every_family):
    model = {"provider": "systemone", "base_url": every_family.url, "model": "laya", "usd_per_million_tokens": 1000}
    body = BODY | {
        "state": prose(random.Random(0), 12),
        "questions": dict.fromkeys("abcdefghijklmnopqrstuvwx", NOUL),
    }
    with Gateway(
        {"hosted": model}, tenants={"a": {"api_key_env": "A", "budget": {"usd": 4}}}, environment=KEYS
    ) as gateway:
        assert gateway.post(body, A).status == 402


def test_costs_that_a_server_of_ones_own_reports_count_too(host):
    with gateway_for(host, {}) as behind:
        model = {"provider": "systemone", "base_url": behind.url, "model": "hosted", "api_key_env": "B", "local": True}
        tenants = {"a": {"api_key_env": "A", "budget": {"usd": 2.5}}}
        with Gateway({"hosted": model}, tenants=tenants, environment=KEYS) as gateway:
            assert [gateway.post(BODY | {"state": str(number)}, A).status for number in range(3)] == [200, 200, 402]


def test_a_store_that_goes_back_to_a_snapshot_does_not_reopen_a_budget(host, store_url):
    with (
        store_at(store_url),
        gateway_for(host, {"budget": {"usd": 20}}, store={"url": store_url}) as gateway,
        redis.from_url(store_url) as client,
    ):
        gateway.post(BODY)
        (key,) = client.keys("decisiond:spend:1:*:a")
        snapshot = client.hgetall(key)
        assert int(snapshot[b"added"]) - int(snapshot[b"returned"]) == 10**9
        spend_it_all(gateway)
        client.hset(key, mapping=snapshot)
        assert gateway.post(BODY).status == 402


def test_a_spend_file_of_the_first_format_opens(host, tmp_path):
    file = tmp_path / "spend.sqlite3"
    with closing(sqlite3.connect(file)) as database:
        database.executescript(
            "CREATE TABLE spend (tenant TEXT, period TEXT, nano_usd INTEGER NOT NULL, PRIMARY KEY (tenant, period));"
            "INSERT INTO spend VALUES ('a', 'ever', 12000000000); PRAGMA user_version = 1;"
        )
    with gateway_for(host, {"budget": {"usd": 30, "per": "ever"}}, store={"file": file}) as gateway:
        assert gateway.post(BODY).status == 200 and gateway.metric("budget_spent_usd") == pytest.approx(13)


def test_two_gateways_on_one_store_keep_one_budget(host, store_url):
    arguments, settings = (host, {"budget": {"usd": 40}}), {"store": {"url": store_url}}
    with store_at(store_url), gateway_for(*arguments, **settings) as one, gateway_for(*arguments, **settings) as two:
        assert 33 <= spend_it_all(one, two) == len(host.seen) <= 40
        assert two.post(BODY).status == 402


def test_two_gateways_on_one_store_keep_one_rate_limit(host, store_url):
    arguments, settings = (host, {"requests_per_minute": 4}), {"store": {"url": store_url}}
    with store_at(store_url), gateway_for(*arguments, **settings) as one, gateway_for(*arguments, **settings) as two:
        assert [gateway.post(BODY).status for gateway in (one, two) * 3] == [200] * 4 + [429] * 2


def test_while_the_store_is_down_budgeted_spend_stops_and_the_rest_goes_on(host, store_url):
    limits = {"budget": {"usd": 30}, "requests_per_minute": 10**6}
    with gateway_for(host, limits, store={"url": store_url}) as gateway:
        with store_at(store_url):
            assert {gateway.post(BODY).status for _ in range(10)} == {200}
        assert [gateway.post(BODY, key).status for key in (A, B)] == [503, 200] and len(host.seen) == 11
        assert gateway.metric("store_errors_total") > 0
        with store_at(store_url):
            wait_until(lambda: gateway.post(BODY).status == 200)
            assert gateway.metric("budget_spent_usd") == pytest.approx(11)


def test_two_floods_share_a_worker_by_weight_in_tokens(d1_file, runtime):
    def flood(sentences):
        return lambda number: {"state": prose(random.Random(number), sentences), "questions": BODY["questions"]}

    def tokens():
        metrics = gateway.metrics(A)
        return [metrics("tenant_tokens_total", tenant=name) for name in "ab"]

    tenants = {"a": {"api_key_env": "A", "weight": 3}, "b": {"api_key_env": "B"}}
    with (
        Gateway(
            {"d1": {"source": d1_file, "threads": 1, "runtime": runtime}}, tenants=tenants, environment=KEYS
        ) as gateway,
        steady_load(gateway, flood(15), 8, A) as from_a,
        steady_load(gateway, flood(60), 4, B) as from_b,
    ):
        wait_until(lambda: from_a and from_b)
        before = tokens()
        wait_until(lambda: len(from_a) > 100)
        a, b = (now - then for now, then in zip(tokens(), before, strict=True))
    assert a / (a + b) == pytest.approx(0.75, abs=0.05)
