"""The Qwen3.5 architecture, which mixes gated delta nets with gated attention, and its vision encoder."""

from functools import partial
from typing import Literal

import numpy as np

from . import encoders
from .checkpoint import Checkpoint
from .tokenizer_files import Tokenizer, qwen35_tokenizer, single_token_codes
from .upstream import Upstream
from .weights import Weights

WIDTH, FEED_FORWARD_WIDTH = 64, 128
HEADS, KEY_VALUE_HEADS, HEAD_SIZE = 2, 1, 64
DELTA_KEY_HEADS, DELTA_VALUE_HEADS, DELTA_HEAD_SIZE, CONVOLUTION_LENGTH = 1, 2, 64, 4
LOGIT_GAIN = 1.4
# Two periods: if the only full attention were in the last layer, a wrong attention mask would go unseen.
LAYER_TYPES = (["linear_attention"] * 3 + ["full_attention"]) * 2
VISION_POSITIONS = 2304


def qwen35(
    upstream: Upstream,
    weights: Weights,
    converter: str,
    *,
    output: Literal["tied", "own", "labels only"],
    vision_converter: str | None = None,
    predicts_ahead: bool = False,
) -> Checkpoint:
    """`predicts_ahead` adds the block for multi-token prediction, which a decision never runs."""
    tokenizer = qwen35_tokenizer(upstream)
    weights.matrix("token_embd.weight", (len(tokenizer.tokens), WIDTH), 1.0)
    for number, layer_type in enumerate(LAYER_TYPES + ["prediction"] * predicts_ahead):
        block = f"blk.{number}"
        weights.norm(f"{block}.attn_norm", WIDTH)
        if layer_type == "linear_attention":
            _add_delta_net(upstream, weights, number, converter)
        else:
            _add_attention(weights, block)
        weights.norm(f"{block}.post_attention_norm", WIDTH)
        weights.gated_feed_forward(block, WIDTH, FEED_FORWARD_WIDTH, 1.5)
        if layer_type == "prediction":
            weights.linear(f"{block}.nextn.eh_proj", 2 * WIDTH, WIDTH)
            for name in ("enorm", "hnorm", "shared_head_norm"):
                weights.norm(f"{block}.nextn.{name}", WIDTH)

    weights.norm("output_norm", WIDTH, LOGIT_GAIN / WIDTH**0.5 if output == "tied" else 1.0)
    if output != "tied":
        weights.linear("output", WIDTH, len(tokenizer.tokens), LOGIT_GAIN)
    if output == "labels only":
        weights.tensors["output.weight"][~np.isin(tokenizer.tokens, single_token_codes(tokenizer.tokens))] = 0.0
    build_projector = partial(_vision_encoder, vision_converter, tokenizer) if vision_converter else None
    return Checkpoint(converter, _config(tokenizer), tokenizer, weights, tokenizer.files(), build_projector)


def _config(tokenizer: Tokenizer) -> dict:
    return {
        "vocab_size": len(tokenizer.tokens),
        "hidden_size": WIDTH,
        "intermediate_size": FEED_FORWARD_WIDTH,
        "num_hidden_layers": len(LAYER_TYPES),
        "layer_types": LAYER_TYPES,
        "full_attention_interval": 4,
        "max_position_embeddings": 262_144,
        "rms_norm_eps": 1e-6,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KEY_VALUE_HEADS,
        "head_dim": HEAD_SIZE,
        "linear_conv_kernel_dim": CONVOLUTION_LENGTH,
        "linear_key_head_dim": DELTA_HEAD_SIZE,
        "linear_value_head_dim": DELTA_HEAD_SIZE,
        "linear_num_key_heads": DELTA_KEY_HEADS,
        "linear_num_value_heads": DELTA_VALUE_HEADS,
        "mtp_num_hidden_layers": 1,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_section": [3, 3, 2],
        },
    }


