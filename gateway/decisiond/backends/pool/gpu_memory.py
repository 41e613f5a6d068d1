"""Divides one GPU's memory between the workers that are configured on it. No I/O."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from decisiond.backends.pool.room import estimate_worker_bytes
from decisiond.config.schema import ModelConfig
from decisiond.sources import ModelSize


@dataclass(frozen=True)
class GpuMemoryShare:
    """The memory that a PyTorch worker sizes its KV cache for. `num_bytes`, if set, replaces `fraction`."""

    fraction: float = 1.0
    num_bytes: int | None = None


def divide_gpu_memory(
    models: Mapping[str, ModelConfig], sizes: Mapping[str, ModelSize], budget_bytes: int | None
) -> dict[str, GpuMemoryShare]:
    """Return each model's share, in proportion to its estimate. Each of `models` has one worker on the GPU."""
    # The estimate has a constant term, so a small file beside a large one still gets enough for a CUDA context.
    estimates = {
        name: model.memory or estimate_worker_bytes(model, sizes[name], is_on_gpu=True, allows_16_bit_weights=False)
        for name, model in models.items()
    }
    scale = None if budget_bytes is None else _compute_budget_scale(models, estimates, budget_bytes)
    total_bytes = sum(estimates.values())
    return {
        name: GpuMemoryShare(
            estimates[name] / total_bytes,
            model.memory or (None if scale is None else max(1, int(estimates[name] * scale))),
        )
        for name, model in models.items()
    }


def _compute_budget_scale(models: Mapping[str, ModelConfig], estimates: Mapping[str, int], budget_bytes: int) -> float:
    """Return the factor that turns the estimates of the models with no `memory` into shares."""

    def compute_scale_to_fit(names: Sequence[str]) -> float:
        fixed_bytes = sum(estimates[name] for name in names if models[name].memory)
        scalable_bytes = sum(estimates[name] for name in names) - fixed_bytes
        return (budget_bytes - fixed_bytes) / scalable_bytes if scalable_bytes else 1.0

    if (scale := compute_scale_to_fit(list(models))) >= 1:
        return scale
    # On-demand models evict each other, so each has to fit only beside the models that are always loaded.
    pinned = [name for name, model in models.items() if model.load == "at_start"]
    return min(1.0, *(compute_scale_to_fit(list({*pinned, name})) for name in models))
