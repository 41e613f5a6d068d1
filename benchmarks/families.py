"""Times each family beside llama-server, on short and long states with 1 and 16 questions. Every state is new.

The tiny models measure only overhead. Name the full-size ones to time the kernels too.
"""

import argparse
import base64
import os
import random
import statistics
import time

from benchmarks.load_generator import run_clients
from tests.harness import Gateway
from tests.llama_server import llama_server
from tests.models import (
    DECISION_FAMILIES,
    TIMING_MODELS,
    llama_server_options,
    timing_model,
    tiny_model,
    tiny_projector,
)
from tests.pictures import picture
from tests.workloads import Request, prose, questions

OCR = "openbmb-minicpm-ocr-jev"
SENTENCES = {"short": 3, "long": 30}
QUESTION_COUNTS = (1, 16)


def new_request(name: str, rng: random.Random, sentences: int, asked: dict) -> Request:
    if name != OCR:
        return {"state": prose(rng, sentences), "questions": asked}
    images = [f"data:image/png;base64,{base64.b64encode(picture(rng.random())).decode()}" for _ in range(2)]
    return {"state": prose(rng, sentences), "questions": {"q": {"type": "noul"}}, "images": images}


def median_seconds(urls: list[str], name: str, case: tuple[int, int], options: argparse.Namespace) -> list[float]:
    """The servers take turns to go first, until each has had three requests and the time is spent."""
    rng = random.Random(f"{options.seed}/{name}/{case}")
    sentences, asked = case[0], questions(rng, case[1])
    timings, deadline = [], time.monotonic() + options.seconds
    while len(timings) < 3 or time.monotonic() < deadline:
        request = new_request(name, rng, sentences, asked)
        timings.append([0.0] * len(urls))
        for index in sorted(range(len(urls)), reverse=len(timings) % 2 == 0):
            timings[-1][index] = run_clients(urls[index], [[request]]).duration_s
            # A server's threads spin for a moment after a pass, which would slow the other.
            time.sleep(0.02)
    return [statistics.median(of_server) for of_server in zip(*timings, strict=True)]


def time_model(name: str, options: argparse.Namespace) -> None:
    file = timing_model(name) if name in TIMING_MODELS else tiny_model(name)
    projector = tiny_projector(name) if name == OCR else None
    arguments = ["-t", str(len(os.sched_getaffinity(0))), *llama_server_options(name)]
    with (
        Gateway({"m": {"source": file, "projector": projector or "none"}}) as ours,
        llama_server(file, *arguments, *(["--mmproj", str(projector)] if projector else [])) as theirs,
    ):
        cells = []
        for sentences in SENTENCES.values():
            for count in QUESTION_COUNTS:
                if name == OCR and count > 1:
                    cells.append("")
                    continue
                our_s, their_s = median_seconds([ours.url, theirs.url], name, (sentences, count), options)
                cells.append(f"{their_s / our_s:.2f} ({1000 * our_s:.0f} ms)")
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"families, or of: {', '.join(TIMING_MODELS)}. Default: all but 3b")
    parser.add_argument("--seconds", type=float, default=1.5, help="for each case")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    options = parser.parse_args()
    print(f"seed {options.seed}; llama-server's median time over ours (our median time)")
    print(f"| model | {' | '.join(f'{length}, {count}' for length in SENTENCES for count in QUESTION_COUNTS)} |")
    for name in options.models or [*TIMING_MODELS.keys() - {"lfm2-d1-3b"}, *DECISION_FAMILIES]:
        time_model(name, options)


if __name__ == "__main__":
    main()
