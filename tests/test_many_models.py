"""Loading on demand, eviction, and reloading."""

import os
import random
import signal
import threading

import psutil
import pytest

from decisiond.backends.pool.eviction import Tenancy, next_moves
from tests.harness import Gateway, is_running, steady_load, wait_until
from tests.models import altered_model

NOUL = {"q": {"type": "noul", "instructions": "Late?"}}
CACHED = {"Cache-Control": ""}
MIB = 2**20


def body(model, state="It came on Monday."):
    return {"model": model, "state": state, "questions": NOUL}


def on_demand(model_file, **settings):
    return {"source": model_file, "load": "on_demand", "projector": "none", "threads": 1, **settings}


def workers_of(gateway):
    return psutil.Process(gateway.process.pid).children()


def test_a_model_is_loaded_by_its_first_request_and_unloaded_when_idle(d1_file):
    with Gateway({"d1": on_demand(d1_file, idle_unload_s=0.3)}) as gateway:
        assert gateway.get("/readyz").status == 200 and not workers_of(gateway)
        for loads in 1, 2:
            assert gateway.post(body("d1")).status == 200
            wait_until(lambda: not workers_of(gateway))
            assert gateway.metric("model_loads_total") == gateway.metric("model_unloads_total", reason="idle") == loads
        assert gateway.metric("worker_restarts_total") == 0


def test_a_model_that_cannot_load_on_demand_fails_only_its_own_requests(d1_file, tmp_path):
    broken = altered_model(d1_file, tmp_path / "broken.gguf", metadata={"lfm2.decision.type": "d9"})
    with Gateway({"broken": on_demand(broken), "d1": on_demand(d1_file)}) as gateway:
        assert [gateway.post(body(name)).status for name in ("broken", "broken", "d1")] == [503, 503, 200]
        assert ["'d9'" in event["reason"] for event in gateway.events("model_load_failed")] == [True]


def test_twelve_models_are_served_with_room_for_three(d1_file):
    def watch():
        while not done.wait(0.02):
            try:
                sizes = [worker.memory_info().rss for worker in workers_of(gateway)]
            except psutil.NoSuchProcess:
                continue
            samples.append((len(sizes), sum(sizes)))

    models, budget = {f"m{number}": on_demand(d1_file) for number in range(12)}, 420 * MIB
    names, samples, done = random.Random(0).sample(list(models) * 4, 48), [], threading.Event()
    with Gateway(models, memory_budget={"cpu": budget}) as gateway:
        threading.Thread(target=watch).start()
        try:
            replies = gateway.post_together(map(body, names))
        finally:
            done.set()
        assert gateway.metric("model_loads_total") == 12
    assert [reply.json["model"] for reply in replies] == names
    assert max(size for _, size in samples) <= budget and 3 <= max(count for count, _ in samples) <= 4


def test_two_models_that_take_turns_do_not_thrash_and_neither_starves(d1_file):
    models = {name: on_demand(d1_file, memory="200MiB") for name in "ab"}
    with Gateway(models, memory_budget={"cpu": "300MiB"}) as gateway:
        assert {reply.status for reply in gateway.post_together(body("ab"[number % 2]) for number in range(100))} == {
            200
        }
        assert gateway.metric("model_loads_total") <= 4
        with steady_load(gateway, lambda number: body("a", str(number))) as exchanges:
            wait_until(lambda: exchanges)
            assert gateway.post(body("b")).status == 200
        assert {reply.status for _, reply in exchanges} == {200}
        assert gateway.metric("retries_total") == gateway.metric("overhead_tokens_total", reason="abandoned") == 0


def test_a_model_that_can_never_fit_is_an_error_at_the_start(d1_file):
    models = {"always": {"source": d1_file, "memory": "1GiB"}, "sometimes": on_demand(d1_file, memory="1GiB")}
    assert "'sometimes' needs at least 2048 MiB" in Gateway(models, memory_budget={"cpu": "1.5GiB"}).startup_error()


def resident(name, **fields):
    return Tenancy(name, {"cpu": 10}, is_resident=True, **{"ready_since": 0, "load_s": 1} | fields)


def test_the_idle_model_used_longest_ago_makes_way_and_one_with_work_only_after_its_turn():
    waiting = Tenancy("waiting", {"cpu": 10}, wanted_since=1)
    busy, pinned = resident("busy", wanted_since=0, has_running_work=True), resident("pinned", is_pinned=True)
    moves = next_moves(
        [pinned, busy, resident("recent", last_used=9), resident("old", last_used=2), waiting], {"cpu": 40}, 10
    )
    assert (moves.load, moves.unload, moves.pause) == ([], {"old": "evicted"}, set())
    early, late = (next_moves([pinned, busy, waiting], {"cpu": 20}, now) for now in (3, 5))
    assert (early.pause, late.pause, late.unload) == (set(), {"busy"}, {})
    assert next_moves([pinned, waiting], {"cpu": 20}, 5).load == ["waiting"]


