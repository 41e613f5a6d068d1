"""Memory estimates and shares of workers."""

import gguf
import pytest

from decisiond.backends.pool.devices import Seat
from decisiond.backends.pool.gpu_memory import divide_gpu_memory
from decisiond.backends.pool.machine import memory_limit
from decisiond.backends.pool.room import estimate_worker_bytes, may_widen
from decisiond.config.schema import Config, ModelConfig
from decisiond.sources import ModelSize
from decisiond.sources.gguf_header import count_parameters
from tests.models import flan_t5

MIB, GIB = 2**20, 2**30
Q8_SIZE, Q4_SIZE = ModelSize(GIB, parameter_count=GIB), ModelSize(GIB, parameter_count=2 * GIB)
# The estimate for Q8_SIZE on PyTorch.
TORCH_BYTES = 3 * GIB + 600 * MIB


def divide_memory(budget_bytes=None, sizes=(), **models):
    configs = {name: ModelConfig(source="demo", **settings) for name, settings in models.items()}
    return divide_gpu_memory(configs, dict.fromkeys(models, Q8_SIZE) | dict(sizes), budget_bytes)


def get_share_bytes(*arguments, **models):
    return [share.num_bytes for share in divide_memory(*arguments, **models).values()]


def test_the_parameter_count_matches_the_gguf_package(d1_file):
    for path in (d1_file, flan_t5("small")):
        assert count_parameters(path) == sum(tensor.n_elements for tensor in gguf.GGUFReader(path).tensors)


@pytest.mark.parametrize("header_bytes", [4, 24, 32, 2000])
def test_a_malformed_header_has_no_parameters(d1_file, tmp_path, header_bytes):
    for suffix in (b"", b"\xff" * 100):
        (tmp_path / "model.gguf").write_bytes(d1_file.read_bytes()[:header_bytes] + suffix)
        assert count_parameters(tmp_path / "model.gguf") == 0


@pytest.mark.parametrize(
    ("settings", "arguments", "expected"),
    [
        ({}, {}, 2 * GIB + 128 * MIB),
        ({}, {"allows_16_bit_weights": True}, 5 * GIB + 600 * MIB),
        ({}, {"is_on_gpu": True}, 5 * GIB + 600 * MIB),
        ({}, {"is_on_gpu": True, "runtime": "llama.cpp"}, 2 * GIB + 128 * MIB),
        ({"runtime": "llama.cpp"}, {"allows_16_bit_weights": True}, 3 * GIB + 128 * MIB),
        ({"runtime": "torch"}, {}, 5 * GIB + 600 * MIB),
        ({"precision": "fp32"}, {}, 9 * GIB + 600 * MIB),
    ],
)
def test_the_estimate_covers_every_runner_that_the_worker_may_select(settings, arguments, expected):
    arguments = {"is_on_gpu": False, "allows_16_bit_weights": False} | arguments
    assert estimate_worker_bytes(ModelConfig(source="demo", **settings), Q4_SIZE, **arguments) == expected


def test_gpu_fractions_follow_model_size_and_a_small_model_is_not_starved():
    sizes = {"small": ModelSize(MIB, MIB), "large": ModelSize(4 * GIB, 4 * GIB)}
    shares = divide_memory(None, sizes, small={}, medium={}, large={})
    small, medium, large = (share.fraction for share in shares.values())
    assert 0.03 < small < medium < large and small + medium + large == pytest.approx(1)
    assert {share.num_bytes for share in shares.values()} == {None}


def test_a_gpu_budget_is_divided_after_each_memory_setting():
    assert get_share_bytes(None, a={"memory": "4GiB"}, b={}) == [4 * GIB, None]
    assert get_share_bytes(24 * GIB, a={"memory": "4GiB"}, b={}, c={}) == pytest.approx([4 * GIB, 10 * GIB, 10 * GIB])
    assert get_share_bytes(6 * GIB, a={}, b={}) == pytest.approx([3 * GIB] * 2)


def test_on_demand_models_that_evict_each_other_do_not_divide_the_budget():
    models = {"pinned": {}} | {name: {"load": "on_demand"} for name in "abcdef"}
    assert get_share_bytes(12 * GIB, **models) == [TORCH_BYTES] * 7
    assert get_share_bytes(6 * GIB, **models) == pytest.approx([3 * GIB] * 7)


@pytest.mark.parametrize(
    ("model", "settings", "workers", "expected"),
    [
        ({}, {}, 2, True),
        ({}, {}, 3, False),
        ({"widen": True}, {}, 3, True),
        ({"widen": False}, {}, 1, False),
        ({"memory": "2GiB"}, {}, 1, False),
        ({}, {"memory_budget": {"cpu": "8GiB"}}, 1, False),
    ],
)
def test_it_is_the_default_only_where_memory_is_plentiful(model, settings, workers, expected):
    config = Config.model_validate({"models": {"m": {"source": "m.gguf", **model}}, **settings})
    seats = {"m": [Seat(None, (), 1)] * workers + [Seat("GPU-1", (), 1)]}
    assert may_widen(config, seats, {"m": Q8_SIZE}, 16 * GIB) == {"m": expected}


@pytest.mark.parametrize(
    ("membership", "file", "text", "expected"),
    [
        ("0::/pod/box", "pod/memory.max", str(GIB), GIB),
        ("0::/pod/box", "pod/memory.max", "max", 8 * GIB),
        ("4:memory:/box", "memory/memory.limit_in_bytes", str(GIB), GIB),
    ],
)
def test_a_containers_limit_counts_as_the_memory(tmp_path, membership, file, text, expected):
    (tmp_path / "membership").write_text(membership)
    (tmp_path / file).parent.mkdir()
    (tmp_path / file).write_text(text)
    assert memory_limit(tmp_path / "membership", tmp_path, 8 * GIB) == expected
