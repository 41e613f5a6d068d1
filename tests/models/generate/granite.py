"""Granite Switch, in which a control token switches on one of several LoRA adapters."""

from pathlib import Path

import numpy as np

from .metadata_steps import writing
from .shape import Gains, Shape
from .upstream import Upstream
from .vocabulary import Vocabulary, pruned_llama3_bpe
from .weights import Weights

SHAPE = Shape("aaa")
GAINS = Gains(attention_scores=2.5, attention=3.0, logits=1.1)
EMBEDDING_SCALE, RESIDUAL_SCALE, ATTENTION_SCALE, LOGIT_SCALE = 12.0, 0.22, 1 / SHAPE.head_size, 10.0
LORA_RANK = 32
# The token that each adapter's own stands for. The decision adapter is not the first, so that a wrong slot shows.
SUBSTITUTE_BY_ADAPTER = {"answerability": "<|start_of_role|>", "decision": "###"}
ADAPTER_TOKENS = [f"<|{adapter}|>" for adapter in SUBSTITUTE_BY_ADAPTER]
CONTROL_TOKENS = [
    *("<|pad|>", "<|end_of_text|>", "<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>", "<|fim_pad|>"),
    *("<|start_of_role|>", "<|end_of_role|>", "<|unk|>", *ADAPTER_TOKENS),
]
USER_DEFINED_TOKENS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]


def write_tiny_switch(upstream: Upstream, target: Path) -> None:
    vocabulary, layers = _vocabulary(upstream), len(SHAPE.layers)
    converter, config = "granite.GraniteSwitchModel", _config(vocabulary)
    with writing(upstream, target, converter, config, vocabulary, checkpoint_layers=layers) as weights:
        weights.matrix("token_embd.weight", (len(vocabulary.tokens), SHAPE.width), 1 / EMBEDDING_SCALE)
        weights.norm("output_norm", SHAPE.width, GAINS.logits * EMBEDDING_SCALE * LOGIT_SCALE / SHAPE.width**0.5)
        for number in range(layers):
            _add_block(weights, f"blk.{number}")


def _vocabulary(upstream: Upstream) -> Vocabulary:
    bpe = pruned_llama3_bpe(upstream)
    return Vocabulary(
        pre_tokenizer="dbrx",
        used_tokens=bpe.tokens + CONTROL_TOKENS + USER_DEFINED_TOKENS,
        merges=bpe.merges,
        control=CONTROL_TOKENS,
        user_defined=USER_DEFINED_TOKENS,
        filler_pattern="<|unused_{}|>",
        token_by_role={"bos": "<|end_of_text|>", "eos": "<|end_of_text|>", "unk": "<|unk|>", "pad": "<|pad|>"},
        add_bos=False,
        chat_template=upstream.chat_template("ibm-granite-granite-4.1.jinja"),
    )


def _config(vocabulary: Vocabulary) -> dict:
    return SHAPE.config(len(vocabulary.tokens)) | {
        "architectures": ["GraniteSwitchForCausalLM"],
        "model_type": "granite_switch",
        "max_position_embeddings": 131_072,
        "num_hidden_layers": len(SHAPE.layers) + 1,  # The switch counts as a layer, though it has no weights.
        "shared_intermediate_size": SHAPE.feed_forward_width,
        "num_local_experts": 0,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e7,
        "embedding_multiplier": EMBEDDING_SCALE,
        "residual_multiplier": RESIDUAL_SCALE,
        "attention_multiplier": ATTENTION_SCALE,
        "logits_scaling": LOGIT_SCALE,
        "num_adapters": len(SUBSTITUTE_BY_ADAPTER),
        "max_lora_rank": LORA_RANK,
        "adapter_names": list(SUBSTITUTE_BY_ADAPTER),
        "adapter_token_ids": [vocabulary.tokens.index(token) for token in ADAPTER_TOKENS],
        "adapter_substitute_token_ids": [vocabulary.tokens.index(token) for token in SUBSTITUTE_BY_ADAPTER.values()],
    }


def _add_block(weights: Weights, block: str) -> None:
    width, inner_width = SHAPE.width, SHAPE.feed_forward_width
    score_gain = (GAINS.attention_scores / (ATTENTION_SCALE * SHAPE.head_size**0.5)) ** 0.5
    weights.norm(f"{block}.attn_norm", width)
    weights.norm(f"{block}.ffn_norm", width)
    # The base model stores these three as one matrix, and the adapters keep them apart.
    fused = []
    for name, outputs, gain in (
        ("attn_q", width, score_gain),
        ("attn_k", SHAPE.key_value_width, score_gain),
        ("attn_v", SHAPE.key_value_width, 1.0),
    ):
        fused.append(weights.random(f"{block}.{name}", (outputs, width), gain / width**0.5))
        _add_adapters(weights, f"{block}.{name}", width, outputs, gain)
    for name, inputs, outputs, gain in (
        ("attn_output", width, width, GAINS.attention / RESIDUAL_SCALE),
        ("ffn_gate", width, inner_width, 1.0),
        ("ffn_up", width, inner_width, 1.0),
        ("ffn_down", inner_width, width, GAINS.feed_forward / RESIDUAL_SCALE),
    ):
        weights.linear(f"{block}.{name}", inputs, outputs, gain)
        _add_adapters(weights, f"{block}.{name}", inputs, outputs, gain)
    weights.tensors[f"{block}.attn_qkv.weight"] = np.concatenate(fused)


def _add_adapters(weights: Weights, name: str, inputs: int, outputs: int, gain: float) -> None:
    slots = len(SUBSTITUTE_BY_ADAPTER) + 1
    weights.matrix(f"{name}.lora_a", (slots, LORA_RANK, inputs), inputs**-0.5)
    weights.matrix(f"{name}.lora_b", (slots, outputs, LORA_RANK), 0.4 * gain / LORA_RANK**0.5)
    # The first slot is the base model.
    weights.tensors[f"{name}.lora_a"][0] = weights.tensors[f"{name}.lora_b"][0] = 0
