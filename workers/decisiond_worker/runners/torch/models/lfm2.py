"""LFM2 (d1-3B) on a packed stream of tokens.

Keys, values and convolution inputs are cached by token slot. Each layer writes the whole batch to its cache before it
reads any of it, so a token can continue any other token, including one of the same batch.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from decisiond_worker.runners.torch.input_buffer import NUM_RESERVED_SLOTS, StageInputs
from decisiond_worker.runners.torch.linear import LinearWeight, WeightFormat, apply_linear
from decisiond_worker.runners.torch.models.lfm2_config import Lfm2Config
from decisiond_worker.runners.torch.weights import TensorReader

AttentionKernel = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
Block = Callable[..., tuple[Tensor, Tensor]]


class ConvolutionWeights(NamedTuple):
    norm: Tensor
    input: LinearWeight
    taps: Tensor


class AttentionWeights(NamedTuple):
    norm: Tensor
    qkv: LinearWeight
    query_norm: Tensor
    key_norm: Tensor


class FeedForwardWeights(NamedTuple):
    mixer_output: LinearWeight
    norm: Tensor
    gate_up: LinearWeight
    down: LinearWeight


def _normalize(hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return functional.rms_norm(hidden.float(), weight.shape, weight, epsilon)


def _apply_rope(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


# The three blocks. The residual stream is FP32, and `delta` is the last block's output that is yet to be added to it,
# so that the addition is fused with the next norm. The first dimension of each tensor argument varies between calls.


def run_convolution(
    weights: ConvolutionWeights, epsilon: float, residual: Tensor, delta: Tensor, window_slots: Tensor, cache: Tensor
) -> tuple[Tensor, Tensor]:
    residual = residual + delta
    input_gate, output_gate, values = apply_linear(_normalize(residual, weights.norm, epsilon), weights.input).chunk(
        3, -1
    )
    cache[window_slots[:, -1]] = (input_gate.float() * values).to(cache.dtype)
    mixed = sum(tap * cache[window_slots[:, index]] for index, tap in enumerate(weights.taps))
    return residual, (output_gate * mixed).to(delta.dtype)


def project_attention_inputs(
    weights: AttentionWeights,
    epsilon: float,
    residual: Tensor,
    delta: Tensor,
    window_slots: Tensor,
    cos: Tensor,
    sin: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
) -> tuple[Tensor, Tensor]:
    residual = residual + delta
    _, num_kv_heads, head_dim = key_cache.shape
    heads = apply_linear(_normalize(residual, weights.norm, epsilon), weights.qkv).unflatten(-1, (-1, head_dim))
    queries, keys, values = heads.split([heads.shape[1] - 2 * num_kv_heads, num_kv_heads, num_kv_heads], 1)
    slots = window_slots[:, -1]
    keys, values = _apply_rope(_normalize(keys, weights.key_norm, epsilon), cos, sin), values.to(value_cache.dtype)
    # Attention multiplies a masked value by 0, so an overflow there would reach earlier tokens, which other prompts
    # share. It is moved to the key, where it reaches only later tokens.
    is_finite = values.isfinite().all(-1, keepdim=True)
    key_cache[slots] = keys.where(is_finite, torch.nan).to(key_cache.dtype)
    value_cache[slots] = values.where(is_finite, 0)
    queries = _apply_rope(_normalize(queries, weights.query_norm, epsilon), cos, sin)
    return residual, queries.to(delta.dtype).contiguous()


def run_feed_forward(
    weights: FeedForwardWeights, epsilon: float, residual: Tensor, mixed: Tensor
) -> tuple[Tensor, Tensor]:
    residual = residual + apply_linear(mixed, weights.mixer_output)
    gate, up = apply_linear(_normalize(residual, weights.norm, epsilon), weights.gate_up).chunk(2, -1)
    return residual, apply_linear(functional.silu(gate.float()).mul_(up), weights.down)


class Lfm2Model:
    def __init__(
        self,
        config: Lfm2Config,
        reader: TensorReader,
        weight_format: WeightFormat,
        attention_kernel: AttentionKernel,
        wrap_block: Callable[[Block], Block],
    ) -> None:
        """`wrap_block` may compile a block. All layers share the three blocks, so compiling takes seconds."""
        self.config, self.weight_format, self.device = config, weight_format, reader.device
        self._attend = attention_kernel
        self._run_convolution = wrap_block(run_convolution)
        self._project_attention_inputs = wrap_block(project_attention_inputs)
        self._run_feed_forward = wrap_block(run_feed_forward)
        self._layers = [
            _load_layer(reader, weight_format, f"blk.{index}", is_attention)
            for index, is_attention in enumerate(config.is_attention_layer)
        ]
        self.vocabulary_size = reader.get_shape("token_embd")[0]
        self.embed_tokens = reader.load_row_lookup("token_embd", weight_format.activation_dtype)
        self._get_label_weights = self.embed_tokens
        if config.output_tensor != "token_embd":
            self._get_label_weights = reader.load_row_lookup(config.output_tensor, weight_format.activation_dtype)
        self._output_norm = reader.read_tensor("token_embd_norm")
        exponents = torch.arange(0, config.head_dim, 2, device=self.device) / config.head_dim
        self._rope_frequencies = config.rope_theta**-exponents
        self._window_offsets = torch.arange(1 - config.conv_kernel_size, 1, dtype=torch.int32, device=self.device)
        self._caches: list[list[Tensor]] = []

    def allocate_caches(self, num_slots: int, max_tail_rows: int) -> None:
        """Replace the caches. The layers after the last attention layer need only scratch slots for one tail."""
        config = self.config
        self._caches = []
        for index, is_attention in enumerate(config.is_attention_layer):
            size = NUM_RESERVED_SLOTS + (num_slots if index <= config.last_attention_layer else max_tail_rows)
            shapes = [(config.num_kv_heads, config.head_dim)] * 2 if is_attention else [(config.hidden_size,)]
            # Uninitialized, so that on a CPU a slot takes memory only once it is used.
            dtype = self.weight_format.storage_dtype
            self._caches.append([torch.empty(size, *shape, dtype=dtype, device=self.device) for shape in shapes])
            for cache in self._caches[-1]:
                cache[:NUM_RESERVED_SLOTS] = 0

    def run_trunk(self, embeddings: Tensor, inputs: StageInputs) -> tuple[Tensor, Tensor]:
        """Fill the caches, and return the residual stream and the queries at the last attention layer."""
        epsilon, window_slots = self.config.norm_epsilon, self._gather_window_slots(inputs)
        angles = (inputs.positions[:, None] * self._rope_frequencies)[:, None]
        cos, sin = angles.cos(), angles.sin()
        residual, delta = torch.zeros_like(embeddings, dtype=torch.float32), embeddings.clone()
        for index, ((mixer, feed_forward), caches) in enumerate(zip(self._layers, self._caches, strict=True)):
            if isinstance(mixer, AttentionWeights):
                residual, queries = self._project_attention_inputs(
                    mixer, epsilon, residual, delta, window_slots, cos, sin, *caches
                )
                if index == self.config.last_attention_layer:
                    break
                mixed = self._attend(queries, caches[0], caches[1], inputs.tiles, inputs.slot_table).flatten(1)
            else:
                residual, mixed = self._run_convolution(mixer, epsilon, residual, delta, window_slots, *caches)
            residual, delta = self._run_feed_forward(feed_forward, epsilon, residual, mixed)
        return residual, queries

    def run_tail(self, trunk_residual: Tensor, trunk_queries: Tensor, inputs: StageInputs) -> Tensor:
        """Return the final hidden state of each row, in FP32. Only that of a window's last row is meaningful."""
        epsilon, window_slots = self.config.norm_epsilon, self._gather_window_slots(inputs)
        first_layer = self.config.last_attention_layer
        residual, queries = (
            trunk_residual.index_select(0, inputs.sources),
            trunk_queries.index_select(0, inputs.sources),
        )
        key_cache, value_cache = self._caches[first_layer]
        mixed = self._attend(queries, key_cache, value_cache, inputs.tiles, inputs.slot_table).flatten(1)
        residual, delta = self._run_feed_forward(self._layers[first_layer][1], epsilon, residual, mixed)
        for index in range(first_layer + 1, len(self._layers)):
            mixer, feed_forward = self._layers[index]
            residual, mixed = self._run_convolution(mixer, epsilon, residual, delta, window_slots, *self._caches[index])
            residual, delta = self._run_feed_forward(feed_forward, epsilon, residual, mixed)
        return _normalize(residual + delta, self._output_norm, epsilon)

    def compute_label_logits(self, hidden: Tensor, label_ids: Tensor) -> Tensor:
        """Return FP32 logits for `label_ids` only. The rest of the vocabulary is never computed."""
        return functional.linear(hidden, self._get_label_weights(label_ids).float())

    def _gather_window_slots(self, inputs: StageInputs) -> Tensor:
        """Return, for each row, the slots that a convolution reads. The last is the row's own."""
        return inputs.slot_table[inputs.table_indices[:, None] + self._window_offsets]


