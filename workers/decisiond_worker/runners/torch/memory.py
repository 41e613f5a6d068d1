"""Sizes the KV cache from measured GPU memory. No I/O."""

from dataclasses import dataclass

from decisiond_worker.errors import ModelError
from decisiond_worker.protocol.messages import WorkerConfig

# The CUDA context, loaded kernels and graph executables, which PyTorch's allocator does not count.
CUDA_CONTEXT_BYTES = 2**30
_MAX_DEFAULT_GPU_CACHE_TOKENS = 131_072
# Left free for llama.cpp's media encoder, and for the next process's context.
_FREE_MEMORY_HEADROOM = 0.1
_GIB = 2**30


@dataclass(frozen=True, slots=True)
class GpuMemory:
    total_bytes: int
    free_bytes: int
    used_bytes: int
    """By this process, at the peak of its largest batch."""


def compute_gpu_cache_tokens(config: WorkerConfig, context: int, bytes_per_token: int, memory: GpuMemory) -> int:
    """Return `cache_tokens` if it is set, or else what fits in the worker's share of the GPU: at least `context`."""
    min_tokens = config.cache_tokens or context
    available_bytes = memory.free_bytes
    if config.gpu_memory_limit_bytes:
        available_bytes = min(available_bytes, config.gpu_memory_limit_bytes - memory.used_bytes)
    if min_tokens * bytes_per_token > available_bytes:
        raise ModelError(
            f"the PyTorch runner needs {min_tokens * bytes_per_token / _GIB:.1f} GiB of GPU memory for a KV cache of "
            f"{min_tokens} tokens, and {max(available_bytes, 0) / _GIB:.1f} GiB is available after the weights; "
            "reduce `context` and `cache_tokens`"
        )
    if config.cache_tokens:
        return config.cache_tokens
    share_bytes = config.gpu_memory_share_bytes or config.gpu_memory_fraction * memory.total_bytes
    # A reload starts a worker's replacement beside it, so there must be room for a second one with the smallest cache.
    replacement_bytes = memory.used_bytes + context * bytes_per_token
    cache_bytes = min(share_bytes - memory.used_bytes, memory.free_bytes - replacement_bytes, available_bytes)
    cache_tokens = int((1 - _FREE_MEMORY_HEADROOM) * cache_bytes / bytes_per_token)
    return max(context, min(cache_tokens, _MAX_DEFAULT_GPU_CACHE_TOKENS))