def test_twenty_reloads_under_load_fail_no_request(d1_file, tmp_path):
    def reload(change, result="ok"):
        before = gateway.metric("config_reloads_total", result=result)
        change()
        # Every other time the change has to be noticed.
        if before % 2:
            os.kill(gateway.process.pid, signal.SIGHUP)
        wait_until(lambda: gateway.metric("config_reloads_total", result=result) > before, f"a reload that is {result}")

    def configure(changing, number=0):
        routes = {"r": {"targets": ["changing"], "timeout_s": 100 + number}}
        gateway.configure({"steady": steady, "changing": steady | {"source": changing}}, routes=routes)

    def yes(headers=None):
        return gateway.post(body("r"), headers).probabilities["q", "noul"]

    flipped = altered_model(
        d1_file,
        tmp_path / "flipped.gguf",
        tensors=lambda name, values: -values if name == "token_embd_norm.weight" else values,
    )
    collapsed = altered_model(d1_file, tmp_path / "collapsed.gguf", tensors=lambda name, values: 0 * values)
    steady = {"source": d1_file, "threads": 1, "projector": "none"}
    with (
        Gateway({"steady": steady, "changing": steady}, routes={"r": {"targets": ["changing"]}}) as gateway,
        steady_load(gateway, lambda number: body(("r", "steady")[number % 2], str(number))) as exchanges,
    ):
        original, first_pids = yes(CACHED), {event["model"]: event["pid"] for event in gateway.events("worker_started")}
        for number in range(8):
            reload(lambda: configure(d1_file, number + 1))  # noqa: B023
        assert len(gateway.events("worker_started")) == 2
        reload(lambda: gateway.write_config("models: {steady: {sorce: x}}"), "failed")
        reload(lambda: configure(collapsed), "failed")
        assert gateway.metric("config_reload_failed") == 1 and yes() == pytest.approx(original, abs=0.005)
        reasons = "".join(event["reason"] for event in gateway.events("reload_failed"))
        assert "did you mean 'source'" in reasons and "whatever the input" in reasons
        for number in range(10):
            reload(lambda: configure(flipped, number))  # noqa: B023
        assert gateway.metric("config_reload_failed") == 0
        assert yes(CACHED) == pytest.approx(yes(), abs=0.005) != original
        wait_until(lambda: len(workers_of(gateway)) == 2)
        assert is_running(first_pids["steady"]) and not is_running(first_pids["changing"])
    assert len(exchanges) > 20 and {reply.status for _, reply in exchanges} == {200}


def test_sighup_takes_up_new_weights_at_the_same_path_and_new_keys(d1_file, tmp_path):
    model_file = altered_model(d1_file, tmp_path / "d1.gguf")
    with Gateway({"d1": model_file}, environment={"KEY": "secret"}) as gateway:
        before = gateway.post(body("d1"), CACHED).probabilities
        altered_model(d1_file, tmp_path / "new.gguf", metadata={"lfm2.decision.temperature.noul": 9.0}).replace(
            model_file
        )
        os.kill(gateway.process.pid, signal.SIGHUP)
        wait_until(lambda: gateway.events("reloaded"))
        assert gateway.post(body("d1"), CACHED).probabilities != pytest.approx(before, abs=0.01)
        gateway.configure({"d1": model_file}, tenants={"a": {"api_key_env": "KEY"}})
        wait_until(lambda: gateway.post(body("d1")).status == 401)
        gateway.configure({"d1": model_file}, port=1)
        assert "`port` cannot change" in wait_until(lambda: gateway.events("reload_failed"))[0]["reason"]


def test_a_restarted_worker_with_new_weights_takes_the_others_with_it(d1_file, tmp_path):
    model_file = altered_model(d1_file, tmp_path / "d1.gguf")
    with Gateway({"d1": {"source": model_file, "devices": ["cpu", "cpu"]}}) as gateway:
        before = gateway.post(body("d1"), CACHED).probabilities
        altered_model(d1_file, tmp_path / "new.gguf", metadata={"lfm2.decision.temperature.noul": 9.0}).replace(
            model_file
        )
        os.kill(gateway.worker_pids()[0], signal.SIGKILL)
        wait_until(lambda: gateway.metric("worker_restarts_total", reason="outdated"))
        gateway.wait_for_ready_workers(2)
        after = gateway.post(body("d1"), CACHED).probabilities
        assert after != pytest.approx(before, abs=0.01)
        assert all(
            reply.probabilities == pytest.approx(after, abs=0.005) for reply in gateway.post_together([body("d1")] * 40)
        )


def test_a_name_is_not_given_to_an_on_demand_model_that_fails_its_probe(d1_file, tmp_path):
    collapsed = altered_model(d1_file, tmp_path / "collapsed.gguf", tensors=lambda name, values: 0 * values)
    with Gateway({"d1": on_demand(d1_file)}) as gateway:
        gateway.configure({"d1": on_demand(collapsed)})
        wait_until(lambda: gateway.events("reload_failed"))
        assert gateway.post(body("d1")).status == 200
