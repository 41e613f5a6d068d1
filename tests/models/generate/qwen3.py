"""vLLM's second decision model: Qwen3, with a head that scores each option against the question."""

from .checkpoint import Checkpoint
from .tokenizer_files import qwen3_tokenizer
from .upstream import Upstream
from .weights import Weights

LAYERS, WIDTH, FEED_FORWARD_WIDTH = 6, 64, 128
HEADS, KEY_VALUE_HEADS, HEAD_SIZE = 4, 2, 64
SCORER_WIDTH, LOGIT_GAIN = 32, 1.3
DECISION_CONFIG = {
    "architecture": "qwen3-text-endpoints-global-query-shared-bilinear-mlp",
    "head_variant": "shared",
    # Other numbers of levels have no bias.
    "score_bias": {"3": [0.31, -0.47, 0.16], "4": [-0.42, 0.27, 0.53, -0.38], "5": [0.58, -0.21, -0.49, 0.35, -0.23]},
}


def vllm_decision2(upstream: Upstream, weights: Weights) -> Checkpoint:
    tokenizer = qwen3_tokenizer(upstream)
    weights.matrix("token_embd.weight", (len(tokenizer.tokens), WIDTH), 1.0)
    for number in range(LAYERS):
        _add_block(weights, f"blk.{number}")
    weights.norm("output_norm", WIDTH)
    _add_head(weights)
    config = {
        "vocab_size": len(tokenizer.tokens),
        "hidden_size": WIDTH,
        "intermediate_size": FEED_FORWARD_WIDTH,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KEY_VALUE_HEADS,
        "head_dim": HEAD_SIZE,
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "decision": DECISION_CONFIG,
    }
    files = tokenizer.files() | {"backbone/config.json": config}
    return Checkpoint("vllm_decision2.VllmDecision2Model", config, tokenizer, weights, files)


def _add_block(weights: Weights, block: str) -> None:
    weights.norm(f"{block}.attn_norm", WIDTH)
    weights.linear(f"{block}.attn_q", WIDTH, HEADS * HEAD_SIZE)
    weights.linear(f"{block}.attn_k", WIDTH, KEY_VALUE_HEADS * HEAD_SIZE)
    weights.linear(f"{block}.attn_v", WIDTH, KEY_VALUE_HEADS * HEAD_SIZE)
    weights.norm(f"{block}.attn_q_norm", HEAD_SIZE, 1.5)
    weights.norm(f"{block}.attn_k_norm", HEAD_SIZE, 1.5)
    weights.linear(f"{block}.attn_output", HEADS * HEAD_SIZE, WIDTH, 3.0)
    weights.norm(f"{block}.ffn_norm", WIDTH)
    weights.gated_feed_forward(block, WIDTH, FEED_FORWARD_WIDTH, 1.5)


def _add_head(weights: Weights) -> None:
    weights.norm("decision.option_norm", WIDTH, bias=True)
    weights.norm("decision.query_norm", WIDTH, bias=True)
    weights.linear("decision.key", WIDTH, SCORER_WIDTH, LOGIT_GAIN)
    weights.linear("decision.query", WIDTH, SCORER_WIDTH)
    weights.linear("decision.option_mlp", WIDTH, SCORER_WIDTH, bias=True)
    weights.linear("decision.query_mlp", WIDTH, SCORER_WIDTH)
    weights.linear("decision.scorer_out", SCORER_WIDTH, 1, LOGIT_GAIN)
