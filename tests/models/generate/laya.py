"""Laya: ModernBERT, with a decision head of further blocks."""

from pathlib import Path

from .bpe import Bpe
from .checkpoint import Checkpoint, convert
from .shape import Gains, Shape
from .tokenizer_files import KEPT_TEXTS, modern_bert_tokenizer
from .upstream import Upstream
from .weights import FamilyWeights, Weights

HEAD_LAYERS = 2
DECISION_CONFIG = {
    "head_layers": HEAD_LAYERS,
    "head_max_len": 192,
    "temperature": [1.25, 1.15, 1.45],
    # "score:2" and "score:6-10" are left out, so that they fall back to the temperature of their type.
    "temperature_by_options": {
        "choice:2": 1.4,
        "choice:3-5": 1.1,
        "choice:6-10": 0.9,
        "choice:11+": 0.65,
        "score:3-5": 0.95,
        "noul:2": 1.3,
    },
}


def tiny_laya(upstream: Upstream, weights: Weights) -> Checkpoint:
    shape = Shape("a" * 4, width=128, heads=2, key_value_heads=2, feed_forward_width=64)
    gains = Gains(attention_scores=1.6**2, attention=2.0, feed_forward=1.5, logits=5.0)
    return _laya(weights, shape, upstream.bpe("gpt-neox").with_first_merges(1000, KEPT_TEXTS), gains)


def write_laya_base(upstream: Upstream, target: Path) -> None:
    shape = Shape("a" * 22, width=768, heads=12, key_value_heads=12, feed_forward_width=1152)
    # With the tiny model's gains, this many layers would be chaotic.
    gains = Gains(attention_scores=1.3**2, attention=0.7, feed_forward=0.4, logits=5.0)
    checkpoint = _laya(FamilyWeights(target.stem), shape, upstream.bpe("gpt-neox"), gains)
    convert(upstream, checkpoint, target, f"random-{target.stem}", "Q8_0")


def _laya(weights: Weights, shape: Shape, bpe: Bpe, gains: Gains) -> Checkpoint:
    tokenizer, width, trunk_layers = modern_bert_tokenizer(bpe), shape.width, len(shape.layers)
    weights.matrix("token_embd.weight", (len(tokenizer.tokens), width), 1.0)
    weights.norm("token_embd_norm", width)
    for number in range(trunk_layers + HEAD_LAYERS):
        _add_block(weights, number, shape, gains)
    weights.norm("output_norm", width)
    weights.normal("token_types.weight", (3, width), 0.7)
    weights.norm("cls.norm", width, bias=True)
    weights.linear("cls", width, width, bias=True)
    weights.linear("cls.output", width, 1, gains.logits, bias=True)
    config = {
        "vocab_size": len(tokenizer.tokens),
        "hidden_size": width,
        "num_attention_heads": shape.heads,
        "num_hidden_layers": trunk_layers + HEAD_LAYERS,
        "intermediate_size": [shape.feed_forward_width] * trunk_layers + [4 * width] * HEAD_LAYERS,
        "max_position_embeddings": 8192,
        "local_attention": 128,
        "global_attn_every_n_layers": 3,
        "global_rope_theta": 160_000.0,
        "local_rope_theta": 10_000.0,
        "norm_eps": 1e-5,
        "layer_norm_eps": 1e-5,
        "hidden_activation": "gelu",
        "classifier_pooling": "mean",
        "classifier_activation": "gelu",
        "decision": DECISION_CONFIG,
    }
    return Checkpoint("bert.ModernBertDecisionModel", config, tokenizer, weights, tokenizer.files("tokenizer/"))


def _add_block(weights: Weights, number: int, shape: Shape, gains: Gains) -> None:
    """The trunk's blocks are gated and have no biases. The head's are plain, biased, and write half as strongly."""
    block, width, in_head = f"blk.{number}", shape.width, number >= len(shape.layers)
    strength = 0.5 if in_head else 1.0
    inner_width = 4 * width if in_head else shape.feed_forward_width
    if number > 0:
        weights.norm(f"{block}.attn_norm", width, bias=in_head)
    weights.linear(f"{block}.attn_qkv", width, 3 * width, bias=in_head)
    weights.tensors[f"{block}.attn_qkv.weight"][: 2 * width] *= gains.attention_scores**0.5
    weights.linear(f"{block}.attn_output", width, width, strength * gains.attention, bias=in_head)
    weights.norm(f"{block}.ffn_norm", width, bias=in_head)
    weights.linear(f"{block}.ffn_up", width, inner_width if in_head else 2 * inner_width, bias=in_head)
    weights.linear(f"{block}.ffn_down", inner_width, width, strength * gains.feed_forward, bias=in_head)
