"""Text models on the LFM architectures, which mix short convolutions with attention."""

from pathlib import Path

import numpy as np

from . import lfm_projectors
from .bpe import Bpe
from .metadata_steps import writing
from .shape import Gains, Shape
from .upstream import Upstream, projector_path
from .vocabulary import Vocabulary, llama3_bpe, pruned_llama3_bpe
from .weights import Weights

LAYER_TYPES = {"c": "conv", "a": "full_attention", "s": "sliding_attention"}
CONVOLUTION_LENGTH = 3
OMNI_HEAD_LAYERS = 2
CONTROL_TOKENS = [
    *("<|pad|>", "<|startoftext|>", "<|endoftext|>", "<|fim_pre|>", "<|fim_mid|>", "<|fim_suf|>"),
    *("<|im_start|>", "<|im_end|>"),
    *(f"<|tool_{part}_{edge}|>" for part in ("list", "call", "response") for edge in ("start", "end")),
    *("<|reserved_4|>", "<|reserved_5|>", "<|mask|>"),
    *(f"<|reserved_{number}|>" for number in range(7, 12)),
    *("<|audio_start|>", "<|text_start|>", "<|text_end|>", "<|mixed_start|>", "<|mixed_end|>", "<image>"),
    *(f"<|img_row_{row}_col_{column}|>" for row in range(1, 11) for column in range(1, 11)),
    *("<|img_thumbnail|>", "<|image_start|>", "<|image_end|>", "<|image_split|>"),
]
LFM3_CONTROL_TOKENS = [*CONTROL_TOKENS, "<|vision_start|>", "<|vision_end|>", "<|image|>", "<|video|>"]
SHAPE_350M = Shape("ccaccaccacacacac", width=1024, heads=16, key_value_heads=8, feed_forward_width=4608)
SHAPE_3B = Shape("ccaccacccacccacccacccaccaccacc", width=2048, heads=32, key_value_heads=8, feed_forward_width=10_752)
FULL_SIZE_GAINS = Gains(attention_scores=1.0, attention=1.0, convolution=0.5, logits=1.5)


def write_tiny_d1(upstream: Upstream, target: Path) -> None:
    gains = Gains(attention_scores=2.5, attention=3.0, convolution=0.5, feed_forward=0.5, logits=1.5)
    config = _write_d1(upstream, target, Shape("cacac"), pruned_llama3_bpe(upstream), gains, "F32")
    lfm_projectors.write_for_d1(upstream, projector_path(target), config)


def write_350m_d1(upstream: Upstream, target: Path) -> None:
    _write_d1(upstream, target, SHAPE_350M, llama3_bpe(upstream), FULL_SIZE_GAINS, "Q8_0")


def write_3b_d1(upstream: Upstream, target: Path) -> None:
    _write_d1(upstream, target, SHAPE_3B, llama3_bpe(upstream), FULL_SIZE_GAINS, "Q8_0")


def write_tiny_d1_omni(upstream: Upstream, target: Path) -> None:
    gains = Gains(attention_scores=3.0, attention=3.0, convolution=0.5, feed_forward=0.5, logits=2.2)
    config = _write_d1_omni(upstream, target, Shape("caca"), pruned_llama3_bpe(upstream), gains, "F32")
    lfm_projectors.write_for_d1_omni(upstream, projector_path(target), config)


def write_350m_d1_omni(upstream: Upstream, target: Path) -> None:
    config = _write_d1_omni(upstream, target, SHAPE_350M, llama3_bpe(upstream), FULL_SIZE_GAINS, "Q8_0")
    lfm_projectors.write_for_d1_omni(upstream, projector_path(target), config)


