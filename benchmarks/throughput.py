"""Throughput over a fixed duration: of some clients on `triage` requests, or of a whole workload."""

import random
from collections.abc import Iterator
from dataclasses import dataclass

from benchmarks.load_generator import limit_duration, run_clients
from benchmarks.servers import Server
from tests.workloads import WORKLOADS, Request, triage

CLIENT_COUNTS = (1, 8, 64)
WARMUP_FRACTION = 0.25


@dataclass(frozen=True)
class Throughput:
    questions_per_second: float
    computed_tokens_per_second: float

    def __str__(self) -> str:
        return f"{self.questions_per_second:.1f} questions/s, {self.computed_tokens_per_second:.0f} computed tokens/s"


def generate_triage_requests(seed: object) -> Iterator[Request]:
    """Yield the same five questions about a new ticket each time."""
    rng = random.Random(str(seed))
    questions = triage(rng, 1)[0][0]["questions"]
    while True:
        yield from (request | {"questions": questions} for lane in triage(rng, 1) for request in lane)


def measure_throughput(server: Server, client_count: int, duration_s: float, seed: int) -> Throughput:
    requests = generate_triage_requests(f"{seed}/{client_count}")
    run_clients(server.url, [limit_duration(requests, WARMUP_FRACTION * duration_s) for _ in range(client_count)])
    initial_token_count = server.count_computed_tokens()
    result = run_clients(server.url, [limit_duration(requests, duration_s) for _ in range(client_count)])
    token_count = server.count_computed_tokens() - initial_token_count
    return Throughput(result.questions_per_second, token_count / result.duration_s)


def measure_workload_rate(server: Server, name: str, min_duration_s: float, seed: int) -> float:
    """Return questions a second over as many rounds of the workload `name` as fill `min_duration_s`."""
    results = []
    while not results or sum(result.duration_s for result in results) < min_duration_s:
        lanes = WORKLOADS[name](random.Random(f"{seed}/{name}/{len(results)}"), 1)
        results.append(run_clients(server.url, lanes))
    return sum(result.question_count for result in results) / sum(result.duration_s for result in results)
