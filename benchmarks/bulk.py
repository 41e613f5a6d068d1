"""`decisiond batch` on a tiny model: its speed beside concurrent clients, its memory, and a kill and a resume."""

import argparse
import asyncio
import csv
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
import psutil
import uvloop

from tests.harness import Gateway
from tests.models import tiny_model

CLIENTS = 16
MOST_CLIENT_ROWS = 20_000
MEMORY_SAMPLES = 10
QUESTIONS = {"late": {"type": "noul", "instructions": "Late?"}}


def text(number: int) -> str:
    return f"parcel {number:07}"


class Job:
    """Rows that the gateway has not seen, so that no answer comes from its cache."""

    def __init__(self, folder: Path, url: str, numbers: range) -> None:
        source, questions = folder / f"{numbers.start}.csv", folder / "questions.json"
        source.write_text("text\n" + "".join(f"{text(number)}\n" for number in numbers))
        questions.write_text(json.dumps(QUESTIONS))
        self.numbers, self.output = numbers, source.with_suffix(".out.csv")
        self._arguments = [source, "--column", "text", "--questions", questions, "--output", self.output, "--url", url]

    def start(self) -> subprocess.Popen:
        command = [sys.executable, "-m", "decisiond", "batch", *self._arguments]
        return subprocess.Popen(command, stdout=subprocess.DEVNULL)

    def rows_done(self) -> int:
        record = self.output.with_name(f"{self.output.name}.resume")
        return json.loads(record.read_text())["tally"]["answered"] if record.exists() else 0

    def check(self) -> None:
        with self.output.open(newline="") as file:
            rows = [(row["text"], bool(row["decision.late"])) for row in csv.DictReader(file)]
        if rows != [(text(number), True) for number in self.numbers]:
            sys.exit(f"{self.output.name} does not have every row once, answered and in order")


async def clients_rate(url: str, numbers: range) -> float:
    waiting = iter(numbers)

    async def client() -> None:
        for number in waiting:
            body = {"state": text(number), "questions": QUESTIONS}
            async with session.post(f"{url}/v1/systemone", json=body, raise_for_status=True) as response:
                await response.read()

    async with aiohttp.ClientSession() as session:
        started = time.perf_counter()
        await asyncio.gather(*(client() for _ in range(CLIENTS)))
        return len(numbers) / (time.perf_counter() - started)


def batch_rate(job: Job, gateway: Gateway) -> float:
    """From the command's start to its exit. Prints the memory on the way."""
    started, sampled = time.perf_counter(), 0
    with job.start() as command:
        processes = [psutil.Process(pid) for pid in (command.pid, gateway.process.pid, *gateway.worker_pids())]
        print("    rows  command MiB  gateway MiB  worker MiB")
        while command.poll() is None:
            if (sample := (done := job.rows_done()) * MEMORY_SAMPLES // len(job.numbers)) > sampled:
                sampled, sizes = sample, [process.memory_info().rss / 2**20 for process in processes]
                if all(sizes):
                    print(f"{done:8}", *(f"{size:12.1f}" for size in sizes), flush=True)
            time.sleep(0.1)
    rate = len(job.numbers) / (time.perf_counter() - started)
    job.check()
    return rate


def kill_and_resume(job: Job) -> None:
    for share in (0.2, 0.5):
        with job.start() as command:
            while command.poll() is None and job.rows_done() < share * len(job.numbers):
                time.sleep(0.01)
            command.kill()
        print(f"killed after {job.rows_done()} of {len(job.numbers)} rows")
    job.start().wait()
    job.check()
    print("resumed: every row once and in order")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--family", default="lfm2-d1", help="whose tiny model")
    options = parser.parse_args()
    rows, model = options.rows, {"source": tiny_model(options.family), "threads": 1}
    with Gateway({"tiny": model}) as gateway, tempfile.TemporaryDirectory() as folder:
        batch = batch_rate(Job(Path(folder), gateway.url, range(rows)), gateway)
        clients = uvloop.run(clients_rate(gateway.url, range(rows, rows + min(rows, MOST_CLIENT_ROWS))))
        print(f"decisiond batch: {batch:.0f} rows/s; {CLIENTS} clients: {clients:.0f} rows/s ({batch / clients:.2f}x)")
        kill_and_resume(Job(Path(folder), gateway.url, range(2 * rows, 3 * rows)))


if __name__ == "__main__":
    main()
