"""Reads a Flan-T5 checkpoint's `config.json`, and writes the equivalent GGUF metadata."""

from pathlib import Path
from typing import Literal

import gguf
import msgspec

from decisiond_worker.convert.errors import CheckpointError
from decisiond_worker.convert.files import read_config

# T5's positions are relative, so nothing in the weights sets a limit. This is the length it was trained on.
CONTEXT_LENGTH = 512


class Architecture(msgspec.Struct, frozen=True):
    """The fields keep the names that they have in `config.json`."""

    model_type: Literal["t5"]
    # llama.cpp has no setting for the activation or the distance, so other values would give wrong answers silently.
    feed_forward_proj: Literal["gated-gelu"]
    vocab_size: int
    d_model: int
    d_ff: int
    d_kv: int
    num_heads: int
    num_layers: int
    num_decoder_layers: int
    relative_attention_num_buckets: int
    layer_norm_epsilon: float
    decoder_start_token_id: int
    relative_attention_max_distance: Literal[128] = 128
    tie_word_embeddings: bool = True


def read_architecture(path: Path) -> Architecture:
    architecture = read_config(path, Architecture, "Flan-T5")
    # A T5 with tied embeddings also scales its last layer's output, and llama.cpp does not.
    if architecture.tie_word_embeddings:
        raise CheckpointError(f"{path.name} does not describe a Flan-T5 model: tie_word_embeddings is not false")
    return architecture


def add_architecture(writer: gguf.GGUFWriter, architecture: Architecture) -> None:
    writer.add_context_length(CONTEXT_LENGTH)
    writer.add_block_count(architecture.num_layers)
    writer.add_decoder_block_count(architecture.num_decoder_layers)
    writer.add_decoder_start_token_id(architecture.decoder_start_token_id)
    writer.add_embedding_length(architecture.d_model)
    writer.add_feed_forward_length(architecture.d_ff)
    writer.add_layer_norm_rms_eps(architecture.layer_norm_epsilon)
    writer.add_head_count(architecture.num_heads)
    writer.add_key_length(architecture.d_kv)
    writer.add_value_length(architecture.d_kv)
    writer.add_relative_attn_buckets_count(architecture.relative_attention_num_buckets)
