"""Converts a SmolLM2 checkpoint to GGUF. Struct fields have the names that the checkpoint's JSON files use."""

from pathlib import Path
from typing import Literal

import gguf
import msgspec
import numpy as np
import safetensors
from numpy.typing import NDArray

from decisiond_worker.convert.errors import CheckpointError
from decisiond_worker.convert.files import read_config, require_files, write_gguf

_MODEL_NAME = "SmolLM2"
# The steps of llama.cpp's "smollm" pre-tokenizer. Any other Llama model would silently be tokenized wrongly.
_PRE_TOKENIZER_STEPS = ["Digits", "ByteLevel"]


class _Architecture(msgspec.Struct, frozen=True):
    max_position_embeddings: int
    num_hidden_layers: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    rms_norm_eps: float
    rope_theta: float
    bos_token_id: int
    eos_token_id: int
    pad_token_id: int
    # Nothing is written for these two, so other values would give wrong answers silently.
    hidden_act: Literal["silu"]
    rope_scaling: None = None


class _AddedToken(msgspec.Struct, frozen=True):
    content: str
    special: bool


class _PreTokenizerStep(msgspec.Struct, frozen=True):
    type: str


class _PreTokenizer(msgspec.Struct, frozen=True):
    pretokenizers: list[_PreTokenizerStep]


class _BpeModel(msgspec.Struct, frozen=True):
    vocab: dict[str, int]
    merges: list[str]


class _Tokenizer(msgspec.Struct, frozen=True):
    added_tokens: list[_AddedToken]
    pre_tokenizer: _PreTokenizer
    model: _BpeModel


class _TokenizerConfig(msgspec.Struct, frozen=True):
    unk_token: str
    chat_template: str


def convert_checkpoint(checkpoint: Path, output: Path, name: str) -> None:
    require_files(checkpoint, ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"))
    architecture = read_config(checkpoint / "config.json", _Architecture, _MODEL_NAME)
    writer = gguf.GGUFWriter(None, "llama")
    writer.add_name(name)
    _add_architecture(writer, architecture)
    _add_vocabulary(writer, checkpoint, architecture)
    try:
        _add_tensors(writer, checkpoint / "model.safetensors", architecture)
    except (safetensors.SafetensorError, gguf.QuantError) as error:
        raise CheckpointError(f"model.safetensors cannot be used: {error}") from error
    write_gguf(writer, output)


def _add_architecture(writer: gguf.GGUFWriter, architecture: _Architecture) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_context_length(architecture.max_position_embeddings)
    writer.add_block_count(architecture.num_hidden_layers)
    writer.add_embedding_length(architecture.hidden_size)
    writer.add_feed_forward_length(architecture.intermediate_size)
    writer.add_head_count(architecture.num_attention_heads)
    writer.add_head_count_kv(architecture.num_key_value_heads)
    writer.add_layer_norm_rms_eps(architecture.rms_norm_eps)
    writer.add_rope_freq_base(architecture.rope_theta)


def _add_vocabulary(writer: gguf.GGUFWriter, checkpoint: Path, architecture: _Architecture) -> None:
    tokenizer = read_config(checkpoint / "tokenizer.json", _Tokenizer, _MODEL_NAME)
    if [step.type for step in tokenizer.pre_tokenizer.pretokenizers] != _PRE_TOKENIZER_STEPS:
        raise CheckpointError(f"tokenizer.json does not describe a {_MODEL_NAME} model: its pre_tokenizer differs")
    tokenizer_config = read_config(checkpoint / "tokenizer_config.json", _TokenizerConfig, _MODEL_NAME)
    token_ids = tokenizer.model.vocab
    tokens = sorted(token_ids, key=token_ids.__getitem__)
    special_tokens = {token.content for token in tokenizer.added_tokens if token.special}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token in special_tokens else gguf.TokenType.NORMAL for token in tokens]
    )
    writer.add_token_merges(tokenizer.model.merges)
    writer.add_bos_token_id(architecture.bos_token_id)
    writer.add_eos_token_id(architecture.eos_token_id)
    writer.add_pad_token_id(architecture.pad_token_id)
    writer.add_unk_token_id(token_ids[tokenizer_config.unk_token])
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer_config.chat_template)


def _add_tensors(writer: gguf.GGUFWriter, path: Path, architecture: _Architecture) -> None:
    """There is no output matrix to add: without one, llama.cpp ties it to the embeddings, as this model does."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, architecture.num_hidden_layers)
    head_size = architecture.hidden_size // architecture.num_attention_heads
    # As raw bytes, because numpy has no bfloat16.
    tensors = dict(safetensors.deserialize(path.read_bytes()))  # type: ignore[no-untyped-call]
    for name, tensor in sorted(tensors.items()):
        gguf_name = names.get_name(name, try_suffixes=[".weight"])
        if gguf_name is None:
            raise CheckpointError(f"{path.name} has {name}, which config.json does not imply")
        raw_bytes = np.frombuffer(tensor["data"], np.uint8)
        values = gguf.dequantize(raw_bytes, gguf.GGMLQuantizationType[tensor["dtype"]]).reshape(tensor["shape"])
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            values = _interleave_rotary_rows(values, head_size)
        tensor_type = gguf.GGMLQuantizationType.Q8_0 if values.ndim == 2 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(gguf_name, gguf.quantize(values, tensor_type), raw_dtype=tensor_type)


def _interleave_rotary_rows(projection: NDArray[np.float32], head_size: int) -> NDArray[np.float32]:
    """The checkpoint rotates a head's row i with row i + head_size / 2, whereas llama.cpp rotates neighbours."""
    head_permutation = np.arange(head_size).reshape(2, -1).T.ravel()
    head_starts = np.arange(0, len(projection), head_size)
    return projection[np.add.outer(head_starts, head_permutation).ravel()]
