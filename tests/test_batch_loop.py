"""The batch loop with batches in flight, as on a GPU: real sockets and a real model behind a device that is held."""

import random
import socket
import sys
import threading
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace

import pytest

from decisiond.api.systemone import parse_request
from decisiond_worker.protocol.messages import (
    FRAME_HEADER,
    AbortRequest,
    EngineOutput,
    EngineRequest,
    RequestAborted,
    StepStats,
    WorkerConfig,
    encode_frame,
    from_worker_decoder,
)
from decisiond_worker.server.channel import Channel, GatewayDisconnectedError
from decisiond_worker.server.loading import load_model
from decisiond_worker.server.loop import BatchLoop
from tests.harness import PATIENCE_S, wait_until
from tests.workloads import prose, questions


class HeldRunner:
    """No batch finishes until `is_released` is set."""

    def __init__(self, runner):
        self.limits = replace(runner.limits, max_batches_in_flight=2)
        self.is_released = threading.Event()
        self.num_submitted = 0
        self._runner = runner

    def submit_batch(self, batch):
        self.num_submitted += 1
        return SimpleNamespace(
            wait_until_ready=self._wait_until_ready, get_result=self._runner.submit_batch(batch).get_result
        )

    def _wait_until_ready(self, should_stop):
        while not self.is_released.wait(0.001):
            if should_stop():
                return False
        return True


@pytest.fixture
def worker(d1_file, monkeypatch):
    monkeypatch.setattr(sys, "setswitchinterval", lambda _: None)
    model = load_model(WorkerConfig(str(d1_file), gpu=False, threads=1, precision="fp32"))
    runner, (connection, worker_connection) = HeldRunner(model.runner), socket.socketpair()
    loop = BatchLoop(Channel(worker_connection.detach()), model.family, model.scheduler, runner)

    def run_loop():
        with suppress(GatewayDisconnectedError):
            loop.run(lambda _: None)

    threading.Thread(target=run_loop, daemon=True).start()
    connection.settimeout(PATIENCE_S)
    with connection, connection.makefile("rb") as reader:
        yield SimpleNamespace(
            runner=runner,
            send_message=lambda message: connection.sendall(encode_frame(message)),
            receive_message=lambda: from_worker_decoder.decode(
                reader.read(*FRAME_HEADER.unpack(reader.read(FRAME_HEADER.size)))
            ),
        )
        runner.is_released.set()


def receive_until_output(worker):
    messages = [worker.receive_message()]
    while not isinstance(messages[-1], EngineOutput):
        messages.append(worker.receive_message())
    return messages


def test_a_request_shares_the_prefix_of_one_that_is_aborted_with_two_batches_in_flight(worker):
    rng = random.Random(0)
    request = parse_request("", "", {"state": prose(rng, 100), "questions": questions(rng, 3)}).request
    fields = request.state, request.question_ids, request.questions
    worker.send_message(EngineRequest(1, "tenant", *fields))
    wait_until(lambda: worker.runner.num_submitted == 2)
    worker.send_message(AbortRequest(1))
    worker.send_message(EngineRequest(2, "tenant", *fields))
    assert worker.runner.num_submitted == 2
    worker.runner.is_released.set()
    *earlier, shared_output = receive_until_output(worker)

    # The abort is confirmed only after the request's last batch.
    abort_index = earlier.index(RequestAborted(1))
    assert sum(1 in message.charged for message in earlier[:abort_index]) >= 2
    assert not any(1 in message.charged for message in earlier[abort_index + 1 :])
    worker.send_message(EngineRequest(3, "other tenant", *fields))
    *cold_stats, cold_output = receive_until_output(worker)
    assert shared_output.request_id == 2 and shared_output.num_cached_tokens > 0 == cold_output.num_cached_tokens
    shared_tokens = sum(message.tokens for message in earlier if isinstance(message, StepStats))
    assert shared_tokens == pytest.approx(sum(stats.tokens for stats in cold_stats), abs=10)
    for shared, cold in zip(shared_output.answers, cold_output.answers, strict=True):
        assert shared.probabilities == pytest.approx(cold.probabilities, abs=1e-4)
