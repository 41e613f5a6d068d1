"""The `memory` step: what a server holds, and whether two models can serve from one GPU."""

from benchmarks.load_generator import limit_duration, run_clients
from benchmarks.offline.installation import query_gpus
from benchmarks.servers import Server, get_peak_megabytes
from benchmarks.throughput import generate_triage_requests

CLIENTS_PER_MODEL = 8


def describe_memory(server: Server) -> str:
    """The driver's figure is for the whole GPU, so `server` must be the only one that is running."""
    parts = [f"peak resident {get_peak_megabytes(*server.get_pids()):.0f} MB"]
    parts += (f"GPU {used_memory} by the driver" for used_memory in query_gpus("memory.used")[:1])
    parts += (
        f"{worker['gpu_memory_bytes'] / 2**20:.0f} MiB by /v1/status"
        for worker in server.get_worker_statuses()
        if worker["gpu_memory_bytes"]
    )
    return ", ".join(parts)


def measure_concurrent_models(server: Server, model_names: list[str], duration_s: float, seed: int) -> str:
    requests = generate_triage_requests(f"{seed}/models")

    def create_lane(model_name: str):
        return limit_duration((request | {"model": model_name} for request in requests), duration_s)

    result = run_clients(server.url, [create_lane(name) for name in model_names * CLIENTS_PER_MODEL])
    counts = [sum(response.request["model"] == name for response in result.responses) for name in model_names]
    return f"{result.questions_per_second:.1f} questions/s in all, from {' + '.join(map(str, counts))} requests"
