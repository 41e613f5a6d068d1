"""A full queue, deadlines, and callers who leave. A stopped worker holds the queue still."""

import json
import os
import random
import signal
from contextlib import closing, contextmanager

import psutil

from tests.harness import Gateway, wait_until
from tests.test_supervision import with_template
from tests.workloads import prose

NOUL = {"type": "noul", "instructions": "Is it late?"}


def body(seed, sentences):
    return {"state": prose(random.Random(seed), sentences), "questions": {"q": NOUL}}


@contextmanager
def held(gateway):
    (worker,) = gateway.worker_pids()
    os.kill(worker, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(worker, signal.SIGCONT)


def start(gateway, request):
    connection = gateway.connect()
    connection.request("POST", "/v1/systemone", json.dumps(request))
    return connection


def test_a_full_queue_refuses_at_once_and_holds_nothing_for_the_refused(d1_file):
    with Gateway({"d1": {"source": d1_file, "threads": 1, "queue": {"max_requests": 4}}}) as gateway:
        memory = psutil.Process(gateway.process.pid).memory_info
        flood = json.dumps(body(0, 800)).encode()
        with held(gateway):
            accepted = [gateway.post_later(body(seed, 100)) for seed in range(4)]
            wait_until(lambda: gateway.metric("request_seconds_count", stage="parse") == 4)
            before = memory().rss
            refused = [gateway.post(flood) for _ in range(500)]
            growth = memory().rss - before
        assert {(reply.status, reply.json["detail"]["error_type"]) for reply in refused} == {(429, "system_overloaded")}
        assert 1 <= int(refused[0].headers["Retry-After"]) <= 10
        assert growth < 500 * len(flood) / 5
        assert [reply.result().status for reply in accepted] == [200] * 4
        assert gateway.post(body(0, 1)).status == 200


def test_the_default_queue_admits_64_requests_of_20000_tokens(d1_file):
    long = {"state": "which there " * 10_000, "questions": {"q": NOUL}}
    with Gateway({"d1": {"source": d1_file, "threads": 1}}) as gateway, held(gateway):
        callers = [start(gateway, long | {"state": f"{number}{long['state']}"}) for number in range(64)]
        wait_until(lambda: gateway.metric("request_seconds_count", stage="parse") == 64)
        assert gateway.metric("queue_bytes") > 64 * len(long["state"])
        for caller in callers:
            caller.close()


def test_callers_who_hang_up_cost_no_further_batches(d1_file, runtime):
    with Gateway({"d1": {"source": d1_file, "threads": 1, "runtime": runtime}}) as gateway:
        batches = gateway.metric("batch_tokens_count")
        callers = [start(gateway, body(seed, 800)) for seed in range(8)]
        wait_until(lambda: gateway.metric("batch_tokens_count") > batches)
        wait_until(lambda: gateway.metric("request_seconds_count", stage="parse") == 8)
        with held(gateway):
            for caller in reversed(callers):
                caller.close()
            wait_until(lambda: gateway.metric("requests_total", code=499) == 8)
            abandoned = gateway.metric("overhead_tokens_total", reason="abandoned")
        assert gateway.post(body(0, 1)).status == 200
        # The batch that was running, and one more if the worker wakes before it reads the cancellation.
        assert gateway.metric("overhead_tokens_total", reason="abandoned") - abandoned <= 2 * 512
        assert gateway.metric("queue_tokens") == 0


def test_a_request_past_its_deadline_is_dropped(d1_file):
    with Gateway({"d1": {"source": d1_file, "threads": 1}}, request_timeout_s=0.5) as gateway, held(gateway):
        reply = gateway.post(body(0, 1))
        assert (reply.status, reply.json["detail"]["error_type"]) == (504, "deadline_exceeded")
        assert gateway.metric("queue_tokens") == 0


def test_memory_levels_off_over_many_distinct_states(d1_file):
    def resident_bytes(gateway):
        return sum(psutil.Process(pid).memory_info().rss for pid in (gateway.process.pid, *gateway.worker_pids()))

    with Gateway({"d1": {"source": d1_file, "threads": 1}}) as gateway:
        sizes = []
        for first in (0, 1000, 2000):
            gateway.run_lanes([body(seed, 3) for seed in range(first + lane, first + 1000, 8)] for lane in range(8))
            sizes.append(resident_bytes(gateway))
        assert gateway.metric("requests_total", code=200) == 3000
    assert sizes[2] - sizes[1] < 2 * 2**20


def test_a_request_that_is_slow_to_prepare_holds_up_no_other(d1_file, tmp_path):
    loop = "{% for _ in range(20) %}{% for _ in range(99999) %}{% endfor %}{% endfor %}"
    model_file = with_template(d1_file, tmp_path, f"{{% if 'slow' in instructions %}}{loop}{{% endif %}}")
    slow_questions = {str(index): NOUL | {"instructions": f"slow {index}"} for index in range(400)}
    with Gateway({"d1": {"source": model_file, "threads": 1}}) as gateway:
        tokens_before = gateway.metric("worker_tokens_total")
        with closing(start(gateway, {"state": "x", "questions": slow_questions})):
            wait_until(lambda: gateway.metric("queue_bytes"))
            usage = gateway.post(body(0, 1)).usage
            assert gateway.metric("worker_tokens_total") - tokens_before == usage["computed_tokens"]
            assert gateway.metric("queue_bytes") > 0
