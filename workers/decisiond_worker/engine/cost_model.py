"""What a forward pass and a token cost on this device, measured when the worker starts."""

import time
from dataclasses import dataclass

import numpy as np

from decisiond_worker.runners.base import Batch, ChunkOutput, ModelRunner, SequenceChunk
from decisiond_worker.tokens import from_ids

_SHORT_PASS_TOKENS = 8
_LONG_CPU_PASS_TOKENS = 64
_MAX_TRIALS = 3
_MAX_TIMING_S = 1.0
# A batch cannot be interrupted, so this is how long a new request or an abort may wait.
_TARGET_BATCH_S = 2.0
_TARGET_SHORT_BATCH_S = 0.2
_MIN_BATCH_TOKENS = 64
_MIN_SHORT_BATCH_TOKENS = 16
# On a busy machine a timing can be far off. A value outside these bounds is more likely noise than the device.
_MIN_OVERHEAD_TOKENS = 2.0
_MAX_CPU_OVERHEAD_TOKENS = 16.0
_MAX_GPU_OVERHEAD_TOKENS = 512.0


@dataclass(frozen=True, slots=True)
class CostModel:
    pass_overhead_tokens: float
    """The fixed cost of a forward pass, as the number of tokens that cost the same."""
    batch_tokens: int
    short_batch_tokens: int
    """The token budget of a batch that another tenant may be waiting behind."""
    num_measured_tokens: int = 0
    """The tokens that the measurement ran."""


def measure_cost_model(runner: ModelRunner, max_batch_tokens: int, on_gpu: bool) -> CostModel:
    """The runner's cache must be unused, and is empty afterwards."""
    max_tokens = min(runner.limits.max_num_batched_tokens, max_batch_tokens)
    long_tokens = max_tokens if on_gpu else min(max_tokens, _LONG_CPU_PASS_TOKENS)
    (short_s, short_total), (long_s, long_total) = (
        _time_pass(runner, length) for length in (_SHORT_PASS_TOKENS, long_tokens)
    )
    token_s = max((long_s - short_s) / (long_tokens - _SHORT_PASS_TOKENS), 1e-9)
    max_overhead = _MAX_GPU_OVERHEAD_TOKENS if on_gpu else _MAX_CPU_OVERHEAD_TOKENS
    overhead_tokens = max(min(short_s / token_s - _SHORT_PASS_TOKENS, max_overhead), _MIN_OVERHEAD_TOKENS)
    batch_tokens = max(_MIN_BATCH_TOKENS, int(_TARGET_BATCH_S * long_tokens / long_s))
    short_batch_tokens = max(_MIN_SHORT_BATCH_TOKENS, int(_TARGET_SHORT_BATCH_S * long_tokens / long_s))
    runner.submit_batch(Batch((), clears_cache=True)).get_result()
    return CostModel(
        overhead_tokens, min(batch_tokens, max_tokens), min(short_batch_tokens, max_tokens), short_total + long_total
    )


def _time_pass(runner: ModelRunner, length: int) -> tuple[float, int]:
    """Return the fastest time of a pass of `length` tokens, and the number of tokens run in all trials."""
    tokens = from_ids(index % 100 for index in range(length))
    chunk = SequenceChunk(0, 0, tokens, [ChunkOutput(length - 1, (0,))], slots=np.arange(length, dtype=np.int32))
    timings: list[float] = []
    num_tokens = 0
    # The first pass also pages the weights in, so one timing is never enough.
    while len(timings) < 2 or (len(timings) < _MAX_TRIALS and sum(timings) < _MAX_TIMING_S):
        started = time.perf_counter()
        num_tokens += runner.submit_batch(Batch([chunk], clears_cache=True)).get_result().num_tokens
        timings.append(time.perf_counter() - started)
    return min(timings), num_tokens
