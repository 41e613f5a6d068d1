"""Starts decisiond and llama-server for benchmarks, behind one interface."""

import os
import re
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.harness import GPUS, Gateway
from tests.llama_server import llama_server

# A cold start compiles kernels, which can take longer than the harness waits.
START_TIMEOUT_S = 400

_GPU_OPTIONS = "-ngl all -fa on -b 4096 -ub 2048"
# No one choice is the fastest for all traffic. More slots batch more questions, attention over a unified KV cache slows
# down as it fills, and the prompt cache in RAM copies every idle slot's state.
LLAMA_SERVER_PRESETS = {
    "default": "-c 32768",
    "cpu": "-c 32768 -np 24 -kvu --cache-ram 4096",
    "unified": f"{_GPU_OPTIONS} -c 65536 -np 32 -kvu",
    "per-slot": f"{_GPU_OPTIONS} -c 131072 -np 64 -no-kvu",
    "prompt-cache": f"{_GPU_OPTIONS} -c 32768 -np 24 -kvu --cache-ram 4096",
}
TUNED_PRESET = "unified" if GPUS else "cpu"


@dataclass(frozen=True)
class Server:
    url: str
    pid: int
    start_duration_s: float
    gateway: Gateway | None = None

    def get_pids(self) -> list[int]:
        return [self.pid, *(self.gateway.worker_pids() if self.gateway else ())]

    def get_worker_statuses(self) -> list[dict]:
        models = self.gateway.get("/v1/status").json["models"] if self.gateway else ()
        return [worker for model in models for worker in model["workers"]]

    def describe_runtime(self) -> str:
        return "; ".join(
            f"{worker['runtime']} on {worker['device'][:12]}, precision {worker['precision']} "
            f"({worker['runtime_reason']})"
            for worker in self.get_worker_statuses()
        )

    def count_computed_tokens(self) -> float:
        """Return the number of prompt tokens computed so far, without cache hits and padding."""
        if self.gateway:
            return self.gateway.metric("computed_tokens_total")
        with urllib.request.urlopen(f"{self.url}/metrics") as response:
            return float(re.search(rb"^llamacpp:prompt_tokens_total (\S+)", response.read(), re.MULTILINE)[1])


@contextmanager
def start_gateway(models: dict[str, dict], environment: dict[str, str] | None = None) -> Iterator[Server]:
    start_time = time.monotonic()
    gateway = Gateway(models, environment=environment)
    while gateway.process.poll() is None and time.monotonic() < start_time + START_TIMEOUT_S:
        if gateway.events("ready"):
            break
        time.sleep(0.05)
    with gateway:
        yield Server(gateway.url, gateway.process.pid, time.monotonic() - start_time, gateway)


@contextmanager
def start_llama_server(model_path: Path, preset: str, *options: str) -> Iterator[Server]:
    """`options` override those of `preset`."""
    start_time = time.monotonic()
    common_options = ["--metrics", "-t", str(os.process_cpu_count())]
    with llama_server(model_path, *common_options, *LLAMA_SERVER_PRESETS[preset].split(), *options) as server:
        yield Server(server.url, server.pid, time.monotonic() - start_time)


def get_peak_megabytes(*pids: int) -> float:
    statuses = (Path(f"/proc/{pid}/status").read_text() for pid in pids)
    return sum(int(re.search(r"VmHWM:\s+(\d+)", status)[1]) for status in statuses) * 1024 / 1e6
