"""Which runner `runtime: auto` selects, and how much GPU memory the PyTorch runner's cache takes."""

from pathlib import Path
from unittest.mock import Mock

import pytest

from decisiond_worker.errors import ModelError
from decisiond_worker.protocol.messages import WorkerConfig
from decisiond_worker.runners.model_file import GgufHeader, TensorInfo
from decisiond_worker.runners.torch import loading as torch_loading
from decisiond_worker.runners.torch.kernels import reference
from decisiond_worker.runners.torch.memory import GpuMemory, compute_gpu_cache_tokens
from decisiond_worker.server import loading
from decisiond_worker.server.runtime_selection import CpuFeatures, find_reason_to_skip_torch

GIB = 2**30
AVX2 = CpuFeatures(has_avx2=True, has_matrix_extensions=False)


@pytest.mark.parametrize(
    ("settings", "num_parameters", "bits", "cpu", "expected"),
    [
        ({"gpu": True}, 10**6, 4, CpuFeatures(False, False), None),
        ({}, 10**9, 8.5, AVX2, None),
        ({}, 10**6, 32, AVX2, "this small"),
        ({}, 10**9, 4.5, AVX2, "fewer than 8 bits"),
        ({}, 10**9, 8.5, CpuFeatures(True, True), "without AVX-512 BF16"),
        ({}, 10**9, 8.5, CpuFeatures(False, False), "with AVX2"),
        ({"allows_16_bit_weights": False}, 10**9, 8.5, AVX2, "`widen`"),
    ],
)
def test_auto_takes_pytorch_only_where_it_is_known_to_be_faster(settings, num_parameters, bits, cpu, expected):
    config = WorkerConfig("model.gguf", threads=1, **{"gpu": False, "allows_16_bit_weights": True} | settings)
    tensor = TensorInfo(Path("model.gguf"), 0, (num_parameters,), 0, int(num_parameters * bits / 8))
    reason = find_reason_to_skip_torch(config, GgufHeader({}, {"matrix": tensor}), cpu)
    assert expected in reason if expected else reason is None


def test_after_a_failed_load_check_auto_serves_from_llama_cpp_and_torch_does_not_serve(d1_file, monkeypatch):
    def attend_wrongly(queries, *arguments):
        return reference.compute_attention(-queries, *arguments)

    monkeypatch.setattr(loading, "find_reason_to_skip_torch", lambda *_: None)
    config = {"path": str(d1_file), "gpu": False, "threads": 1}
    assert loading.load_model(WorkerConfig(**config)).message.runtime.name == "torch"
    plan = torch_loading.ExecutionPlan(512, attend_wrongly)
    monkeypatch.setattr(torch_loading, "create_execution_plan", lambda gpu: plan)
    runtime = loading.load_model(WorkerConfig(**config)).message.runtime
    assert runtime.name == "llama.cpp" and "failed its load check" in runtime.reason
    with pytest.raises(ModelError, match=r"`runtime` is torch, but .* failed its load check"):
        loading.load_model(WorkerConfig(**config, runtime="torch"))


@pytest.mark.parametrize("error", [ImportError("no triton"), PermissionError("read-only"), ValueError("no compiler")])
def test_auto_serves_from_llama_cpp_whatever_stops_pytorch(d1_file, monkeypatch, error):
    monkeypatch.setattr(loading, "find_reason_to_skip_torch", lambda *_: None)
    monkeypatch.setattr(torch_loading, "create_execution_plan", Mock(side_effect=error))
    runtime = loading.load_model(WorkerConfig(str(d1_file), gpu=False, threads=1)).message.runtime
    assert runtime.name == "llama.cpp" and f"{type(error).__name__}: {error}" in runtime.reason


def compute_cache_tokens(free_gib, **settings):
    """A token takes 128 KiB, so that a GiB holds 8,192."""
    memory = GpuMemory(total_bytes=80 * GIB, free_bytes=free_gib * GIB, used_bytes=10 * GIB)
    return compute_gpu_cache_tokens(WorkerConfig("model.gguf", True, 1, **settings), 8192, 2**17, memory)


@pytest.mark.parametrize(
    ("free_gib", "settings", "expected"),
    [
        (70, {}, 131_072),
        (21, {}, 9 * 8192),
        (10, {}, 8192),
        (70, {"gpu_memory_fraction": 0.25}, 9 * 8192),
        (70, {"gpu_memory_fraction": 0.01}, 8192),
        (70, {"gpu_memory_share_bytes": 20 * GIB}, 9 * 8192),
        (70, {"gpu_memory_share_bytes": 10 * GIB, "gpu_memory_limit_bytes": 16 * GIB}, 8192),
        (70, {"cache_tokens": 500_000}, 500_000),
    ],
)
def test_the_cache_fits_the_workers_share_and_leaves_room_for_a_replacement(free_gib, settings, expected):
    assert compute_cache_tokens(free_gib, **settings) == expected


@pytest.mark.parametrize(
    ("free_gib", "settings"), [(0.5, {}), (70, {"gpu_memory_limit_bytes": 10 * GIB}), (10, {"cache_tokens": 100_000})]
)
def test_a_cache_that_does_not_fit_is_an_error_with_both_sizes(free_gib, settings):
    with pytest.raises(ModelError, match=r"needs [\d.]+ GiB .* [\d.]+ GiB is available"):
        compute_cache_tokens(free_gib, **settings)
