"""Times every endpoint and command on a small and a large input. The models are tiny, so what shows is our own cost."""

import csv
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from tests.harness import Gateway
from tests.models import timing_model, tiny_model
from tests.workloads import prose, questions

SECONDS_EACH = 1.5
rng = random.Random()


def median_ms(action: Callable[[], object]) -> float:
    timings, deadline = [], time.monotonic() + SECONDS_EACH
    while len(timings) < 3 or time.monotonic() < deadline:
        started = time.perf_counter()
        action()
        timings.append(time.perf_counter() - started)
    return 1000 * statistics.median(timings)


def bodies(is_large: bool) -> dict[str, Callable[[], dict]]:
    sentences, count, states = (100, 64, 200) if is_large else (3, 1, 2)
    asked = {f"q{n}": {"type": "noul", "instructions": f"Is item {n} late?"} for n in range(count)}
    predicates = [{"type": "predicate", "instructions": each["instructions"]} for each in asked.values()]
    schema = {
        f"f{n}": {"type": "integer", "minimum": 0, "maximum": 20, "description": ""} for n in range(min(count, 31))
    }
    schema["why"] = {"type": "string", "max_tokens": 128 if is_large else 4, "description": ""}
    return {
        "/v1/systemone": lambda: {"state": prose(rng, sentences), "questions": asked},
        "/v1/decisions": lambda: {"model": "d1", "input": prose(rng, sentences), "questions": predicates},
        "/v1/systemone/batch": lambda: {
            "states": [prose(rng, 3) for _ in range(states)],
            "questions": {"q": asked["q0"]},
        },
        "/v1/decision": lambda: {"model": "chat", "contexts": [prose(rng, sentences)], "schema": schema},
    }


def post_cell(gateway: Gateway, path: str, make: Callable[[], dict]) -> str:
    def post() -> None:
        if (reply := gateway.post(make(), path=path)).status != 200:
            raise SystemExit(reply.body)

    before, started = gateway.metric("worker_model_seconds_total"), time.perf_counter()
    milliseconds = median_ms(post)
    elapsed = time.perf_counter() - started
    return f"{milliseconds:.1f} ({(gateway.metric('worker_model_seconds_total') - before) / elapsed:.0%} in llama.cpp)"


def command(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "decisiond", *map(str, arguments)], check=True, capture_output=True)


def batch(folder: Path, url: str, rows: int) -> None:
    run = Path(tempfile.mkdtemp(dir=folder))
    with (run / "in.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["text"], *([prose(rng, 1)] for _ in range(rows))])
    (run / "q.json").write_text(json.dumps(questions(rng, 1)))
    command("batch", run / "in.csv", "--questions", run / "q.json", "--output", run / "out.csv", "--url", url)


def start_and_stop(models: dict) -> None:
    with Gateway(models):
        pass


def row(name: str, small: Callable[[], object], large: Callable[[], object]) -> None:
    print(f"| {name} | {median_ms(small):.1f} | {median_ms(large):.1f} |", flush=True)


def main() -> None:
    local = {
        name: {"source": tiny_model(family), "projector": "none"}
        for name, family in (("d1", "lfm2-d1"), ("chat", "smolvlm"))
    }
    idle = {f"m{number}": {"source": tiny_model("lfm2-d1"), "load": "on_demand"} for number in range(200)}
    print("| milliseconds | small | large |")
    with Gateway(local, default="d1") as few, tempfile.TemporaryDirectory() as folder:
        for (path, small), large in zip(bodies(False).items(), bodies(True).values(), strict=True):
            print(f"| POST {path} | {post_cell(few, path, small)} | {post_cell(few, path, large)} |", flush=True)
        ask = ("ask", "Is it late?", "--url", few.url, "--state")
        row("ask", lambda: command(*ask, prose(rng, 3)), lambda: command(*ask, prose(rng, 100)))
        row("batch", lambda: batch(Path(folder), few.url, 2), lambda: batch(Path(folder), few.url, 500))
        with Gateway(idle) as many:
            for path in ("/v1/models", "/v1/status", "/metrics", "/readyz", "/openapi.json", "/"):
                row(f"GET {path}", lambda path=path: few.get(path), lambda path=path: many.get(path))
            row("models", lambda: command("models", "--url", few.url), lambda: command("models", "--url", many.url))
            row("check", lambda: command("check", few.config_file), lambda: command("check", many.config_file))
            files = (few.config_file, many.config_file)
            row("pull, all cached", *(lambda file=file: command("pull", "--config", file) for file in files))
    row("serve, until ready", lambda: start_and_stop({"m": local["d1"]}), lambda: start_and_stop({"m": timing_model()}))


if __name__ == "__main__":
    main()
