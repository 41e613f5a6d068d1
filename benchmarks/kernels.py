"""Checks the Triton kernels against their references. Given a model, also times its forward pass on PyTorch.

It runs in the worker's interpreter. Without a GPU the kernels run in Triton's interpreter.
"""

import argparse
import os
import statistics
import time

import torch

from decisiond_worker.protocol.messages import WorkerConfig
from decisiond_worker.runners.base import Batch, ModelRunner
from decisiond_worker.server.loading import load_model
from tests.attention_cases import MAX_RELATIVE_ERRORS, SHAPES, measure_attention_error
from tests.torch_runner import create_batch

HAS_GPU = torch.cuda.is_available()
BATCH_SIZES = (39, 101, 467, 1024, 4096)
TIMING_S = 0.5


def check_kernels() -> bool:
    # The interpreter has no BF16 matrix product.
    dtypes = [dtype for dtype in MAX_RELATIVE_ERRORS if HAS_GPU or dtype != "bfloat16"]
    has_passed = True
    for dtype in dtypes:
        error = max(measure_attention_error(shape, dtype, "cuda" if HAS_GPU else "cpu") for shape in SHAPES)
        print(f"attention, {dtype}: relative error {error:.1e} (limit {MAX_RELATIVE_ERRORS[dtype]:.0e})")
        has_passed &= error <= MAX_RELATIVE_ERRORS[dtype]
    return has_passed


def time_batch(runner: ModelRunner, batch: Batch) -> tuple[float, float]:
    """Return the median seconds to submit the batch, and to get its result."""
    submit_timings, total_timings = [], []
    while len(total_timings) < 3 or sum(total_timings) < TIMING_S:
        started = time.perf_counter()
        pending_output = runner.submit_batch(batch)
        submit_timings.append(time.perf_counter() - started)
        pending_output.get_result()
        total_timings.append(time.perf_counter() - started)
    return statistics.median(submit_timings), statistics.median(total_timings)


def print_profile(runner: ModelRunner, batch: Batch) -> None:
    activity = torch.profiler.ProfilerActivity.CUDA if HAS_GPU else torch.profiler.ProfilerActivity.CPU
    with torch.profiler.profile(activities=[activity]) as profile:
        runner.submit_batch(batch).get_result()
    field = "self_device_time_total" if HAS_GPU else "self_cpu_time_total"
    events = sorted(profile.key_averages(), key=lambda event: -getattr(event, field))
    print(f"  {sum(getattr(event, field) for event in events):9.0f} us in all")
    for event in events[:14]:
        print(f"  {getattr(event, field):9.0f} us {event.count:4} x {event.key[:70]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="the path of an lfm2-d1 file")
    parser.add_argument("--precision", choices=["fp32", "fp16", "bf16", "fp8"])
    parser.add_argument("--profile", nargs="+", type=int, default=[], metavar="TOKENS")
    options = parser.parse_args()
    if not HAS_GPU:
        os.environ["TRITON_INTERPRET"] = "1"
    if options.model:
        started, threads = time.perf_counter(), len(os.sched_getaffinity(0))
        model = load_model(WorkerConfig(options.model, HAS_GPU, threads, runtime="torch", precision=options.precision))
        message = model.message
        print(
            f"loaded in {time.perf_counter() - started:.1f} s: {message.runtime}, {message.cache_tokens} cache tokens"
        )
        for num_tokens in (size for size in BATCH_SIZES if size <= model.runner.limits.max_num_batched_tokens):
            submit_s, total_s = time_batch(model.runner, create_batch(num_tokens))
            print(
                f"{num_tokens:5} tokens: {1000 * total_s:8.2f} ms, {num_tokens / total_s:7.0f} tokens/s; "
                f"submitted in {1000 * submit_s:.2f} ms"
            )
        for num_tokens in options.profile:
            print(f"profile of {num_tokens} tokens")
            print_profile(model.runner, create_batch(num_tokens))
    if not check_kernels():
        raise SystemExit("A kernel differs from its reference")


if __name__ == "__main__":
    main()
