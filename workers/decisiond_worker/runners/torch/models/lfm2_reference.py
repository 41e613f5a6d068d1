"""LFM2 on whole prompts in FP32, with no cache, packing or custom kernel. The load check compares against it.

It deliberately shares no computation with `lfm2.py`, so that an error there cannot cancel out.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from decisiond_worker.runners.torch.models.lfm2_config import Lfm2Config
from decisiond_worker.runners.torch.weights import TensorReader


def compute_reference_logits(
    config: Lfm2Config, reader: TensorReader, prompts: Sequence[Sequence[int]], label_ids: Sequence[int]
) -> Tensor:
    """Return the logits of `label_ids` after each prompt. Weights are read as needed, one matrix at a time."""

    def project(hidden: Tensor, name: str) -> Tensor:
        return functional.linear(hidden, reader.read_tensor(name))

    def normalize(hidden: Tensor, name: str) -> Tensor:
        return functional.rms_norm(hidden, hidden.shape[-1:], reader.read_tensor(name), config.norm_epsilon)

    def rotate(heads: Tensor) -> Tensor:
        exponents = torch.arange(0, config.head_dim, 2, device=reader.device) / config.head_dim
        angles = torch.outer(torch.arange(heads.shape[2], device=reader.device), config.rope_theta**-exponents)
        rotated = torch.complex(*heads.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat([rotated.real, rotated.imag], -1)

    def attend(hidden: Tensor, layer: str) -> Tensor:
        queries, keys, values = (
            project(hidden, f"{layer}.attn_{part}").unflatten(-1, (-1, config.head_dim)).transpose(1, 2)
            for part in "qkv"
        )
        queries, keys = normalize(queries, f"{layer}.attn_q_norm"), normalize(keys, f"{layer}.attn_k_norm")
        attended = functional.scaled_dot_product_attention(
            rotate(queries), rotate(keys), values, is_causal=True, enable_gqa=True
        )
        return project(attended.transpose(1, 2).flatten(2), f"{layer}.attn_output")

    def convolve(hidden: Tensor, layer: str) -> Tensor:
        input_gate, output_gate, values = project(hidden, f"{layer}.shortconv.in_proj").chunk(3, -1)
        padded = functional.pad(input_gate * values, (0, 0, config.conv_kernel_size - 1, 0))
        windows = padded.unfold(1, config.conv_kernel_size, 1)
        mixed = (windows * reader.read_tensor(f"{layer}.shortconv.conv")).sum(-1)
        return project(output_gate * mixed, f"{layer}.shortconv.out_proj")

    # The model is causal, so padding at the end changes no earlier position.
    hidden = pad_sequence([reader.read_rows("token_embd", prompt) for prompt in prompts], batch_first=True)
    for index, is_attention in enumerate(config.is_attention_layer):
        layer = f"blk.{index}"
        hidden = hidden + (attend if is_attention else convolve)(normalize(hidden, f"{layer}.attn_norm"), layer)
        inputs = normalize(hidden, f"{layer}.ffn_norm")
        gated = functional.silu(project(inputs, f"{layer}.ffn_gate")) * project(inputs, f"{layer}.ffn_up")
        hidden = hidden + project(gated, f"{layer}.ffn_down")
    last_hidden = torch.stack([hidden[index, len(prompt) - 1] for index, prompt in enumerate(prompts)])
    label_weights = reader.read_rows(config.output_tensor, label_ids)
    return functional.linear(normalize(last_hidden, "token_embd_norm"), label_weights)