def _load_layer(
    reader: TensorReader, weight_format: WeightFormat, layer: str, is_attention: bool
) -> tuple[ConvolutionWeights | AttentionWeights, FeedForwardWeights]:
    def read_vector(name: str) -> Tensor:
        return reader.read_tensor(f"{layer}.{name}")

    def read_matrix(*names: str, allows_fp8: bool = False) -> LinearWeight:
        matrix = torch.cat([reader.read_tensor(f"{layer}.{name}") for name in names])
        return weight_format.convert_weight(matrix, allows_fp8=allows_fp8)

    mixer: ConvolutionWeights | AttentionWeights
    if is_attention:
        qkv = read_matrix("attn_q", "attn_k", "attn_v")
        mixer = AttentionWeights(read_vector("attn_norm"), qkv, read_vector("attn_q_norm"), read_vector("attn_k_norm"))
    else:
        taps = read_vector("shortconv.conv").t().contiguous()
        mixer = ConvolutionWeights(read_vector("attn_norm"), read_matrix("shortconv.in_proj", allows_fp8=True), taps)
    # The attention and output projections are small, and the most sensitive to FP8.
    return mixer, FeedForwardWeights(
        mixer_output=read_matrix("attn_output" if is_attention else "shortconv.out_proj"),
        norm=read_vector("ffn_norm"),
        gate_up=read_matrix("ffn_gate", "ffn_up", allows_fp8=True),
        down=read_matrix("ffn_down", allows_fp8=True),
    )