def write_tiny_lfm3_d1(upstream: Upstream, target: Path, *, hears: bool) -> None:
    shape, gains = Shape("casca"), Gains(attention_scores=2.5, attention=1.5, logits=1.8)
    vocabulary = _vocabulary(
        pruned_llama3_bpe(upstream),
        upstream.chat_template("LFM3.jinja"),
        control=LFM3_CONTROL_TOKENS,
        user_defined=("<think>", "</think>"),
    )
    attention = {
        "head_dim": shape.head_size,
        "sliding_window": 128,  # Short, so that an ordinary prompt is longer.
        "rope_parameters": {
            "full_attention": {"rope_theta": 1e6, "partial_rotary_factor": 0.5},
            "sliding_attention": {"rope_theta": 1e4},
        },
    }
    config = {
        "architectures": ["D1Model"],
        "model_type": "lfm3_omni" if hears else "lfm3_vl",
        "d1_codes": 2,
        "d1_attention": "set",
        "text_config": _text_config(shape, vocabulary, context=131_072) | attention,
    }
    files = {"calibration.json": {"default": 1.23}}
    with writing(upstream, target, "lfm3.LFM3D1Model", config, vocabulary, files=files) as weights:
        _add_trunk(weights, shape, vocabulary, gains, lfm3=True)
        weights.norm("output_norm", shape.width, gains.logits / shape.width**0.5)
        # Half of the pairs rotate.
        weights.tensors["rope_freqs.weight"] = np.repeat(np.float32([1, 1e30]), shape.head_size // 4)
    write_projector = lfm_projectors.write_for_lfm3_omni if hears else lfm_projectors.write_for_lfm3
    write_projector(upstream, projector_path(target), config)


def _write_d1(upstream: Upstream, target: Path, shape: Shape, bpe: Bpe, gains: Gains, matrix_type: str) -> dict:
    vocabulary = _vocabulary(bpe, upstream.chat_template("LFM2.5-VL.jinja"))
    config = {
        "architectures": ["Lfm2VlForConditionalGeneration"],
        "model_type": "lfm2_vl",
        "downsample_factor": 2,
        "auto_map": {"AutoModel": "modeling_d1.D1Model"},
        "text_config": _text_config(shape, vocabulary),
    }
    with writing(upstream, target, "lfm2.D1Model", config, vocabulary, matrix_type=matrix_type) as weights:
        _add_trunk(weights, shape, vocabulary, gains)
        # Despite its name this is the output norm. The output matrix is tied to the embeddings.
        weights.norm("token_embd_norm", shape.width, gains.logits / shape.width**0.5)
    return config


def _write_d1_omni(upstream: Upstream, target: Path, shape: Shape, bpe: Bpe, gains: Gains, matrix_type: str) -> dict:
    vocabulary = _vocabulary(bpe, None, mask="<|mask|>")
    config = {
        "architectures": ["D1OmniModel"],
        "model_type": "d1_omni",
        "head_layers": OMNI_HEAD_LAYERS,
        "max_length": 16384,
        "image_text_length": 896,
        "audio_text_length": 15360,
        # "score:6-10" is left out, so that the fallback to "score" is exercised.
        "temperatures": {
            "choice": 1.21,
            "score": 1.34,
            "noul": 1.12,
            "choice:2": 1.43,
            "choice:3-5": 1.17,
            "choice:6-10": 0.91,
            "choice:11+": 0.78,
            "score:2": 1.52,
            "score:3-5": 1.26,
            "noul:2": 1.38,
        },
        # This converter takes two thirds of the size.
        "text_config": _text_config(shape, vocabulary) | {"intermediate_size": shape.feed_forward_width * 3 // 2},
    }
    with writing(upstream, target, "lfm2.D1OmniModel", config, vocabulary, matrix_type=matrix_type) as weights:
        _add_trunk(weights, shape, vocabulary, gains)
        weights.norm("token_embd_norm", shape.width)
        _add_omni_head(weights, shape, gains)
    return config


def _vocabulary(
    bpe: Bpe,
    chat_template: str | None,
    *,
    control: list[str] = CONTROL_TOKENS,
    user_defined: tuple[str, ...] = (),
    **token_by_role: str,
) -> Vocabulary:
    return Vocabulary(
        pre_tokenizer="lfm2",
        used_tokens=[*control, *user_defined, *bpe.tokens],
        merges=bpe.merges,
        control=control,
        user_defined=user_defined,
        filler_pattern="<|reserved_{}|>",
        token_by_role={"bos": "<|startoftext|>", "eos": "<|im_end|>", "pad": "<|pad|>", **token_by_role},
        add_bos=True,
        chat_template=chat_template,
    )


def _text_config(shape: Shape, vocabulary: Vocabulary, context: int = 128_000) -> dict:
    return shape.config(len(vocabulary.tokens)) | {
        "layer_types": [LAYER_TYPES[letter] for letter in shape.layers],
        "max_position_embeddings": context,
        "norm_eps": 1e-5,
        "rope_theta": 1e6,
        "conv_L_cache": CONVOLUTION_LENGTH,
        **lfm_projectors.FEED_FORWARD_AS_GIVEN,
    }


def _add_trunk(weights: Weights, shape: Shape, vocabulary: Vocabulary, gains: Gains, *, lfm3: bool = False) -> None:
    weights.matrix("token_embd.weight", (len(vocabulary.tokens), shape.width), 1.0)
    for number, letter in enumerate(shape.layers):
        block, attends = f"blk.{number}", letter != "c"
        weights.norm(f"{block}.attn_norm", shape.width)
        add_mixer = _add_attention if attends else _add_convolution
        add_mixer(weights, block, shape, gains)
        if lfm3 and attends:
            weights.linear(f"{block}.attn_gate", shape.width, shape.heads)
        weights.norm(f"{block}.ffn_norm", shape.width)
        weights.gated_feed_forward(block, shape.width, shape.feed_forward_width, gains.feed_forward)
        if lfm3:
            weights.norm(f"{block}.post_attention_norm", shape.width, gains.attention if attends else gains.convolution)
            weights.norm(f"{block}.post_ffw_norm", shape.width, gains.feed_forward)


def _add_convolution(weights: Weights, block: str, shape: Shape, gains: Gains) -> None:
    weights.linear(f"{block}.shortconv.in_proj", shape.width, 3 * shape.width)
    weights.normal(f"{block}.shortconv.conv.weight", (shape.width, CONVOLUTION_LENGTH), CONVOLUTION_LENGTH**-0.5)
    weights.linear(f"{block}.shortconv.out_proj", shape.width, shape.width, gains.convolution)


def _add_attention(weights: Weights, block: str, shape: Shape, gains: Gains) -> None:
    weights.linear(f"{block}.attn_q", shape.width, shape.width)
    weights.linear(f"{block}.attn_k", shape.width, shape.key_value_width)
    weights.linear(f"{block}.attn_v", shape.width, shape.key_value_width)
    weights.norm(f"{block}.attn_q_norm", shape.head_size, gains.attention_scores**0.5)
    weights.norm(f"{block}.attn_k_norm", shape.head_size, gains.attention_scores**0.5)
    weights.linear(f"{block}.attn_output", shape.width, shape.width, gains.attention)


def _add_omni_head(weights: Weights, shape: Shape, gains: Gains) -> None:
    width = shape.width
    weights.normal("token_types.weight", (3, width), 0.7)
    for number in range(OMNI_HEAD_LAYERS):
        block = f"blk.{len(shape.layers) + number}"
        weights.norm(f"{block}.attn_norm", width, bias=True)
        weights.linear(f"{block}.attn_qkv", width, 3 * width, gains.attention_scores**0.5, bias=True)
        weights.linear(f"{block}.attn_output", width, width, 0.5, bias=True)
        weights.norm(f"{block}.ffn_norm", width, bias=True)
        weights.linear(f"{block}.ffn_up", width, 4 * width, bias=True)
        weights.linear(f"{block}.ffn_down", 4 * width, width, bias=True)
    weights.norm("cls.norm", width, bias=True)
    weights.linear("cls", width, width, bias=True)
    weights.linear("cls.output", width, 1, 2 * gains.logits, bias=True)
