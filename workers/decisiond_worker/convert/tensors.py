"""A Flan-T5 checkpoint's weights, checked against its architecture and quantized."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from decisiond_worker.convert.architecture import Architecture
from decisiond_worker.convert.errors import CheckpointError

F32 = gguf.GGMLQuantizationType.F32
Q8_0 = gguf.GGMLQuantizationType.Q8_0
SUPPORTED_DTYPES = ("F32", "F16")


class TensorSpec(NamedTuple):
    checkpoint_name: str
    gguf_name: str
    shape: tuple[int, ...]
    gguf_type: gguf.GGMLQuantizationType


def add_tensors(writer: gguf.GGUFWriter, path: Path, architecture: Architecture) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    try:
        for tensor in _iter_tensor_specs(architecture):
            values = gguf.quantize(_read_tensor(path, tensor), tensor.gguf_type)
            writer.add_tensor(f"{tensor.gguf_name}.weight", values, raw_dtype=tensor.gguf_type)
    except (SafetensorError, gguf.QuantError) as error:
        raise CheckpointError(f"{path.name} cannot be used: {error}") from error


def _read_tensor(path: Path, tensor: TensorSpec) -> NDArray[np.float32]:
    name = f"{tensor.checkpoint_name}.weight"
    # Opened for each tensor, so that the mapped pages of the whole checkpoint are never resident at once.
    with safe_open(path, framework="numpy") as checkpoint:
        header = checkpoint.get_slice(name)
        dtype, shape = header.get_dtype(), tuple(header.get_shape())
        if dtype not in SUPPORTED_DTYPES:
            raise CheckpointError(f"{path.name} stores {name} as {dtype}, not {' or '.join(SUPPORTED_DTYPES)}")
        if shape != tensor.shape:
            raise CheckpointError(f"{path.name} has {name} of shape {shape}, but config.json implies {tensor.shape}")
        return np.asarray(checkpoint.get_tensor(name), dtype=np.float32)


def _iter_tensor_specs(architecture: Architecture) -> Iterator[TensorSpec]:
    embedding_shape = (architecture.vocab_size, architecture.d_model)
    yield TensorSpec("shared", "token_embd", embedding_shape, Q8_0)
    yield TensorSpec("lm_head", "output", embedding_shape, Q8_0)
    yield from _iter_stack_specs(architecture, "encoder", "enc", architecture.num_layers, cross_attention=False)
    yield from _iter_stack_specs(architecture, "decoder", "dec", architecture.num_decoder_layers, cross_attention=True)


def _iter_stack_specs(
    architecture: Architecture, source: str, target: str, num_blocks: int, *, cross_attention: bool
) -> Iterator[TensorSpec]:
    # Only the first block has position biases; the others reuse them.
    bias_shape = (architecture.relative_attention_num_buckets, architecture.num_heads)
    yield TensorSpec(
        f"{source}.block.0.layer.0.SelfAttention.relative_attention_bias", f"{target}.blk.0.attn_rel_b", bias_shape, F32
    )
    for block_index in range(num_blocks):
        layers, block = f"{source}.block.{block_index}.layer", f"{target}.blk.{block_index}"
        yield from _iter_attention_specs(architecture, f"{layers}.0", "SelfAttention", f"{block}.attn")
        if cross_attention:
            yield from _iter_attention_specs(architecture, f"{layers}.1", "EncDecAttention", f"{block}.cross_attn")
        yield from _iter_feed_forward_specs(architecture, f"{layers}.{2 if cross_attention else 1}", f"{block}.ffn")
    yield TensorSpec(f"{source}.final_layer_norm", f"{target}.output_norm", (architecture.d_model,), F32)


def _iter_attention_specs(architecture: Architecture, layer: str, module: str, target: str) -> Iterator[TensorSpec]:
    width, inner_width = architecture.d_model, architecture.num_heads * architecture.d_kv
    yield TensorSpec(f"{layer}.layer_norm", f"{target}_norm", (width,), F32)
    for projection in "qkv":
        yield TensorSpec(f"{layer}.{module}.{projection}", f"{target}_{projection}", (inner_width, width), Q8_0)
    yield TensorSpec(f"{layer}.{module}.o", f"{target}_o", (width, inner_width), Q8_0)


def _iter_feed_forward_specs(architecture: Architecture, layer: str, target: str) -> Iterator[TensorSpec]:
    width, inner_width = architecture.d_model, architecture.d_ff
    yield TensorSpec(f"{layer}.layer_norm", f"{target}_norm", (width,), F32)
    yield TensorSpec(f"{layer}.DenseReluDense.wi_0", f"{target}_gate", (inner_width, width), Q8_0)
    yield TensorSpec(f"{layer}.DenseReluDense.wi_1", f"{target}_up", (inner_width, width), Q8_0)
    yield TensorSpec(f"{layer}.DenseReluDense.wo", f"{target}_down", (width, inner_width), Q8_0)
