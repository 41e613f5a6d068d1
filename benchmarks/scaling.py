"""What ten times as much of each thing costs outside the model: processor time, and memory above an idle gateway's.

Time is that of the gateway and its workers, less the workers' time inside llama.cpp. The model is the tiny `lfm2-d1`.
"""

import asyncio
import random
from collections.abc import Callable
from dataclasses import dataclass

import aiohttp
import psutil

from benchmarks.servers import get_peak_megabytes
from tests.harness import Gateway
from tests.models import tiny_model
from tests.stand_in import ENVIRONMENT, StandIn
from tests.workloads import Request, prose, questions


@dataclass
class Load:
    """Each lane is one client's requests."""

    lanes: list[list[Request]]
    tenants: int = 1
    hosted_models: int = 0


def tickets(count: int, sentences: int = 1, asked: dict | None = None) -> list[Request]:
    rng = random.Random()
    asked = asked or questions(rng, 1)
    return [{"model": "m", "state": prose(rng, sentences), "questions": asked} for _ in range(count)]


def distinct(count: int) -> dict:
    return {f"q{number}": {"type": "noul", "instructions": f"Is item {number} late?"} for number in range(count)}


def options(count: int) -> dict:
    return {"q": {"type": "choice", "criteria": {f"team {number}": None for number in range(count)}}}


LOADS: dict[str, tuple[int, Callable[[int], Load]]] = {
    "sentences in the state": (30, lambda size: Load([tickets(12, size)])),
    "questions": (100, lambda size: Load([tickets(6, asked=distinct(size))])),
    "options": (25, lambda size: Load([tickets(30, asked=options(size))])),
    "clients": (20, lambda size: Load([tickets(10) for _ in range(size)])),
    "queued requests": (300, lambda size: Load([tickets(1) for _ in range(size)])),
    "tenants": (50, lambda size: Load([tickets(4) for _ in range(size)], tenants=size)),
    "models": (50, lambda size: Load([tickets(4) for _ in range(size)], hosted_models=size)),
}


async def send(url: str, load: Load) -> None:
    async def run_lane(number: int, lane: list[Request]) -> None:
        headers = {"Authorization": f"Bearer key{number % load.tenants}"}
        for body in lane:
            model = {"model": f"hosted{number}"} if load.hosted_models else {}
            async with session.post(f"{url}/v1/systemone", json=body | model, headers=headers) as response:
                if response.status != 200:
                    raise SystemExit(await response.text())

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await asyncio.gather(*(run_lane(number, lane) for number, lane in enumerate(load.lanes)))


def cost(load: Load, provider: StandIn) -> tuple[float, float]:
    """Seconds, and peak megabytes."""
    models = {"m": {"source": tiny_model("lfm2-d1"), "projector": "none", "threads": 1}}
    models |= {f"hosted{number}": provider.config() for number in range(load.hosted_models)}
    keys = {f"KEY_{number}": f"key{number}" for number in range(load.tenants)}
    tenants = {variable: {"api_key_env": variable} for variable in keys}
    with Gateway(models, tenants=tenants, environment=keys | ENVIRONMENT) as gateway:
        gateway.default_headers = {"Authorization": "Bearer key0"}
        pids = [gateway.process.pid, *gateway.worker_pids()]

        def processor_s() -> float:
            return sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids)

        model_s = gateway.metric("worker_model_seconds_total")
        before = processor_s()
        asyncio.run(send(gateway.url, load))
        spent = processor_s() - before
        return spent - (gateway.metric("worker_model_seconds_total") - model_s), get_peak_megabytes(*pids)


def main() -> None:
    with StandIn("liquid") as provider:
        _, idle = cost(Load([tickets(1)]), provider)
        print(f"an idle gateway and its worker: {idle:.0f} MB\n| ten times the | from | seconds | ratio | added MB |")
        for name, (size, make) in LOADS.items():
            (small_s, small_mb), (large_s, large_mb) = (cost(make(each), provider) for each in (size, 10 * size))
            times, memory = f"{small_s:.2f}, {large_s:.2f}", f"{small_mb - idle:.0f}, {large_mb - idle:.0f}"
            print(f"| {name} | {size} | {times} | {large_s / small_s:.1f} | {memory} |", flush=True)


if __name__ == "__main__":
    main()
