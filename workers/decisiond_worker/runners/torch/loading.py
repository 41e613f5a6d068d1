"""Builds a `TorchRunner` for a device, and returns it only if it passes the load check."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from decisiond_worker.errors import ModelError
from decisiond_worker.protocol.messages import Precision, WorkerConfig
from decisiond_worker.runners.base import Batch, ChunkOutput, RunnerLimits, SequenceChunk
from decisiond_worker.runners.model_file import GgufHeader, Tokenizer
from decisiond_worker.runners.torch.compilation import GPU_BUCKETS, MAX_GPU_BATCH_TOKENS, compile_block
from decisiond_worker.runners.torch.kernels import reference
from decisiond_worker.runners.torch.linear import select_weight_format
from decisiond_worker.runners.torch.load_check import (
    PROBE_TEXT,
    NonFiniteOutputError,
    Probe,
    check_runner,
    create_probe,
)
from decisiond_worker.runners.torch.memory import CUDA_CONTEXT_BYTES, GpuMemory, compute_gpu_cache_tokens
from decisiond_worker.runners.torch.models.lfm2 import AttentionKernel, Block, Lfm2Model
from decisiond_worker.runners.torch.models.lfm2_config import MAX_OUTPUT_WINDOW, Lfm2Config, parse_config
from decisiond_worker.runners.torch.models.lfm2_reference import compute_reference_logits
from decisiond_worker.runners.torch.runner import TorchRunner
from decisiond_worker.runners.torch.weights import TensorReader

_MIN_GPU_CAPABILITY = (8, 0)
_MAX_CPU_BATCH_TOKENS = 512
_DEFAULT_CPU_CACHE_TOKENS = 16_384
_MAX_NUM_SEQS = 8192
# Bounds the slot table, and the attention work of one batch.
_MAX_NUM_CONTEXT_TOKENS = 2**20


@dataclass(frozen=True, slots=True)
class ExecutionPlan:
    """How a device runs the model."""

    max_batch_tokens: int
    attention_kernel: AttentionKernel = reference.compute_attention
    tile_tokens: int = _MAX_CPU_BATCH_TOKENS
    wrap_block: Callable[[Block], Block] = lambda block: block
    buckets: Sequence[int] = ()
    probe_lengths: Sequence[int] = ()
    """The sizes of the probe's long batches, which reach larger buckets and several blocks of keys."""


@dataclass(frozen=True, slots=True)
class LoadedRunner:
    runner: TorchRunner
    precision: Precision
    relative_error: float
    gpu_memory_bytes: int | None


def has_supported_gpu() -> bool:
    return torch.cuda.is_available() and torch.cuda.get_device_capability() >= _MIN_GPU_CAPABILITY


def create_execution_plan(gpu: bool) -> ExecutionPlan:
    if not gpu:
        return ExecutionPlan(_MAX_CPU_BATCH_TOKENS)
    # A CPU build of PyTorch has no Triton.
    from decisiond_worker.runners.torch.kernels import attention

    return ExecutionPlan(
        max_batch_tokens=MAX_GPU_BATCH_TOKENS,
        attention_kernel=attention.compute_attention,
        tile_tokens=attention.TILE_TOKENS,
        wrap_block=compile_block,
        buckets=GPU_BUCKETS,
        probe_lengths=(200, 1400),
    )


def load_runner(
    config: WorkerConfig, header: GgufHeader, tokenizer: Tokenizer, context: int, plan: ExecutionPlan | None = None
) -> LoadedRunner:
    """Raise `ModelError` if the load check fails, or the cache does not fit. `plan` defaults to the device's own."""
    if config.gpu and not has_supported_gpu():
        raise ModelError("PyTorch finds no GPU of compute capability 8.0 or later")
    torch.set_num_threads(1 if config.gpu else config.threads)
    torch.set_grad_enabled(False)
    plan = plan or create_execution_plan(config.gpu)
    try:
        return _load_in_precision(config, header, tokenizer, context, plan, config.precision or "fp16")
    except NonFiniteOutputError:
        if config.precision:
            raise
    release_memory()
    return _load_in_precision(config, header, tokenizer, context, plan, "bf16")


