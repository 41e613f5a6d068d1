"""The latency of one question on a new state, over HTTP, for requests that compute 39, 101 and 467 tokens."""

import argparse
import json
import math
import random
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from benchmarks.load_generator import limit_duration, run_clients
from benchmarks.servers import Server, start_gateway
from tests.harness import RUNTIMES
from tests.models.converted import get_model_path
from tests.workloads import Request

TOKEN_COUNTS = (39, 101, 467)
QUESTIONS = {"q": {"type": "noul", "instructions": "Is it late?"}}
# Each is one token after a space, even in the tiny models' vocabulary.
WORDS = ("the", "of", "and", "to", "in", "is", "for", "that", "with", "on")
WARMUP_REQUEST_COUNT = 5


@dataclass(frozen=True)
class Latency:
    median_ms: float
    p99_ms: float
    request_count: int
    mean_computed_tokens: float
    mean_prompt_tokens: float

    def __str__(self) -> str:
        return (
            f"median {self.median_ms:.2f} ms, p99 {self.p99_ms:.2f} ms of {self.request_count} requests; "
            f"{self.mean_computed_tokens:.1f} of {self.mean_prompt_tokens:.0f} tokens computed"
        )


def generate_requests(word_count: int) -> Iterator[Request]:
    """Each state starts with a random number, so that the prefix cache has little more than the template's start."""
    while True:
        words = [str(random.randrange(10**8, 10**9)), *random.choices(WORDS, k=word_count)]
        yield {"state": " ".join(words), "questions": QUESTIONS}


def measure_latency(server: Server, word_count: int, duration_s: float) -> Latency:
    requests = generate_requests(word_count)
    run_clients(server.url, [islice(requests, WARMUP_REQUEST_COUNT)])
    initial_token_count = server.count_computed_tokens()
    responses = run_clients(server.url, [limit_duration(requests, duration_s)]).responses
    latencies_ms = sorted(1000 * response.latency_s for response in responses)
    return Latency(
        median_ms=statistics.median(latencies_ms),
        p99_ms=latencies_ms[math.ceil(0.99 * len(latencies_ms)) - 1],
        request_count=len(responses),
        mean_computed_tokens=(server.count_computed_tokens() - initial_token_count) / len(responses),
        mean_prompt_tokens=statistics.mean(
            json.loads(response.body)["usage"]["input_tokens"] for response in responses
        ),
    )


def calibrate_word_counts(server: Server) -> list[int]:
    """Return the number of words at which `server` computes each of TOKEN_COUNTS."""
    fixed_token_count = round(measure_latency(server, 0, 0).mean_computed_tokens)
    return [max(0, token_count - fixed_token_count) for token_count in TOKEN_COUNTS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a timing model, or a family's tiny model")
    parser.add_argument("--runtime", choices=["auto", *RUNTIMES], default="auto")
    parser.add_argument("--duration", type=float, default=3, metavar="SECONDS", help="for each size")
    options = parser.parse_args()
    model = {"source": get_model_path(options.model), "projector": "none", "runtime": options.runtime}
    with start_gateway({"m": model}) as server:
        print(server.describe_runtime())
        for token_count, word_count in zip(TOKEN_COUNTS, calibrate_word_counts(server), strict=True):
            print(f"{token_count} tokens: {measure_latency(server, word_count, options.duration)}")


if __name__ == "__main__":
    main()
