"""What a five-question request costs a worker when the model takes no time.

A child process runs the real batch loop on a real socket, with a runner that returns at once. The cost is its CPU time.
"""

import argparse
import multiprocessing
import random
import socket
import statistics
import threading
from dataclasses import dataclass

import numpy as np
import psutil

from decisiond.api.systemone import parse_request
from decisiond_worker.protocol.messages import (
    FRAME_HEADER,
    EngineOutput,
    EngineRequest,
    StepStats,
    WorkerConfig,
    encode_frame,
    from_worker_decoder,
)
from decisiond_worker.runners.base import Batch, BatchOutput, RunnerLimits
from decisiond_worker.server.channel import Channel
from decisiond_worker.server.loading import load_model
from decisiond_worker.server.loop import BatchLoop
from tests.models import timing_model
from tests.workloads import triage

ROUND_COUNT = 5
REQUESTS_PER_ROUND = 1000


@dataclass
class NullRunner:
    limits: RunnerLimits
    batch: Batch | None = None

    def submit_batch(self, batch: Batch) -> NullRunner:
        self.batch = batch
        return self

    def wait_until_ready(self, should_stop: object) -> bool:
        return True

    def get_result(self) -> BatchOutput:
        chunks = self.batch.chunks
        scores = [np.zeros(len(output.token_ids)) for chunk in chunks for output in chunk.outputs]
        return BatchOutput(scores, sum(len(chunk.tokens) for chunk in chunks))


def serve_requests(connection: socket.socket, config: WorkerConfig) -> None:
    model = load_model(config)
    loop = BatchLoop(Channel(connection.detach()), model.family, model.scheduler, NullRunner(model.runner.limits))
    loop.run(lambda function: threading.Thread(target=function, daemon=True).start())


def create_frames(seed: int) -> list[list[bytes]]:
    """Return the encoded requests of each round, and of a warm-up round that fills the prefix cache."""
    bodies = [
        body for lane in triage(random.Random(seed), (ROUND_COUNT + 1) * REQUESTS_PER_ROUND // 8) for body in lane
    ]
    requests = (parse_request("", "", body).request for body in bodies)
    frames = [
        encode_frame(EngineRequest(index, "tenant", request.state, request.question_ids, request.questions))
        for index, request in enumerate(requests)
    ]
    return [frames[start : start + REQUESTS_PER_ROUND] for start in range(0, len(frames), REQUESTS_PER_ROUND)]


def measure_cost_s(runtime: str, seed: int) -> float:
    connection, worker_connection = socket.socketpair()
    config = WorkerConfig(str(timing_model()), gpu=False, threads=2, runtime=runtime)
    worker = multiprocessing.Process(target=serve_requests, args=(worker_connection, config))
    worker.start()
    worker_connection.close()
    reader, costs = connection.makefile("rb"), []
    try:
        for frames in create_frames(seed):
            started = sum(psutil.Process(worker.pid).cpu_times()[:2])
            for frame in frames:
                connection.sendall(frame)
                message = None
                while message is None or isinstance(message, StepStats):
                    message = from_worker_decoder.decode(
                        reader.read(*FRAME_HEADER.unpack(reader.read(FRAME_HEADER.size)))
                    )
                if not isinstance(message, EngineOutput):
                    raise SystemExit(f"Expected an EngineOutput, got {message}")
            costs.append((sum(psutil.Process(worker.pid).cpu_times()[:2]) - started) / len(frames))
    finally:
        worker.kill()
    return statistics.median(costs[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runtime", nargs="+", choices=["torch", "llama.cpp"], default=["torch", "llama.cpp"])
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    options = parser.parse_args()
    for runtime in options.runtime:
        print(f"scheduling for {runtime}: {1000 * measure_cost_s(runtime, options.seed):.3f} ms a request")


if __name__ == "__main__":
    main()
