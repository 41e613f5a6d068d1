"""Checks that each worker runs on its assigned GPU, as the driver reports it, or else on cores of its own."""

import argparse
import os
import subprocess

from benchmarks.servers import start_gateway
from tests.harness import GPUS, RUNTIMES
from tests.models import tiny_model


def query_process_gpus(pid: int) -> set[str]:
    command = ["nvidia-smi", "--query-compute-apps=pid,gpu_uuid", "--format=csv,noheader"]
    rows = (line.partition(", ") for line in subprocess.check_output(command, text=True).splitlines())
    return {uuid for process_id, _, uuid in rows if process_id == str(pid)}


def check_pinning(runtime: str) -> bool:
    gpus = GPUS.split(",") if GPUS else []
    model = {"source": tiny_model("lfm2-d1"), "runtime": runtime, "devices": [*range(len(gpus))] or ["cpu", "cpu"]}
    with start_gateway({"m": model}) as server:
        events = sorted(server.gateway.events("worker_started"), key=lambda event: event["worker"])
        devices = [(query_process_gpus if gpus else os.sched_getaffinity)(event["pid"]) for event in events]
    is_pinned = devices == [{gpu} for gpu in gpus] if gpus else devices[0].isdisjoint(devices[1])
    print(f"{runtime}: the workers are on {devices}: {'ok' if is_pinned else 'FAILED'}", flush=True)
    return is_pinned


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runtime", nargs="+", choices=["auto", *RUNTIMES], default=["auto"])
    results = [check_pinning(runtime) for runtime in parser.parse_args().runtime]
    if not all(results):
        raise SystemExit("Expected a separate device for each worker. In a container, nvidia-smi may show other PIDs.")


if __name__ == "__main__":
    main()
