"""The GPU path without a GPU: Triton's interpreter and compiler, and the tracing of the compiled blocks."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from decisiond_worker.runners.torch.compilation import GPU_BUCKETS, compile_block
from decisiond_worker.runners.torch.kernels import reference
from decisiond_worker.runners.torch.loading import create_execution_plan
from tests.attention_cases import MAX_RELATIVE_ERRORS, SHAPES, measure_attention_error
from tests.torch_runner import create_batch, load_torch_runner

SM_89_SHARED_MEMORY_BYTES = 99 * 1024


@pytest.fixture(scope="module")
def interpreter():
    """Triton selects its interpreter when it is imported, so that needs a process of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TRITON_INTERPRET", "1")
            assert pool.submit(os.getenv, "TRITON_INTERPRET").result() == "1"
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


@pytest.mark.parametrize("dtype_name", ["float32", "float16"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_attention_matches_its_reference(interpreter, shape, dtype_name):
    assert interpreter(measure_attention_error, shape, dtype_name, "cpu") <= MAX_RELATIVE_ERRORS[dtype_name]


def measure_load_check_error(path):
    plan = replace(create_execution_plan(gpu=True), wrap_block=lambda block: block, probe_lengths=(80,))
    return load_torch_runner(path, plan, precision="fp32").relative_error


def test_the_runner_passes_the_load_check_with_triton_and_buckets(interpreter, d1_file):
    assert interpreter(measure_load_check_error, d1_file) < 1e-5


@pytest.mark.parametrize("capability", [80, 89, 90])
@pytest.mark.parametrize(
    ("element_type", "element_size", "shape"),
    [("fp16", 2, (32, 8, 64)), ("bf16", 2, (32, 8, 64)), ("fp16", 2, (3, 1, 128)), ("fp32", 4, (4, 2, 32))],
    ids=str,
)
def test_attention_compiles_for_real_gpus(capability, element_type, element_size, shape):
    import triton
    from triton.backends.compiler import GPUTarget

    from decisiond_worker.runners.torch.kernels.attention import attention_kernel, get_kernel_constants

    constants = get_kernel_constants(*shape, element_size)
    types = [f"*{element_type}"] * 4 + ["*i32"] * 2 + ["fp32"] + ["constexpr"] * len(constants)
    signature = dict(zip(attention_kernel.arg_names, types, strict=True))
    alignments = {(index,): [["tt.divisibility", 16]] for index, name in enumerate(types) if name.startswith("*")}
    source = triton.compiler.ASTSource(attention_kernel, signature, constants, alignments)
    compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32))
    assert compiled.asm["cubin"] and compiled.metadata.shared <= SM_89_SHARED_MEMORY_BYTES


def test_each_block_is_compiled_once_for_all_buckets_layers_and_cache_sizes(d1_file):
    torch._dynamo.reset()
    counter = CompileCounterWithBackend("aot_eager")
    plan = replace(
        create_execution_plan(gpu=True),
        attention_kernel=reference.compute_attention,
        wrap_block=partial(compile_block, backend=counter),
    )
    for cache_tokens in (8192, 20_000):
        runner = load_torch_runner(d1_file, plan, precision="bf16", cache_tokens=cache_tokens).runner
    for bucket in GPU_BUCKETS[::6] + GPU_BUCKETS[-1:]:
        assert runner.submit_batch(create_batch(bucket)).get_result().num_tokens == bucket
    assert counter.frame_count == 3