def release_memory() -> None:
    """Return the memory of a discarded runner to the device."""
    gc.collect()
    torch.cuda.empty_cache()


def _load_in_precision(
    config: WorkerConfig,
    header: GgufHeader,
    tokenizer: Tokenizer,
    context: int,
    plan: ExecutionPlan,
    precision: Precision,
) -> LoadedRunner:
    model_config = parse_config(header)
    reader = TensorReader(header.tensors, torch.device("cuda" if config.gpu else "cpu"))
    weight_format = select_weight_format(precision, reader.device)
    model = Lfm2Model(model_config, reader, weight_format, plan.attention_kernel, plan.wrap_block)
    # One batch's worth of slots is enough for the probe, and for measuring the memory of the largest batch.
    limits = RunnerLimits(
        num_kv_slots=plan.max_batch_tokens,
        max_num_seqs=_MAX_NUM_SEQS,
        max_num_batched_tokens=plan.max_batch_tokens,
        max_num_outputs=plan.max_batch_tokens // MAX_OUTPUT_WINDOW,
        supports_partial_prefix=True,
        supports_varlen=True,
        supports_same_batch_parents=True,
        max_num_context_tokens=max(context, _MAX_NUM_CONTEXT_TOKENS),
        output_window=model_config.output_window,
        max_batches_in_flight=2 if config.gpu else 1,
    )
    probe = _create_probe(model_config, reader, tokenizer, limits, plan)
    num_reserve_slots = 0
    if config.gpu:
        bytes_per_token = model_config.cache_values_per_token * weight_format.storage_dtype.itemsize
        memory = _measure_gpu_memory(model, limits, plan, bytes_per_token)
        num_slots = compute_gpu_cache_tokens(config, context, bytes_per_token, memory)
    elif not (num_slots := config.cache_tokens or 0):
        num_slots = max(context, _DEFAULT_CPU_CACHE_TOKENS)
        num_reserve_slots = num_slots - _DEFAULT_CPU_CACHE_TOKENS
    limits = replace(limits, num_kv_slots=num_slots, num_reserve_slots=num_reserve_slots)
    runner = TorchRunner(model, limits, plan.tile_tokens, plan.buckets)
    if config.gpu:
        runner.capture_graphs()
    relative_error = check_runner(runner, probe, precision)
    release_memory()
    gpu_memory_bytes = torch.cuda.memory_reserved() + CUDA_CONTEXT_BYTES if config.gpu else None
    return LoadedRunner(runner, precision, relative_error, gpu_memory_bytes)


def _create_probe(
    config: Lfm2Config, reader: TensorReader, tokenizer: Tokenizer, limits: RunnerLimits, plan: ExecutionPlan
) -> Probe:
    return create_probe(
        tokenizer.bos + tokenizer.tokenize(PROBE_TEXT, parse_special=False),
        limits,
        plan.probe_lengths,
        reader.get_shape("token_embd")[0],
        lambda prompts, label_ids: compute_reference_logits(config, reader, prompts, label_ids).cpu().numpy(),
    )


def _measure_gpu_memory(model: Lfm2Model, limits: RunnerLimits, plan: ExecutionPlan, bytes_per_token: int) -> GpuMemory:
    """Run the largest batch, which also compiles the blocks, and return the memory without that batch's cache."""
    runner, length = TorchRunner(model, limits, plan.tile_tokens, plan.buckets), limits.max_num_batched_tokens
    chunk = SequenceChunk(0, 0, "\0" * length, [ChunkOutput(length - 1, (0,))], slots=np.arange(length, dtype=np.int32))
    runner.submit_batch(Batch([chunk])).get_result()
    # The first run's memory includes the compiler's benchmarks, and the allocator's blocks from loading.
    release_memory()
    runner.submit_batch(Batch([chunk])).get_result()
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    cache_bytes = limits.num_kv_slots * bytes_per_token
    used_bytes = torch.cuda.memory_reserved() + CUDA_CONTEXT_BYTES - cache_bytes
    del runner
    model.allocate_caches(0, 0)
    release_memory()
    return GpuMemory(total_bytes, free_bytes + cache_bytes, used_bytes)
