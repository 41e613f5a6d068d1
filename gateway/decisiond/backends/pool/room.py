"""What a worker is expected to take in memory, and whether there is room to trade some for speed. No I/O."""

from collections.abc import Mapping, Sequence

from decisiond.backends.pool.devices import Seat
from decisiond.config.schema import Config, ModelConfig
from decisiond.sources import ModelSize
from decisiond_worker.protocol.messages import Runtime

# Python, llama.cpp and the batch buffers.
WORKER_BASE_BYTES = 128 * 2**20
# The same with PyTorch imported. On a GPU, it stands for the CUDA context and the activations.
TORCH_WORKER_BASE_BYTES = 600 * 2**20
_MOST_CACHE_BYTES_ASSUMED = 4 * 2**30
# The rest is for a reload, which holds a model twice, and for whatever else the machine runs.
_SHARE_OF_MEMORY = 0.5


def estimate_worker_bytes(
    model: ModelConfig, size: ModelSize, *, is_on_gpu: bool, allows_16_bit_weights: bool, runtime: Runtime | None = None
) -> int:
    """Estimate a worker's memory on its device. Until `runtime` is known, assume the larger of the possible runners."""
    llama_bytes = WORKER_BASE_BYTES + size.file_bytes * (2 if allows_16_bit_weights else 1)
    torch_bytes = TORCH_WORKER_BASE_BYTES + size.parameter_count * (4 if model.precision == "fp32" else 2)
    match runtime or model.requested_runtime:
        case "torch":
            runner_bytes = torch_bytes
        case "auto" if is_on_gpu or allows_16_bit_weights:
            runner_bytes = max(llama_bytes, torch_bytes)
        case _:
            runner_bytes = llama_bytes
    return runner_bytes + min(size.file_bytes, _MOST_CACHE_BYTES_ASSUMED)


def may_widen(
    config: Config, seats: Mapping[str, Sequence[Seat]], sizes: Mapping[str, ModelSize], memory_bytes: int
) -> dict[str, bool]:
    """By model. Unless it is asked for, only when all CPU workers fit easily and the operator counts no memory."""
    models = config.local_models
    all_widened = sum(
        estimate_worker_bytes(models[name], sizes[name], is_on_gpu=False, allows_16_bit_weights=True)
        for name, places in seats.items()
        for seat in places
        if not seat.gpu_uuid
    )
    has_room = "cpu" not in config.memory_budget and all_widened <= _SHARE_OF_MEMORY * memory_bytes
    return {
        name: has_room and not model.memory if model.widen is None else model.widen for name, model in models.items()
    }
