"""The PyTorch runner in this process: its load check, its weight types, and the files that it leaves to llama.cpp."""

import random
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch

from decisiond_worker.engine.cost_model import CostModel
from decisiond_worker.engine.packed_scheduler import PackedScheduler
from decisiond_worker.engine.sequence import SequenceState
from decisiond_worker.errors import ModelError
from decisiond_worker.prompt import OutputSpec, Prompt
from decisiond_worker.protocol.messages import RequestPriority
from decisiond_worker.runners.llama.gguf_header import read_header
from decisiond_worker.runners.torch.compilation import GPU_BUCKETS
from decisiond_worker.runners.torch.kernels import reference
from decisiond_worker.runners.torch.loading import ExecutionPlan
from decisiond_worker.runners.torch.models import lfm2
from decisiond_worker.runners.torch.models.lfm2_config import parse_config
from decisiond_worker.runners.torch.models.lfm2_reference import compute_reference_logits
from decisiond_worker.runners.torch.weights import TensorReader
from decisiond_worker.tokens import to_ids
from tests.mock_runner import generate_related_prompts
from tests.models import altered_model, tiny_model
from tests.torch_runner import load_torch_runner

CPU = torch.device("cpu")
LABEL_IDS = (5, 300, 301)
# As on a GPU: padded to buckets, in small tiles.
BUCKETED_PLAN = ExecutionPlan(512, tile_tokens=16, buckets=[size for size in GPU_BUCKETS if size <= 512])


def compute_scores(runner, prompts, batch_tokens=512):
    """Run `prompts` on an empty prefix cache."""
    scheduler = PackedScheduler(runner.limits, CostModel(0, batch_tokens, batch_tokens))
    sequences = [SequenceState(0, "", Prompt(tokens, (OutputSpec(len(tokens) - 1, LABEL_IDS),))) for tokens in prompts]
    scheduler.add_sequences(sequences, RequestPriority())
    while scheduler.has_queued_sequences:
        scheduled = scheduler.schedule_batch()
        scheduler.process_output(scheduled, runner.submit_batch(scheduled.batch).get_result())
    return np.array([sequence.scores[0] for sequence in sequences])


def attend_without_the_last_key(queries, key_cache, value_cache, tiles, slot_table):
    shifted_tiles = tiles - torch.tensor([0, 0, 0, 1]) * (tiles[:, 3:] > tiles[:, 1:2])
    return reference.compute_attention(queries, key_cache, value_cache, shifted_tiles, slot_table)


def attend_to_contiguous_slots(queries, key_cache, value_cache, tiles, slot_table):
    """Right for a prompt in consecutive slots, and wrong after a fork."""
    table = slot_table.clone()
    for _, query_count, offset, key_count in tiles.tolist():
        if query_count:
            table[offset:][:key_count] = (table[offset] + torch.arange(key_count)) % len(key_cache)
    return reference.compute_attention(queries, key_cache.nan_to_num(), value_cache.nan_to_num(), tiles, table)


def attend_with_the_wrong_scale(queries, *arguments):
    return reference.compute_attention(1.1 * queries, *arguments)


def attend_wrongly_in_large_buckets(queries, *arguments):
    return reference.compute_attention(queries if len(queries) < 100 else queries.roll(1, 1), *arguments)


@pytest.mark.parametrize(
    "kernel",
    [
        attend_without_the_last_key,
        attend_to_contiguous_slots,
        attend_with_the_wrong_scale,
        attend_wrongly_in_large_buckets,
    ],
)
def test_the_load_check_rejects_a_wrong_kernel(d1_file, kernel):
    plan = replace(BUCKETED_PLAN, probe_lengths=(200,))
    assert load_torch_runner(d1_file, plan).relative_error < 0.005
    with pytest.raises(ModelError, match="failed its load check"):
        load_torch_runner(d1_file, replace(plan, attention_kernel=kernel))


def test_the_load_check_rejects_a_wrong_block(d1_file):
    def reverse_taps(block):
        def run_block(weights, *arguments):
            is_convolution = isinstance(weights, lfm2.ConvolutionWeights)
            return block(weights._replace(taps=weights.taps.flip(0)) if is_convolution else weights, *arguments)

        return run_block

    with pytest.raises(ModelError, match="failed its load check"):
        load_torch_runner(d1_file, replace(BUCKETED_PLAN, wrap_block=reverse_taps))


def test_a_model_that_overflows_fp16_runs_in_bf16_unless_fp16_is_requested(d1_file, tmp_path):
    scales = {"blk.1.attn_v.weight": 2.0**17, "blk.1.attn_output.weight": 2.0**-17}
    path = altered_model(d1_file, tmp_path / "large.gguf", tensors=lambda name, values: values * scales.get(name, 1))
    assert load_torch_runner(path).precision == "bf16"
    with pytest.raises(ModelError, match="not finite numbers in fp16"):
        load_torch_runner(path, precision="fp16")


