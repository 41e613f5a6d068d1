"""The shape of an LFM2 model, and whether the PyTorch runner implements all of its file. It does not import torch."""

from collections.abc import Iterator
from dataclasses import dataclass

from decisiond_worker.errors import ModelError
from decisiond_worker.runners.model_file import GgufHeader

MAX_OUTPUT_WINDOW = 16

_FAMILY = "lfm2-d1"
# llama.cpp acts on many optional keys and tensors. A file with any that is not listed here is left to llama.cpp.
_IGNORED_KEY_PREFIXES = ("general.", "tokenizer.", "quantize.", "split.", "lfm2.decision.")
_KNOWN_KEYS = frozenset(
    f"lfm2.{name}"
    for name in (
        "attention.head_count",
        "attention.head_count_kv",
        "attention.layer_norm_rms_epsilon",
        "block_count",
        "context_length",
        "embedding_length",
        "feed_forward_length",
        "rope.freq_base",
        "shortconv.l_cache",
        "vocab_size",
    )
)
_HEAD_DIM_KEYS = ("lfm2.attention.key_length", "lfm2.attention.value_length", "lfm2.rope.dimension_count")
_ATTENTION_TENSORS = ("attn_q", "attn_k", "attn_v", "attn_q_norm", "attn_k_norm", "attn_output")
_CONVOLUTION_TENSORS = ("shortconv.in_proj", "shortconv.conv", "shortconv.out_proj")
_COMMON_TENSORS = ("attn_norm", "ffn_norm", "ffn_gate", "ffn_up", "ffn_down")
_HEAD_DIMS = (16, 32, 64, 128)


@dataclass(frozen=True, slots=True)
class Lfm2Config:
    is_attention_layer: tuple[bool, ...]
    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    conv_kernel_size: int
    rope_theta: float
    norm_epsilon: float
    output_tensor: str
    """The embedding's name if the output matrix is tied to it."""

    @property
    def last_attention_layer(self) -> int:
        return len(self.is_attention_layer) - 1 - self.is_attention_layer[::-1].index(True)

    @property
    def output_window(self) -> int:
        """The number of tokens that one output reads after the last attention layer, through the convolutions."""
        return 1 + (self.conv_kernel_size - 1) * self.is_attention_layer[::-1].index(True)

    @property
    def cache_values_per_token(self) -> int:
        cached_layers = self.is_attention_layer[: self.last_attention_layer + 1]
        kv_values = 2 * self.num_kv_heads * self.head_dim
        return sum(kv_values if is_attention else self.hidden_size for is_attention in cached_layers)


def parse_config(header: GgufHeader) -> Lfm2Config:
    """Raise `ModelError` with the reason if the PyTorch runner cannot reproduce llama.cpp's result for this file."""
    metadata, tensors = header.metadata, header.tensors
    if metadata.get("general.architecture") != "lfm2" or metadata.get("lfm2.decision.type") != _FAMILY:
        raise ModelError(f"the PyTorch runner supports only the {_FAMILY} family")

    def get_number(name: str) -> float:
        value = metadata.get(f"lfm2.{name}")
        if not isinstance(value, int | float) or not value > 0:
            raise ModelError(f"the PyTorch runner needs a positive number for lfm2.{name}, and the file has {value!r}")
        return value

    layer_indices = range(min(int(get_number("block_count")), len(tensors)))
    is_attention_layer = tuple(f"blk.{index}.attn_q.weight" in tensors for index in layer_indices)
    output_tensor = "output" if "output.weight" in tensors else "token_embd"
    expected_names = {f"{name}.weight" for name in (output_tensor, *_iterate_tensor_names(is_attention_layer))}
    if unexpected_names := expected_names ^ tensors.keys():
        raise ModelError(f"the PyTorch runner does not support this file's tensor layout ({min(unexpected_names)})")
    key_shapes = {info.shape for name, info in tensors.items() if name.endswith(".attn_k.weight")}
    hidden_size, num_heads = int(get_number("embedding_length")), int(get_number("attention.head_count"))
    head_dim = hidden_size // num_heads
    if len(key_shapes) != 1 or head_dim not in _HEAD_DIMS:
        raise ModelError(f"the PyTorch runner needs attention layers of one shape, with a head size in {_HEAD_DIMS}")
    for key, value in metadata.items():
        is_default = key in _HEAD_DIM_KEYS and value == head_dim
        if not (is_default or key in _KNOWN_KEYS or key.startswith(_IGNORED_KEY_PREFIXES)):
            raise ModelError(f"the PyTorch runner does not implement the file's setting {key}")
    config = Lfm2Config(
        is_attention_layer=is_attention_layer,
        hidden_size=hidden_size,
        num_heads=num_heads,
        num_kv_heads=key_shapes.pop()[0] // head_dim,
        head_dim=head_dim,
        conv_kernel_size=int(get_number("shortconv.l_cache")),
        rope_theta=get_number("rope.freq_base"),
        norm_epsilon=get_number("attention.layer_norm_rms_epsilon"),
        output_tensor=output_tensor,
    )
    if max(config.output_window, config.conv_kernel_size) > MAX_OUTPUT_WINDOW:
        raise ModelError(f"the PyTorch runner supports convolutions over at most {MAX_OUTPUT_WINDOW} tokens")
    return config


def _iterate_tensor_names(is_attention_layer: tuple[bool, ...]) -> Iterator[str]:
    yield from ("token_embd", "token_embd_norm")
    for index, is_attention in enumerate(is_attention_layer):
        for name in (*_COMMON_TENSORS, *(_ATTENTION_TENSORS if is_attention else _CONVOLUTION_TENSORS)):
            yield f"blk.{index}.{name}"