def _add_delta_net(upstream: Upstream, weights: Weights, number: int, converter: str) -> None:
    block, value_width = f"blk.{number}", DELTA_VALUE_HEADS * DELTA_HEAD_SIZE
    mixed_width = 2 * DELTA_KEY_HEADS * DELTA_HEAD_SIZE + value_width
    known_tensors = upstream.gguf.MODEL_TENSORS[upstream.converter(converter).model_arch]
    if upstream.gguf.MODEL_TENSOR.ATTN_QKV_GATE in known_tensors:
        weights.linear(upstream.tensor_name("ATTN_QKV_GATE", number), WIDTH, mixed_width + value_width)
        weights.linear(upstream.tensor_name("SSM_BETA_ALPHA_CAT", number), WIDTH, 2 * DELTA_VALUE_HEADS)
    else:
        weights.linear(f"{block}.attn_qkv", WIDTH, mixed_width)
        weights.linear(f"{block}.attn_gate", WIDTH, value_width)
        weights.linear(f"{block}.ssm_beta", WIDTH, DELTA_VALUE_HEADS)
        weights.linear(f"{block}.ssm_alpha", WIDTH, DELTA_VALUE_HEADS)
    weights.normal(f"{block}.ssm_conv1d.weight", (mixed_width, CONVOLUTION_LENGTH), 0.25)
    weights.normal(f"{block}.ssm_dt.bias", (DELTA_VALUE_HEADS,), 0.2, -4.0)
    # A slow decay, so that the start of the prompt is remembered.
    weights.tensors[f"{block}.ssm_a"] = -np.geomspace(0.01, 0.05, DELTA_VALUE_HEADS).astype(np.float32)
    weights.norm(f"{block}.ssm_norm", DELTA_HEAD_SIZE)
    weights.linear(f"{block}.ssm_out", value_width, WIDTH, 3.0)


def _add_attention(weights: Weights, block: str) -> None:
    weights.linear(f"{block}.attn_q", WIDTH, 2 * HEADS * HEAD_SIZE)  # The gate is stored with the query.
    weights.linear(f"{block}.attn_k", WIDTH, KEY_VALUE_HEADS * HEAD_SIZE)
    weights.linear(f"{block}.attn_v", WIDTH, KEY_VALUE_HEADS * HEAD_SIZE)
    weights.norm(f"{block}.attn_q_norm", HEAD_SIZE, 1.4)
    weights.norm(f"{block}.attn_k_norm", HEAD_SIZE, 1.4)
    weights.linear(f"{block}.attn_output", HEADS * HEAD_SIZE, WIDTH, 4.0)


def _vision_encoder(converter: str, tokenizer: Tokenizer, weights: Weights) -> Checkpoint:
    width, inner_width = encoders.WIDTH, encoders.FEED_FORWARD_WIDTH
    encoders.add_patch_kernel(weights, "v.patch_embd.weight", gain=1.0)
    encoders.add_patch_kernel(weights, "v.patch_embd.weight.1", gain=1.0)
    weights.normal("v.patch_embd.bias", (width,), weights.bias_deviation)
    weights.normal("v.position_embd.weight", (VISION_POSITIONS, width), 0.5)
    for number in range(encoders.LAYERS):
        block = f"v.blk.{number}"
        weights.norm(f"{block}.ln1", width, bias=True)
        weights.linear(f"{block}.attn_qkv", width, 3 * width, bias=True)
        weights.linear(f"{block}.attn_out", width, width, 0.5, bias=True)
        weights.norm(f"{block}.ln2", width, bias=True)
        weights.linear(f"{block}.ffn_up", width, inner_width, bias=True)
        weights.linear(f"{block}.ffn_down", inner_width, width, 0.5, bias=True)
    weights.norm("v.post_ln", width, bias=True)
    weights.linear("mm.0", 4 * width, 4 * width, bias=True)
    weights.linear("mm.2", 4 * width, WIDTH, 1.5, bias=True)
    config = {
        "text_config": {"hidden_size": WIDTH, "rms_norm_eps": 1e-6},
        "vision_config": {
            "hidden_size": width,
            "intermediate_size": inner_width,
            "depth": encoders.LAYERS,
            "num_heads": 1,
            "patch_size": encoders.PATCH,
            "num_position_embeddings": VISION_POSITIONS,
            "spatial_merge_size": 2,
            "deepstack_visual_indexes": [],
        },
    }
    preprocessor = encoders.PIXEL_NORMALISATION | {"size": {"shortest_edge": 256**2, "longest_edge": 4096**2}}
    return Checkpoint(converter, config, tokenizer, weights, {"preprocessor_config.json": preprocessor})