def test_an_overflow_fails_its_own_prompt_and_leaves_the_shared_prefix_intact(d1_file, tmp_path):
    overflowing_token = "\7"

    def alter_tensor(name, values):
        """Channel 0 is nonzero only for `overflowing_token`, whose attention value then exceeds FP16's range."""
        if name == "token_embd.weight":
            values[:, 0] = 4 * (np.arange(len(values)) == ord(overflowing_token))
        elif name.endswith(("out_proj.weight", "ffn_down.weight", "attn_output.weight")):
            values[0] = 0
        elif name == "blk.1.attn_v.weight":
            values[0, 0] = 6e4
        return values

    runner = load_torch_runner(altered_model(d1_file, tmp_path / "overflow.gguf", tensors=alter_tensor)).runner
    state = "\2\3" * 10
    failed, *after_overflow = compute_scores(
        runner, [state + overflowing_token + "\2" * 9, state + "\4" * 9, state[:9]]
    )
    assert np.isnan(failed).all()
    assert np.array(after_overflow) == pytest.approx(compute_scores(runner, [state + "\4" * 9, state[:9]]), abs=0.01)


def test_fp8_is_rejected_on_a_cpu(d1_file):
    with pytest.raises(ModelError, match="fp8` needs a GPU"):
        load_torch_runner(d1_file, precision="fp8")


@pytest.mark.parametrize("plan", [None, BUCKETED_PLAN], ids=["unpadded", "bucketed"])
@pytest.mark.parametrize("seed", range(4))
def test_scheduled_prompts_match_the_reference_through_forks_chunks_and_eviction(d1_file, plan, seed):
    rng = random.Random(seed)
    runner = load_torch_runner(d1_file, plan, precision="fp32", cache_tokens=400).runner
    prompts = generate_related_prompts(rng, 30, 300)
    actual = compute_scores(runner, prompts, batch_tokens=rng.choice([16, 100, 400]))
    header = read_header(d1_file)
    reader = TensorReader(header.tensors, CPU)
    expected = compute_reference_logits(parse_config(header), reader, list(map(to_ids, prompts)), LABEL_IDS)
    assert actual == pytest.approx(expected.numpy(), abs=1e-4)


def write_tensor_file(path, stored_rows, ggml_type):
    writer = gguf.GGUFWriter(path, "test")
    writer.add_tensor("matrix.weight", stored_rows, raw_dtype=ggml_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return TensorReader(read_header(path).tensors, CPU)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "ggml_type",
    [gguf.GGMLQuantizationType.F32, gguf.GGMLQuantizationType.F16, *gguf.quants._type_traits],
    ids=lambda ggml_type: ggml_type.name,
)
def test_every_type_that_gguf_can_dequantize_is_read(tmp_path, ggml_type):
    shape = (6, 512)
    stored_rows = np.random.default_rng(0).integers(0, 256, gguf.quant_shape_to_byte_shape(shape, ggml_type), np.uint8)
    expected = gguf.dequantize(stored_rows, ggml_type)
    reader = write_tensor_file(tmp_path / "tensor.gguf", stored_rows, ggml_type)
    np.testing.assert_array_equal(reader.read_tensor("matrix"), expected)
    np.testing.assert_array_equal(reader.read_rows("matrix", [4, 1]), expected[[4, 1]])
    lookup_rows = reader.load_row_lookup("matrix", torch.float32)
    np.testing.assert_array_equal(lookup_rows(torch.tensor([5, 0, 5])), expected[[5, 0, 5]])


def test_a_truncated_file_is_named(tmp_path):
    path = tmp_path / "tensor.gguf"
    reader = write_tensor_file(path, np.zeros((6, 2048), np.uint8), gguf.GGMLQuantizationType.F32)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ModelError, match=r"tensor\.gguf: the file is truncated"):
        reader.read_tensor("matrix")


@pytest.mark.parametrize(
    "metadata",
    [
        {"lfm2.attention.sliding_window": 64},
        {"lfm2.rope.scaling.type": "yarn"},
        {"lfm2.rope.dimension_count": 16},
        {"lfm2.attention.causal": False},
    ],
    ids=str,
)
def test_a_setting_that_would_change_the_result_is_named_and_not_ignored(d1_file, tmp_path, metadata):
    header = read_header(altered_model(d1_file, tmp_path / "altered.gguf", metadata=metadata))
    with pytest.raises(ModelError, match=f"does not implement the file's setting {next(iter(metadata))}"):
        parse_config(header)


def test_an_unknown_tensor_or_family_is_named_and_not_ignored(d1_file):
    header = read_header(d1_file)
    tensors = {**header.tensors, "blk.1.attn_q.bias": header.tensors["blk.1.attn_norm.weight"]}
    with pytest.raises(ModelError, match=r"blk\.1\.attn_q\.bias"):
        parse_config(replace(header, tensors=tensors))
    with pytest.raises(ModelError, match="only the lfm2-d1 family"):
        parse_config(read_header(tiny_model("lfm2-d1-omni")))
